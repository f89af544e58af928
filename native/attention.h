// Causal attention over paged KV, with rotary positions: planned once a step, run once a layer.
#pragma once

#include <vector>

#include "batch.h"
#include "device.h"
#include "kv_cache.h"

namespace tokenloom {

class Attention {
  public:
    // `frequencies` holds dim / 2 angles, in radians a position.
    Attention(Device& device, int layers, int heads, int kv_heads, int dim, std::vector<float> frequencies,
              int pages);

    KvCache& cache() { return cache_; }
    int input_width() const { return (shape_.heads + 2 * shape_.kv_heads) * shape_.dim; }
    int output_width() const { return shape_.heads * shape_.dim; }

    // `batch` must outlive the step.
    void plan(const Batch& batch);
    void store(int layer, const float* qkv, size_t stride);
    void attend(int layer, float* output, size_t stride, Upcoming upcoming);

  private:
    struct Token {
        int position, page;
        int first_state;  // in states_, one for each segment; -1 when a single task sees all its keys
    };
    // Some tokens against some segments of one page table. Each KV head makes a task of it.
    struct Item {
        const int* pages;
        int first_segment, end_segment;
        int first_reader, readers;  // in readers_
    };
    struct SegmentRead {
        const int* pages;
        int segment, row;
        bool whole;  // every key of the segment is visible
    };

    int group() const { return shape_.heads / shape_.kv_heads; }
    int tokens_per_item() const { return std::max(1, kAttentionRows / group()); }
    void plan_span(const Span& span, const int* pages);
    void share_segments();
    void write_rotation(int position, float* rotation) const;
    void prefetch_slot(int layer, int kv_head, int row) const;
    void prefetch_heads(const float* qkv, int kv_head) const;
    int find_pages(const Item& item, int segment, int layer, int kv_head, const uint8_t** pages) const;
    void run_item(int task, int layer, float* output, size_t stride, uint8_t* scratch) const;
    float* split_state(int row, int segment, int head) const;

    Device& device_;
    HeadShape shape_;
    std::vector<float> frequencies_;
    KvCache cache_;

    std::vector<Token> tokens_;
    std::vector<Item> items_;
    std::vector<int> readers_, split_rows_;
    std::vector<int> page_starts_;  // the first row in each page written, then the row count
    std::vector<SegmentRead> segment_reads_;
    int state_count_ = 0;
    Buffer rotations_, queries_, states_;
};

}  // namespace tokenloom
