#include "runtime/device.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

namespace tokenloom {

Device::Device(int threads, const Kernels& kernels, Placement where)
    : kernels(kernels), placement(std::move(where)), pool(threads, placement.cpus), scratch_(threads) {
    if (std::ranges::any_of(placement.nodes, [](int node) { return node < 0 || node >= 1024; }))
        throw std::invalid_argument("there is no such NUMA node");
}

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
        interleave_memory(placement, slabs_.back().data(), slabs_.back().size());
    }
    divide_memory(placement, slabs_.back().data() + slab_used_, bytes);
    return slabs_.back().data() + std::exchange(slab_used_, slab_used_ + bytes);
}

void Device::undo_last_allocation(uint8_t* start) {
    const size_t offset = size_t(start - slabs_.back().data());
    std::memset(start, 0, slab_used_ - offset);
    slab_used_ = offset;
}

}  // namespace tokenloom
