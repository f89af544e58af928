// This machine, as the ops use it: the chosen kernels, the threads, their scratch, and room for weights.
#pragma once

#include <string>
#include <vector>

#include "runtime/buffer.h"
#include "runtime/instruction_sets.h"
#include "runtime/pool.h"

namespace tokenloom {

// Serves one caller at a time.
class Device {
  public:
    // An empty `isa` takes the fastest.
    Device(int threads, const std::string& isa, Placement placement = {})
        : Device(threads, checked_kernels(isa), std::move(placement)) {}
    Device(int threads, const Kernels& kernels, Placement placement = {});

    const Kernels kernels;
    const Placement placement;
    Pool pool;
    size_t row_block_bytes = 640 << 10;  // of prepared rows that a panel passes over; about half the L2 cache

    void reserve_scratch(size_t bytes);
    void release_scratch();
    uint8_t* scratch(int thread) const { return scratch_[pool.is_simulating() ? 0 : thread].data(); }

    // Zeroed memory that lasts as long as the device. Matrices lie end to end so that they share huge pages.
    uint8_t* allocate_weights(size_t bytes);
    void undo_last_allocation(uint8_t* start);

  private:
    std::vector<Buffer> scratch_, slabs_;
    size_t slab_used_ = 0;
};

}  // namespace tokenloom
