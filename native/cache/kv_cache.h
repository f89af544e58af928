// The pool of KV pages.
#pragma once

#include <cstring>
#include <stdexcept>
#include <vector>

#include "runtime/buffer.h"
#include "runtime/pool.h"

namespace tokenloom {

struct KvShape {
    int heads, padded_dim;
    bool operator==(const KvShape&) const = default;
};

// A page has a slice for each layer and head. Pages are grouped so that neighbours in one slice are
// neighbours in memory, which lets attention stream, while a short conversation still touches only the
// start of the pool.
class KvCache {
  public:
    KvCache(const std::vector<KvShape>& layers, int pages) : pages_(pages) {
        for (const KvShape& layer : layers) {
            first_slices_.push_back(slices_.size());
            for (int head = 0; head < layer.heads; ++head) {
                slices_.push_back({page_bytes_, head_page_bytes(layer.padded_dim)});
                page_bytes_ += slices_.back().bytes;
            }
        }
        memory_ = Buffer(round_up(pages, kGroupPages) * page_bytes_);
    }

    int pages() const { return pages_; }
    size_t page_bytes() const { return page_bytes_; }

    uint8_t* at(int page, int layer, int kv_head) const {
        return at(page, slices_[first_slices_[layer] + kv_head]);
    }

    void check(int page) const {
        if (page < 0 || page >= pages_) throw std::out_of_range("a page is outside the KV pool");
    }

    // Has all threads fault in a group's memory when it is first needed. Left to the stores, they would
    // all wait for the same huge page, one after another.
    void touch(int page, Pool& pool) {
        const size_t group = page / kGroupPages, bytes = kGroupPages * page_bytes_;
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
        pool.run(int(slices_.size()), [&](int index, int) {
            const Slice& slice = slices_[index];
            std::memmove(at(target, slice), at(source, slice), slice.bytes);
        });
    }

    void read(int page, uint8_t* bytes) const {
        for (const Slice& slice : slices_) std::memcpy(bytes + slice.offset, at(page, slice), slice.bytes);
    }

    // Masked values are multiplied by zero, so one that is not finite would harm the page's later owners.
    void write(int page, const uint8_t* bytes) {
        for (const Slice& slice : slices_) {
            std::memcpy(at(page, slice), bytes + slice.offset, slice.bytes);
            auto* const values = reinterpret_cast<uint16_t*>(at(page, slice) + slice.bytes / 2);
            for (size_t i = 0, count = slice.bytes / 4; i < count; ++i)
                values[i] = (values[i] & 0x7f80) == 0x7f80 ? 0 : values[i];
        }
    }

    void release() {
        memory_.release();
        touched_.clear();
    }

  private:
    static constexpr size_t kGroupPages = 16;

    struct Slice {
        size_t offset, bytes;  // in a page that is read out
    };

    uint8_t* at(size_t page, const Slice& slice) const {
        return memory_.data() + (page / kGroupPages * page_bytes_ + slice.offset) * kGroupPages +
               page % kGroupPages * slice.bytes;
    }

    int pages_;
    size_t page_bytes_ = 0;
    std::vector<Slice> slices_;
    std::vector<size_t> first_slices_;  // by layer
    Buffer memory_;
    std::vector<bool> touched_;  // by group
};

}  // namespace tokenloom
