// The ranks that split one model, and how they hand each other rows within a step.
#pragma once

#include <functional>
#include <memory>
#include <stdexcept>

#include "runtime/batch.h"
#include "runtime/device.h"

namespace tokenloom {

// All ranks make the same calls in the same order, each from one thread.
class Group {
  public:
    // Fills the other ranks' blocks, each of so many floats, which lie in order from the memory's start.
    using AllGather = std::function<void(size_t)>;

    // Every rank maps this `memory`, which starts as zeros. A wait of `seconds` for a rank throws.
    Group(int rank, int size, std::span<uint8_t> memory, double seconds);
    Group(int rank, int size, std::span<uint8_t> memory, AllGather all_gather);

    int rank() const { return rank_; }
    int size() const { return size_; }

    // Calls take(rank, row, values) for each row of each rank. No rank's rows are wider than `most_width`.
    template <class Take>
    void share(Device& device, FloatRows own, int rows, int width, int most_width, const Take& take) {
        const size_t stride = round_up(most_width, kLine / 4);
        const int at_once = int(capacity_ / size_ / stride);
        if (!at_once) throw std::length_error("a row is too wide for the memory that the ranks share");
        for (int first = 0; first < rows; first += at_once) {
            const int count = std::min(at_once, rows - first);
            const FloatRows all{next_blocks(), stride};
            device.pool.run(count, [&](int row, int) {
                std::copy_n(own.row(first + row), width, all.row(rank_ * count + row));
            });
            if (all_gather_) all_gather_(count * stride);
            else meet();
            device.pool.run(count, [&](int row, int) {
                for (int rank = 0; rank < size_; ++rank) take(rank, first + row, all.row(rank * count + row));
            });
        }
    }

  private:
    struct alignas(2 * kLine) Progress {
        std::atomic<uint32_t> turn, sleepers;
    };

    // Turns alternate between two halves, so that a rank may write while a slower one still reads.
    float* next_blocks() { return all_gather_ ? blocks_ : blocks_ + ++turn_ % 2 * capacity_; }
    void meet();
    void wait_for(int rank);

    int rank_, size_;
    float* blocks_;
    size_t capacity_;  // floats in one turn
    AllGather all_gather_;
    Progress* progress_ = nullptr;  // by rank
    uint32_t turn_ = 0;
    double seconds_ = 0;
};

// Consecutive runs of something, one for each rank: the columns of a value, or the rows of a table.
class Split {
  public:
    Split(std::shared_ptr<Group> group, const std::vector<int>& widths);

    Group& group() const { return *group_; }
    int whole() const { return bounds_.back(); }
    int first() const { return bounds_[group_->rank()]; }
    int own() const { return bounds_[group_->rank() + 1] - first(); }
    bool holds(int rank, int index) const { return bounds_[rank] <= index && index < bounds_[rank + 1]; }

    // Writes, or adds, every rank's columns side by side. Null `output` data takes nothing.
    void gather(Device& device, FloatRows input, int rows, FloatRows output, bool adds = false) const;

  private:
    std::shared_ptr<Group> group_;
    std::vector<int> bounds_{0};
    int widest_ = 0;
};

}  // namespace tokenloom
