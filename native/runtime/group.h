// The shards that split one model, and how they hand each other rows within a step.
#pragma once

#include <functional>
#include <memory>
#include <stdexcept>

#include "runtime/batch.h"
#include "runtime/device.h"

namespace tokenloom {

// All shards make the same calls in the same order, each from one thread.
class Group {
  public:
    // Fills the other shards' blocks, each of so many floats, which lie in order from the memory's start.
    using AllGather = std::function<void(size_t)>;

    // Every shard maps this `memory`, which starts as zeros. A wait of `seconds` for a shard throws.
    Group(int shard, int size, std::span<uint8_t> memory, double seconds);
    Group(int shard, int size, std::span<uint8_t> memory, AllGather all_gather);

    int shard() const { return shard_; }
    int size() const { return size_; }

    // Calls take(shard, row, values) for each row of each shard. No shard's rows are wider than `most_width`.
    template <class Take>
    void share(Device& device, FloatRows own, int rows, int width, int most_width, const Take& take) {
        const size_t stride = round_up(most_width, kLine / 4);
        const int at_once = int(capacity_ / size_ / stride);
        if (!at_once) throw std::length_error("a row is too wide for the memory that the shards share");
        for (int first = 0; first < rows; first += at_once) {
            const int count = std::min(at_once, rows - first);
            const FloatRows all{next_blocks(), stride};
            device.pool.run(count, [&](int row, int) {
                std::copy_n(own.row(first + row), width, all.row(shard_ * count + row));
            });
            if (all_gather_) all_gather_(count * stride);
            else meet();
            device.pool.run(count, [&](int row, int) {
                for (int shard = 0; shard < size_; ++shard)
                    take(shard, first + row, all.row(shard * count + row));
            });
        }
    }

  private:
    struct alignas(2 * kLine) Progress {
        std::atomic<uint32_t> turn, sleepers;
    };

    // Turns alternate between two halves, so that a shard may write while a slower one still reads.
    float* next_blocks() { return all_gather_ ? blocks_ : blocks_ + ++turn_ % 2 * capacity_; }
    void meet();
    void wait_for(int shard);

    int shard_, size_;
    float* blocks_;
    size_t capacity_;  // floats in one turn
    AllGather all_gather_;
    Progress* progress_ = nullptr;  // by shard
    uint32_t turn_ = 0;
    double seconds_ = 0;
};

// Consecutive runs of something, one for each shard: the columns of a value, or the rows of a table.
class Split {
  public:
    Split(std::shared_ptr<Group> group, const std::vector<int>& widths);

    Group& group() const { return *group_; }
    int whole() const { return bounds_.back(); }
    int first() const { return bounds_[group_->shard()]; }
    int own() const { return bounds_[group_->shard() + 1] - first(); }
    bool holds(int shard, int index) const { return bounds_[shard] <= index && index < bounds_[shard + 1]; }

    // Writes, or adds, every shard's columns side by side. Null `output` data takes nothing.
    void gather(Device& device, FloatRows input, int rows, FloatRows output, bool adds = false) const;

  private:
    std::shared_ptr<Group> group_;
    std::vector<int> bounds_{0};
    int widest_ = 0;
};

}  // namespace tokenloom
