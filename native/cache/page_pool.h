// The pages that hold what sequences keep: KV for every token, KV within a window, and recurrent states.
#pragma once

#include <array>
#include <stdexcept>
#include <vector>

#include "runtime/batch.h"
#include "runtime/buffer.h"
#include "runtime/pool.h"

namespace tokenloom {

enum class CacheGroup { full, window, state };

// Of a model that has more than the full group.
struct GroupSizes {
    size_t page_bytes = 0;
    int window = 0;                         // the most keys that a query sees in the window group
    int window_pages = 0, state_pages = 0;  // that hold one block of the window group, and one state

    int first_seen_block(const Span& span) const { return std::max(0, span.start + 1 - window) / kPanel; }
};

// A block or a state is made of pieces, such as one KV head of one layer. No piece straddles two pages.
struct Piece {
    int page;  // among those of its block or state
    size_t offset, bytes;
    bool ends_in_bf16 = false;  // its second half, which must stay finite

    Piece followed_by(size_t next_bytes, size_t page_bytes) const {
        if (offset + bytes + next_bytes > page_bytes) return {page + 1, 0, next_bytes};
        return {page, offset + bytes, next_bytes};
    }
};

int pages_holding(const std::vector<size_t>& pieces, size_t page_bytes);

// With only the full group, pages are interleaved so that neighbours in one piece are neighbours in memory,
// which lets attention stream, while a short conversation still touches only the start of the pool. With
// more groups a page is one run of memory, which each group divides in its own way.
class PagePool {
  public:
    PagePool() = default;
    explicit PagePool(GroupSizes sizes);

    // Returns its number in the group. Without `GroupSizes` a page grows by it, so `allocate` comes later.
    int add_piece(CacheGroup group, size_t bytes, bool ends_in_bf16 = false);
    void allocate(int pages);

    int pages() const { return pages_; }
    bool has_groups() const { return sizes_.window_pages || sizes_.state_pages; }
    const GroupSizes& sizes() const { return sizes_; }
    // Both are of one block or state.
    int page_count(CacheGroup group) const;
    size_t row_bytes(CacheGroup group) const;

    uint8_t* at(CacheGroup group, const int* pages, int piece) const {
        const Piece& place = pieces_[int(group)][piece];
        return at(pages[place.page], place);
    }
    float* state(const std::vector<int>& pages, int piece) const {
        return reinterpret_cast<float*>(at(CacheGroup::state, pages.data(), piece));
    }

    void check(int page) const {
        if (page < 0 || page >= pages_) throw std::out_of_range("a page is outside the KV pool");
    }
    // Checks every page that a step reads, and readies those that it writes.
    void plan(const Batch& batch, Pool& threads);
    // Readies the pages of one block or state for writing.
    void claim(CacheGroup group, const int* pages, Pool& threads);

    void copy(int source, int target, Pool& threads);
    void read(CacheGroup group, const int* pages, uint8_t* row) const;
    void write(CacheGroup group, const int* pages, const uint8_t* row);
    void release();

  private:
    static constexpr size_t kRunPages = 16;  // that are interleaved, and faulted in together

    uint8_t* at(size_t page, const Piece& piece) const {
        if (has_groups()) return memory_.data() + page * sizes_.page_bytes + piece.offset;
        return memory_.data() + (page / kRunPages * sizes_.page_bytes + piece.offset) * kRunPages +
               page % kRunPages * piece.bytes;
    }
    void touch(int page, Pool& threads);
    void check_states(const Span& span) const;
    template <class Work>
    void for_each_part(Pool& threads, const Work& work) const;

    GroupSizes sizes_;
    int pages_ = 0;
    std::array<std::vector<Piece>, 3> pieces_;  // by group
    Buffer memory_;
    std::vector<bool> touched_;  // by run
    Buffer uses_;                // with groups, an int for each page: how it was last divided, or 0
};

}  // namespace tokenloom
