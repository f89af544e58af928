// AVX-512, with AMX for integer products of many rows. TDPBF16PS adds in another order, so it is not used.
// Nor is VDPBF16PS, which on these CPUs takes longer than two multiply-adds.
#include <type_traits>

#include "avx512.h"

namespace tokenloom {
extern const Kernels kAvx512VnniKernels;

namespace {

constexpr const Kernels& kVectorKernels = kAvx512VnniKernels;

// These are assembly because GCC 12's intrinsics do not tell the optimiser which memory they touch.
INLINE void configure_tiles(const void* config) { asm volatile("ldtilecfg (%0)" : : "r"(config) : "memory"); }
INLINE void release_tiles() { asm volatile("tilerelease"); }

template <int Tile>
INLINE void zero_tile() {
    asm volatile("tilezero %%tmm%c0" : : "i"(Tile));
}

template <int Tile>
INLINE void load_tile(const void* rows, size_t stride) {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(rows), "r"(stride), "i"(Tile) : "memory");
}

template <int Tile>
INLINE void store_tile(void* rows, size_t stride) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(rows), "r"(stride), "i"(Tile) : "memory");
}

template <int Sums, int Inputs, int Weights, class Weight = int8_t>
INLINE void multiply_tiles() {
    if constexpr (std::is_signed_v<Weight>)
        asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Inputs), "i"(Weights));
    else asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Inputs), "i"(Weights));
}

}  // namespace
}  // namespace tokenloom

#include "../kernels/amx_product.h"

namespace tokenloom {
Kernels amx_kernels() { return with_tiles("amx"); }
}  // namespace tokenloom
