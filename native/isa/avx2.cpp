// AVX2 with FMA and F16C.
#include <immintrin.h>

constexpr int kLanes = 8;
#include "../kernels/vector.h"

namespace tokenloom {
namespace {

// Twelve sums, two weights, one input and a mask fill the 16 registers.
constexpr int kFloatRows = 6, kTileVectors = 2;

INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats maximum(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Floats minimum(Floats a, Floats b) { return _mm256_min_ps(a, b); }
INLINE bool any(Ints x) { return !_mm256_testz_si256(__m256i(x), __m256i(x)); }
INLINE void hide(auto& value) { asm volatile("" : "+x"(value)); }
INLINE Floats load_f16(const void* address) { return _mm256_cvtph_ps(load<__m128i>(address)); }

INLINE void store_interleaved(float* output, Floats a, Floats b) {
    const __m256 low = _mm256_unpacklo_ps(a, b), high = _mm256_unpackhi_ps(a, b);
    store(output, _mm256_permute2f128_ps(low, high, 0x20));
    store(output + kLanes, _mm256_permute2f128_ps(low, high, 0x31));
}

// vpmaddubsw saturates on offset weights, so it gets their magnitudes and the input gets their signs.
struct Int8Dot {
    using Sum = Ints;
    struct Weight {
        __m256i value, magnitude;
    };
    static constexpr int kRows = 4, kPasses = 1;
    static constexpr bool kOffsetWeights = false;
    static INLINE Weight weight(Words unit, int) {
        const __m256i value = __m256i(unit ^ 0x80808080);
        return {value, _mm256_abs_epi8(value)};
    }
    static INLINE Words input(Words unit, int) { return unit; }
    static INLINE Sum add(Sum sum, Weight weight, Words input) {
        const __m256i pairs =
            _mm256_maddubs_epi16(weight.magnitude, _mm256_sign_epi8(__m256i(input), weight.value));
        sum += Ints(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
        hide(sum);  // or the compiler regroups the additions and runs out of registers
        return sum;
    }
};

}  // namespace
}  // namespace tokenloom

#include "../kernels/table.h"

namespace tokenloom {
extern const Kernels kAvx2Kernels = kernel_table("avx2");
}
