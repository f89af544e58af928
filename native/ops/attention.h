// Attention over paged KV: planned once a step, run once a layer.
#pragma once

#include "cache/page_pool.h"
#include "ops/attention_plan.h"
#include "ops/rotary.h"
#include "ops/row_norm.h"

namespace tokenloom {

struct LayerHeads {
    int queries, keys, dim;
    Rotary rotary{};
    std::optional<double> scale{};  // of the scores; 1 / sqrt(dim) if not given
    std::optional<int> window{};    // a query sees only the keys that are less than this far from it
    std::optional<RowNorm> query_norm{}, key_norm{};
    // For each query head, what a score gains by the key's distance from the query: an odd number of
    // entries, with distance 0 in the middle. The outermost serve all greater distances.
    std::vector<float> distance_bias{};
    std::optional<int> reads_layer{};  // an earlier layer, whose KV this one reads instead of storing any
    std::vector<float> sinks{};        // for each query head, the score of one more key, whose value is zero
    CacheGroup stored_in = CacheGroup::full;
    bool mutual = false;  // a span's mutual rows also see the later ones among them
    KvFormat kv_format = KvFormat::bf16;
};

// Attention that is not causal keeps nothing: layers of one shape take turns in pages of its own.
class Attention {
  public:
    // Adds the layers' pieces to `pages`.
    Attention(Device& device, PagePool& pages, bool causal, std::vector<LayerHeads> layers);

    bool causal() const { return causal_; }
    const LayerHeads& heads(int layer) const { return layers_.at(layer).heads; }

    // `batch` must outlive the step.
    void plan(const Batch& batch);
    // Keeps the queries for `attend`. A layer that reads another's KV is given no keys and values.
    void store(int layer, FloatRows queries, FloatRows keys, FloatRows values);
    // `masks` is null, or narrows what each row sees.
    void attend(int layer, const KeyMasks* masks, FloatRows output, Upcoming upcoming);
    void release();

  private:
    struct Layer {
        LayerHeads heads;
        HeadShape shape;
        int first_piece;  // in its cache group, which has one for each KV head
        size_t rotations, plan;
        int bias_reach;
        std::vector<float> bias;  // for each head, as `Query::bias` wants it

        int group() const { return shape.heads / shape.kv_heads; }
        const float* sink(int head) const { return heads.sinks.empty() ? nullptr : &heads.sinks[head]; }
    };
    struct Rotations {
        Rotary rotary;
        Buffer rows;
    };
    struct Token {
        int position;
        const int *page, *window_pages;  // of its block
    };
    struct SeenPages {
        const uint8_t* pages[kSegmentPages];
        int count = 0, first_key = 0;
    };

    void add_layer(LayerHeads heads);
    int place_in_cache(const LayerHeads& heads, const HeadShape& shape);
    uint8_t* stored_page(const Layer& layer, int row, int kv_head) const;
    uint8_t* query(const HeadShape& shape, size_t row, int head) const;
    const Batch& with_own_pages(const Batch& batch);
    void prefetch_slot(const Layer& layer, int kv_head, int row) const;
    SeenPages find_pages(const Layer& layer, int task, int segment) const;
    void run_item(const Layer& layer, int task, const KeyMasks* masks, FloatRows output, int thread) const;
    float* split_state(const HeadShape& shape, const AttentionPlan::Sight& sight, int segment,
                       int head) const;

    Device& device_;
    PagePool& pages_;
    bool causal_;
    std::vector<Layer> layers_;
    std::vector<Rotations> rotations_;
    std::vector<AttentionPlan> plans_;

    Batch own_pages_;
    std::vector<Token> tokens_;
    std::vector<int> page_starts_;  // the first row in each page written, then the row count
    Buffer queries_, states_;
};

}  // namespace tokenloom
