// Chooses the blocks of keys that each query attends to. A block has one key of the indexer's own, which is
// kept in bfloat16 in the block's KV page.
#pragma once

#include "cache/page_pool.h"
#include "ops/attention_plan.h"
#include "ops/rotary.h"
#include "ops/row_norm.h"

namespace tokenloom {

class Indexer {
  public:
    // A block is `block` tokens, and a query chooses `chosen` blocks.
    Indexer(int heads, int dim, int block, int chosen, Rotary rotary);

    static size_t page_bytes(int dim, int block);

    int dim() const { return dim_; }
    int query_width() const { return heads_ * dim_; }
    void join(PagePool& pages);
    void run(Device& device, const PagePool& pages, const Batch& batch, FloatRows queries, FloatRows keys,
             KeyMasks& masks) const;

  private:
    // Some rows of one span.
    struct Item {
        const Span* span;
        int first, count;
    };
    struct Scratch;

    int blocks_before(int position) const { return (position + 1) / block_; }
    void store_key(const float* key, int block, uint8_t* page, float* scratch) const;
    void score(Device& device, const PagePool& pages, const int* table, const Item& item, FloatRows queries,
               const Scratch& scratch) const;
    void choose(uint64_t* ranks, int position, uint32_t* mask) const;

    int heads_, dim_, block_, chosen_;
    Rotary rotary_;
    RowNorm plain_;
    int piece_ = 0;
};

}  // namespace tokenloom
