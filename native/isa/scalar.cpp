// clang-format off
#include "scalar.h"
#include "../kernels/table.h"
// clang-format on

namespace tokenloom {
extern const Kernels kScalarKernels = kernel_table("scalar");
}
