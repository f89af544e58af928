#include "cache/page_pool.h"

#include <cstring>

namespace tokenloom {

int pages_holding(const std::vector<size_t>& pieces, size_t page_bytes) {
    Piece last{};
    for (const size_t bytes : pieces) last = last.followed_by(bytes, page_bytes);
    return pieces.empty() ? 0 : last.page + 1;
}

PagePool::PagePool(GroupSizes sizes) : sizes_(sizes) {
    const bool is_sound = sizes.page_bytes && sizes.page_bytes % kLine == 0 && sizes.page_bytes >> 32 == 0 &&
                          sizes.window >= 0 && sizes.window_pages >= 0 && sizes.state_pages >= 0 &&
                          bool(sizes.window) == bool(sizes.window_pages);
    if (!is_sound || !has_groups()) throw std::invalid_argument("the cache groups have impossible sizes");
}

int PagePool::add_piece(CacheGroup group, size_t bytes, bool ends_in_bf16) {
    std::vector<Piece>& pieces = pieces_[int(group)];
    if (!has_groups() && group == CacheGroup::full) sizes_.page_bytes += bytes;
    const Piece piece = (pieces.empty() ? Piece{} : pieces.back()).followed_by(bytes, sizes_.page_bytes);
    if (bytes > sizes_.page_bytes || piece.page >= page_count(group))
        throw std::invalid_argument("a layer does not fit the pages of its cache group");
    pieces.emplace_back(piece).ends_in_bf16 = ends_in_bf16;
    return int(pieces.size()) - 1;
}

void PagePool::allocate(int pages) {
    memory_ = Buffer(round_up(pages, kRunPages) * sizes_.page_bytes);
    if (has_groups()) uses_ = Buffer(pages * sizeof(int));
    touched_.clear();
    pages_ = pages;
}

int PagePool::page_count(CacheGroup group) const {
    if (group == CacheGroup::full) return 1;
    return group == CacheGroup::window ? sizes_.window_pages : sizes_.state_pages;
}

size_t PagePool::row_bytes(CacheGroup group) const {
    size_t total = 0;
    for (const Piece& piece : pieces_[int(group)]) total += piece.bytes;
    return total;
}

// Has all threads fault in a run's memory when it is first needed. Left to the stores, they would all wait
// for the same huge page, one after another.
void PagePool::touch(int page, Pool& threads) {
    check(page);
    const size_t run = page / kRunPages, bytes = kRunPages * sizes_.page_bytes;
    if (run < touched_.size() && touched_[run]) return;
    touched_.resize(std::max(touched_.size(), run + 1));
    touched_[run] = true;
    threads.run(int(ceil_div(bytes, Buffer::kHugePage)), [&](int task, int) {
        // One write that changes nothing; a read first would map the shared zero page and fault twice.
        __atomic_fetch_add(memory_.data() + run * bytes + task * Buffer::kHugePage, 0, __ATOMIC_RELAXED);
    });
}

// Calls work(piece) for pieces that together are a whole page of any group.
template <class Work>
void PagePool::for_each_part(Pool& threads, const Work& work) const {
    constexpr size_t kPartBytes = 64 << 10;
    const std::vector<Piece>& full = pieces_[int(CacheGroup::full)];
    const size_t bytes = sizes_.page_bytes;
    threads.run(int(has_groups() ? ceil_div(bytes, kPartBytes) : full.size()), [&](int index, int) {
        const size_t offset = index * kPartBytes;
        work(has_groups() ? Piece{0, offset, std::min(kPartBytes, bytes - offset)} : full[index]);
    });
}

// Masked values are multiplied by zero, so they must be finite. What another group has left may not be.
void PagePool::claim(CacheGroup group, const int* pages, Pool& threads) {
    for (int index = 0; index < page_count(group); ++index) {
        const int page = pages[index];
        touch(page, threads);
        if (!has_groups()) continue;
        const int use = group == CacheGroup::state ? -1 : group == CacheGroup::full ? 1 : 2 + index;
        const int last_use = std::exchange(uses_.data<int>()[page], use);
        if (group != CacheGroup::state && last_use && last_use != use)
            for_each_part(threads, [&](const Piece& part) { std::memset(at(page, part), 0, part.bytes); });
    }
}

void PagePool::check_states(const Span& span) const {
    const auto check_state = [&](const std::vector<int>& pages) {
        if (pages.size() != size_t(sizes_.state_pages))
            throw std::invalid_argument("a state does not have its number of pages");
        for (const int page : pages) check(page);
    };
    check_state(span.state);
    int earliest = span.start;
    for (const Snapshot& snapshot : span.snapshots) {
        if (snapshot.position < earliest || snapshot.position > span.start + span.rows)
            throw std::out_of_range("snapshots must ascend within their span");
        earliest = snapshot.position;
        check_state(snapshot.pages);
    }
}

void PagePool::plan(const Batch& batch, Pool& threads) {
    for (const int page : batch.pages) touch(page, threads);
    if (!has_groups()) return;
    const auto window_block = [&](const Span& span, size_t block) {
        return batch.window_pages.data() + span.first_window_page + block * sizes_.window_pages;
    };
    const auto end_block = [](const Span& span) { return ceil_div(span.start + span.rows, kPanel); };
    for (const Span& span : batch.spans) {
        if (sizes_.state_pages) check_states(span);
        if (!sizes_.window_pages) continue;
        std::for_each(window_block(span, sizes_.first_seen_block(span)), window_block(span, end_block(span)),
                      [&](int page) { check(page); });
    }
    for (const Span& span : batch.spans) {
        for (size_t block = span.start / kPanel; block < end_block(span); ++block) {
            claim(CacheGroup::full, &batch.pages[span.first_page + block], threads);
            claim(CacheGroup::window, window_block(span, block), threads);
        }
        claim(CacheGroup::state, span.state.data(), threads);
        for (const Snapshot& snapshot : span.snapshots)
            claim(CacheGroup::state, snapshot.pages.data(), threads);
    }
}

void PagePool::copy(int source, int target, Pool& threads) {
    check(source);
    touch(target, threads);
    for_each_part(threads,
                  [&](const Piece& part) { std::memmove(at(target, part), at(source, part), part.bytes); });
    if (has_groups()) uses_.data<int>()[target] = uses_.data<int>()[source];
}

void PagePool::read(CacheGroup group, const int* pages, uint8_t* row) const {
    for (const Piece& piece : pieces_[int(group)])
        row = std::copy_n(at(pages[piece.page], piece), piece.bytes, row);
}

void PagePool::write(CacheGroup group, const int* pages, const uint8_t* row) {
    for (const Piece& piece : pieces_[int(group)]) {
        uint8_t* const bytes = at(pages[piece.page], piece);
        std::memcpy(bytes, std::exchange(row, row + piece.bytes), piece.bytes);
        if (!piece.ends_in_bf16) continue;
        // A value that is not finite would harm the page's later owners.
        auto* const values = reinterpret_cast<uint16_t*>(bytes + piece.bytes / 2);
        for (size_t i = 0, count = piece.bytes / 4; i < count; ++i)
            values[i] = (values[i] & 0x7f80) == 0x7f80 ? 0 : values[i];
    }
}

void PagePool::release() {
    memory_.release();
    uses_.release();
    touched_.clear();
}

}  // namespace tokenloom
