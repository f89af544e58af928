// Which kernels this CPU runs, and whether they give the right bits here.
#pragma once

#include <string>
#include <vector>

#include "kernels/kernels.h"

namespace tokenloom {

// Those whose instructions the CPU reports, fastest first. The last is the scalar reference.
std::vector<Kernels>& usable_kernels();

// The first that has the name, or any if it is empty, and passes a quick check against the reference.
const Kernels& checked_kernels(const std::string& isa);

}  // namespace tokenloom
