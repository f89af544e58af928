// The pool of KV pages.
#pragma once

#include <cstring>
#include <stdexcept>
#include <vector>

#include "runtime/buffer.h"
#include "runtime/pool.h"

namespace tokenloom {

// Pages are grouped so that neighbours in one layer and head are neighbours in memory, which lets
// attention stream, while a short conversation still touches only the start of the pool.
class KvCache {
  public:
    KvCache(int layers, int kv_heads, int padded_dim, int pages)
        : kv_heads_(kv_heads),
          slices_(size_t(layers) * kv_heads),
          pages_(pages),
          slice_bytes_(head_page_bytes(padded_dim)),
          memory_(round_up(pages, kGroupPages) * slices_ * slice_bytes_) {}

    int pages() const { return pages_; }
    size_t page_bytes() const { return slices_ * slice_bytes_; }

    uint8_t* at(int page, int layer, int kv_head) const {
        return slice(page, size_t(layer) * kv_heads_ + kv_head);
    }

    void check(int page) const {
        if (page < 0 || page >= pages_) throw std::out_of_range("a page is outside the KV pool");
    }

    // Has all threads fault in a group's memory when it is first needed. Left to the stores, they would
    // all wait for the same huge page, one after another.
    void touch(int page, Pool& pool) {
        const size_t group = page / kGroupPages, bytes = kGroupPages * slices_ * slice_bytes_;
        if (group < touched_.size() && touched_[group]) return;
        touched_.resize(std::max(touched_.size(), group + 1));
        touched_[group] = true;
        pool.run(int(ceil_div(bytes, Buffer::kHugePage)), [&](int task, int) {
            // One write that changes nothing; a read first would map the shared zero page and fault twice.
            __atomic_fetch_add(memory_.data() + group * bytes + task * Buffer::kHugePage, 0,
                               __ATOMIC_RELAXED);
        });
    }

    void copy(int source, int target, Pool& pool) {
        check(source);
        check(target);
        touch(target, pool);
        pool.run(int(slices_), [&](int index, int) {
            std::memmove(slice(target, index), slice(source, index), slice_bytes_);
        });
    }

    void read(int page, uint8_t* bytes) const {
        for (size_t index = 0; index < slices_; ++index)
            std::memcpy(bytes + index * slice_bytes_, slice(page, index), slice_bytes_);
    }

    // Masked values are multiplied by zero, so one that is not finite would harm the page's later owners.
    void write(int page, const uint8_t* bytes) {
        for (size_t index = 0; index < slices_; ++index) {
            std::memcpy(slice(page, index), bytes + index * slice_bytes_, slice_bytes_);
            auto* const values = reinterpret_cast<uint16_t*>(slice(page, index) + slice_bytes_ / 2);
            for (size_t i = 0, count = slice_bytes_ / 4; i < count; ++i)
                values[i] = (values[i] & 0x7f80) == 0x7f80 ? 0 : values[i];
        }
    }

    void release() {
        memory_.release();
        touched_.clear();
    }

  private:
    static constexpr size_t kGroupPages = 16;

    uint8_t* slice(size_t page, size_t index) const {
        return memory_.data() +
               ((page / kGroupPages * slices_ + index) * kGroupPages + page % kGroupPages) * slice_bytes_;
    }

    int kv_heads_;
    size_t slices_;
    int pages_;
    size_t slice_bytes_;
    Buffer memory_;
    std::vector<bool> touched_;  // by group
};

}  // namespace tokenloom
