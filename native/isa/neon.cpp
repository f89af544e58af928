// clang-format off
#include "neon.h"
#include "../kernels/table.h"
// clang-format on

namespace tokenloom {
extern const Kernels kNeonKernels = kernel_table("neon");
}
