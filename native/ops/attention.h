// Attention over paged KV: planned once a step, run once a layer.
#pragma once

#include "cache/kv_cache.h"
#include "ops/attention_plan.h"
#include "ops/rotary.h"
#include "ops/row_norm.h"

namespace tokenloom {

// What may differ from one layer to the next.
struct LayerHeads {
    Rotary rotary;
    std::optional<double> scale{};  // of the scores; 1 / sqrt(dim) if not given
    std::optional<int> window{};    // the most keys that a query sees
    std::optional<RowNorm> query_norm{}, key_norm{};
};

// Attention that is not causal keeps nothing: all its layers take turns in one layer of pages of its own.
class Attention {
  public:
    Attention(Device& device, int heads, int kv_heads, int dim, bool causal, std::vector<LayerHeads> layers,
              int pages);

    bool causal() const { return causal_; }
    KvCache& cache() { return cache_; }
    int input_width() const { return (shape_.heads + 2 * shape_.kv_heads) * shape_.dim; }
    int output_width() const { return shape_.heads * shape_.dim; }

    // `batch` must outlive the step.
    void plan(const Batch& batch);
    void store(int layer, FloatRows qkv);
    void attend(int layer, FloatRows output, Upcoming upcoming);
    void release();

  private:
    struct Layer {
        LayerHeads heads;
        int stored_as;  // the cache's layer
        size_t rotations, plan;
    };
    struct Rotations {
        Rotary rotary;
        Buffer rows;
    };
    struct Token {
        int position, page;
    };
    struct SeenPages {
        const uint8_t* pages[kSegmentPages];
        int count = 0, first_key = 0;
    };

    int group() const { return shape_.heads / shape_.kv_heads; }
    void add_layer(LayerHeads heads);
    const Batch& with_own_pages(const Batch& batch);
    void prefetch_slot(int layer, int kv_head, int row) const;
    void prefetch_heads(const float* qkv, int kv_head) const;
    SeenPages find_pages(const Layer& layer, int task, int segment) const;
    void run_item(const Layer& layer, int task, FloatRows output, uint8_t* scratch) const;
    float* split_state(const AttentionPlan::Sight& sight, int segment, int head) const;

    Device& device_;
    HeadShape shape_;
    bool causal_;
    KvCache cache_;
    std::vector<Layer> layers_;
    std::vector<Rotations> rotations_;
    std::vector<AttentionPlan> plans_;

    Batch own_pages_;
    std::vector<Token> tokens_;
    std::vector<int> page_starts_;  // the first row in each page written, then the row count
    Buffer queries_, states_;
};

}  // namespace tokenloom
