#include "ops/attention_plan.h"

#include <algorithm>
#include <tuple>

namespace tokenloom {

void AttentionPlan::make(const Batch& batch) {
    sights.clear();
    items.clear();
    readers.clear();
    split_rows.clear();
    segment_reads_.clear();
    state_count = 0;
    for (const Span& span : batch.spans)
        add_span(span, group_ == CacheGroup::window ? &batch.window_pages[span.first_window_page]
                                                    : &batch.pages[span.first_page]);
    share_segments();
}

// A long span makes enough tasks by its tokens. A short one is split by segment, so that every thread
// can stream a part of one long context, and so that sequences with a common prefix can read it together.
void AttentionPlan::add_span(const Span& span, const int* pages) {
    const bool split = span.rows < rows_per_item_ && span.start + span.rows > kSegment;
    for (int index = 0; index < span.rows; ++index) {
        const int row = span.first_row + index, position = span.start + index;
        const int ahead = mutual_ ? std::max(1, span.mutual_rows - index) : 1;
        const int visible = position + (causal_ ? ahead : std::min(span.rows - index, window_));
        const Sight sight{std::max(0, position + 1 - window_), visible, split ? state_count : -1};
        sights.push_back(sight);
        if (split) {
            split_rows.push_back(row);
            state_count += sight.end_segment() - sight.first_segment();
            for (int segment = sight.first_segment(); segment < sight.end_segment(); ++segment)
                segment_reads_.push_back({pages, segment, row, visible / kSegment > segment});
            continue;
        }
        if (index % rows_per_item_ == 0)
            items.push_back({pages, sight.first_segment(), 0, int(readers.size()), 0});
        readers.push_back(row);
        items.back().readers += 1;
        items.back().end_segment = sight.end_segment();
    }
}

void AttentionPlan::share_segments() {
    const size_t entries = size_t(kSegmentPages) * block_pages_;
    const auto first_page = [&](const SegmentRead& read) { return read.pages + read.segment * entries; };
    std::ranges::sort(segment_reads_, {}, [&](const SegmentRead& read) {
        return std::tuple(*first_page(read), !read.whole, read.row);
    });
    const SegmentRead* leader = nullptr;
    for (const SegmentRead& read : segment_reads_) {
        const bool joins = leader && leader->segment == read.segment &&
                           items.back().readers < rows_per_item_ &&
                           (leader->pages == read.pages ||
                            (leader->whole && read.whole &&
                             std::equal(first_page(read), first_page(read) + entries, first_page(*leader))));
        if (!joins) {
            leader = &read;
            items.push_back({read.pages, read.segment, read.segment + 1, int(readers.size()), 0});
        }
        readers.push_back(read.row);
        items.back().readers += 1;
    }
}

}  // namespace tokenloom
