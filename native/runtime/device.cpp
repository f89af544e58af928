#include "runtime/device.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(__x86_64__)
#include <cpuid.h>
#endif

namespace tokenloom {

extern const Kernels kScalarKernels, kAvx2Kernels, kAvx512VnniKernels, kAvx512Kernels, kNeonKernels;

std::vector<const Kernels*> usable_kernels() {
    std::vector<const Kernels*> usable;
#if defined(TOKENLOOM_SCALAR_ONLY)
#elif defined(__x86_64__)
    unsigned eax, ebx, ecx = 0, edx;
    __get_cpuid(1, &eax, &ebx, &ecx, &edx);
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && (ecx & bit_F16C);
    const bool vnni = avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
    if (vnni && __builtin_cpu_supports("avx512bf16")) usable.push_back(&kAvx512Kernels);
    if (vnni) usable.push_back(&kAvx512VnniKernels);
    if (avx2) usable.push_back(&kAvx2Kernels);
#elif defined(__linux__)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) usable.push_back(&kNeonKernels);
#elif defined(__APPLE__)
    usable.push_back(&kNeonKernels);
#endif
    usable.push_back(&kScalarKernels);
    return usable;
}

static const Kernels& find_kernels(const std::string& isa) {
    for (const Kernels* kernels : usable_kernels()) {
        if (isa.empty() || isa == kernels->isa) return *kernels;
    }
    throw std::invalid_argument("this CPU cannot run the instruction set " + isa);
}

static int checked_threads(int threads) {
    if (threads < 1) throw std::invalid_argument("a device needs at least one thread");
    return threads;
}

Device::Device(int threads, const std::string& isa)
    : kernels(find_kernels(isa)), pool(checked_threads(threads)), scratch_(threads) {}

void Device::reserve_scratch(size_t bytes) {
    for (Buffer& buffer : scratch_) buffer.reserve(bytes);
}

void Device::release_scratch() {
    for (Buffer& buffer : scratch_) buffer.release();
}

uint8_t* Device::allocate_weights(size_t bytes) {
    constexpr size_t kSlabBytes = size_t{1} << 30;
    bytes = round_up(bytes, kLine);
    if (slabs_.empty() || slab_used_ + bytes > slabs_.back().size()) {
        slabs_.emplace_back(std::max(bytes, kSlabBytes));
        slab_used_ = 0;
    }
    return slabs_.back().data() + std::exchange(slab_used_, slab_used_ + bytes);
}

void Device::undo_last_allocation(uint8_t* start) {
    const size_t offset = size_t(start - slabs_.back().data());
    std::memset(start, 0, slab_used_ - offset);
    slab_used_ = offset;
}

}  // namespace tokenloom
