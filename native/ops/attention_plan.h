// How a step's attention is cut into tasks. The layers that have the same window, group size and
// cache group share a plan.
#pragma once

#include "cache/page_pool.h"

namespace tokenloom {

// For each row of a step, a word for each page of its sequence, with a bit for each key that the row sees.
class KeyMasks {
  public:
    void clear(const Batch& batch) {
        starts_.clear();
        size_t words = 0;
        for (const Span& span : batch.spans) {
            const size_t each = ceil_div(span.start + span.rows, kSegment) * kSegmentPages;
            for (int row = 0; row < span.rows; ++row) starts_.push_back(std::exchange(words, words + each));
        }
        words_.reserve(words * 4);
        std::fill_n(words_.data<uint32_t>(), words, 0);
    }
    uint32_t* row(int index) const { return words_.data<uint32_t>() + starts_[index]; }
    void release() { words_.release(); }

  private:
    std::vector<size_t> starts_;
    Buffer words_;
};

class AttentionPlan {
  public:
    // A row sees the keys from position `hidden` up to, but without, `visible`.
    struct Sight {
        int hidden, visible;
        int first_state;  // it has one for each segment in sight; -1 when a single task sees all its keys

        int first_segment() const { return hidden / kSegment; }
        int end_segment() const { return int(ceil_div(visible, kSegment)); }
    };
    // Some rows against some segments of one page table. Each KV head makes a task of it.
    struct Item {
        const int* pages;
        int first_segment, end_segment;
        int first_reader, readers;  // in `readers`
    };

    AttentionPlan(bool causal, bool mutual, int window, int rows_per_item, CacheGroup group, int block_pages)
        : causal_(causal),
          mutual_(mutual),
          window_(window),
          rows_per_item_(rows_per_item),
          group_(group),
          block_pages_(block_pages) {}

    bool suits(bool mutual, int window, int rows_per_item, CacheGroup group) const {
        return mutual == mutual_ && window == window_ && rows_per_item == rows_per_item_ && group == group_;
    }
    // `batch` must outlive the step.
    void make(const Batch& batch);

    std::vector<Sight> sights;  // by row
    std::vector<Item> items;
    std::vector<int> readers, split_rows;
    int state_count = 0;

  private:
    struct SegmentRead {
        const int* pages;
        int segment, row;
        bool whole;  // the sequence reaches the segment's end
    };

    void add_span(const Span& span, const int* pages);
    void share_segments();

    bool causal_, mutual_;
    int window_, rows_per_item_;
    CacheGroup group_;
    int block_pages_;  // entries of a page table for each block
    std::vector<SegmentRead> segment_reads_;
};

}  // namespace tokenloom
