#include "runtime/group.h"

#include <unistd.h>

#include <chrono>

#if defined(__linux__)
#include <linux/futex.h>
#include <sys/syscall.h>
#endif

namespace tokenloom {
namespace {

// std::atomic's own wait does not reach other processes. Both may return early.
#if defined(__linux__)
void sleep_while(std::atomic<uint32_t>& word, uint32_t value) {
    const timespec most{0, 100'000'000};
    syscall(SYS_futex, &word, FUTEX_WAIT, value, &most, nullptr, 0);
}
void wake_all(std::atomic<uint32_t>& word) {
    syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}
#else
void sleep_while(std::atomic<uint32_t>&, uint32_t) { usleep(100); }
void wake_all(std::atomic<uint32_t>&) {}
#endif

}  // namespace

Group::Group(int shard, int size, std::span<uint8_t> memory, AllGather all_gather)
    : shard_(shard),
      size_(size),
      blocks_(reinterpret_cast<float*>(memory.data())),
      capacity_(memory.size() / 4),
      all_gather_(std::move(all_gather)) {
    if (shard < 0 || shard >= size || memory.size() < size * sizeof(Progress) ||
        reinterpret_cast<size_t>(memory.data()) % alignof(Progress))
        throw std::invalid_argument("a group needs a shard within its size, and aligned memory");
}

Group::Group(int shard, int size, std::span<uint8_t> memory, double seconds)
    : Group(shard, size, memory, AllGather{}) {
    progress_ = reinterpret_cast<Progress*>(memory.data());
    blocks_ = reinterpret_cast<float*>(progress_ + size);
    capacity_ = (memory.size() - size * sizeof(Progress)) / 2 / kLine * kLine / 4;
    seconds_ = seconds;
}

void Group::meet() {
    Progress& own = progress_[shard_];
    own.turn = turn_;
    if (own.sleepers) wake_all(own.turn);
    for (int shard = 0; shard < size_; ++shard) wait_for(shard);
}

void Group::wait_for(int shard) {
    Progress& other = progress_[shard];
    const uint32_t behind = turn_ - 1;  // a shard is never more than one turn from another
    if (other.turn != behind) return;
    const auto start = std::chrono::steady_clock::now();
    while (other.turn == behind) {
        const std::chrono::duration<double> waited = std::chrono::steady_clock::now() - start;
        if (waited < kSpinTime) {
            relax();
        } else if (waited < kAwakeTime) {
            std::this_thread::yield();
        } else if (waited.count() < seconds_) {
            ++other.sleepers;
            sleep_while(other.turn, behind);
            --other.sleepers;
        } else {
            throw std::runtime_error("tensor-parallel shard " + std::to_string(shard) + " does not answer");
        }
    }
}

Split::Split(std::shared_ptr<Group> group, const std::vector<int>& widths) : group_(std::move(group)) {
    if (widths.size() != size_t(group_->size()) || std::ranges::min(widths) < 1)
        throw std::invalid_argument("a split needs something for each shard");
    for (const int width : widths) bounds_.push_back(bounds_.back() + width);
    widest_ = std::ranges::max(widths);
}

void Split::gather(Device& device, FloatRows input, int rows, FloatRows output, bool adds) const {
    group_->share(device, input, rows, own(), widest_, [&](int shard, int row, const float* values) {
        if (!output.data) return;
        float* const target = output.row(row) + bounds_[shard];
        const int width = bounds_[shard + 1] - bounds_[shard];
        if (!adds) std::copy_n(values, width, target);
        else
            for (int i = 0; i < width; ++i) target[i] += values[i];
    });
}

}  // namespace tokenloom
