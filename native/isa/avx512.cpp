// clang-format off
#include "avx512.h"
#include "../kernels/table.h"
// clang-format on

namespace tokenloom {
#ifdef __AVX512BF16__
extern const Kernels kAvx512Kernels = kernel_table("avx512");
#else
extern const Kernels kAvx512VnniKernels = kernel_table("avx512-vnni");
#endif
}  // namespace tokenloom
