// clang-format off
#include "avx2.h"
#include "../kernels/table.h"
// clang-format on

namespace tokenloom {
#ifdef __AVXVNNI__
extern const Kernels kAvxVnniKernels = kernel_table("avx-vnni");
#else
extern const Kernels kAvx2Kernels = kernel_table("avx2");
#endif
}  // namespace tokenloom
