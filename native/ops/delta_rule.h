// Gated DeltaNet, token by token in a prompt as in a reply. A task is one tile of one head's state, which
// stays in the first-level cache while a span's tokens pass over it.
#pragma once

#include "cache/drafts.h"
#include "cache/page_pool.h"
#include "ops/row_norm.h"

namespace tokenloom {

class DeltaRule {
  public:
    struct Shape {
        int key_heads, key_dim, value_dim;
        std::vector<int> key_head_of;  // by value head
    };
    struct Inputs {
        FloatRows values, queries, keys, decays, writes;
    };

    // `rates` and `biases` have an entry for each value head.
    DeltaRule(Shape shape, std::span<const float> rates, std::span<const float> biases);

    // The bytes of each piece of a state.
    static std::vector<size_t> pieces(int heads, int key_dim, int value_dim);

    int heads() const { return int(shape_.key_head_of.size()); }
    int key_width() const { return shape_.key_heads * shape_.key_dim; }
    int value_width() const { return heads() * shape_.value_dim; }
    void join(Device& device, PagePool& pages);

    // Rows are prepared into `prepared`, which all layers share. Those of drafts go to `kept`, for `accept`.
    void run(Device& device, const PagePool& pages, const Batch& batch, const Drafts& drafts,
             const Inputs& inputs, FloatRows output, Buffer& prepared, Buffer& kept, Upcoming upcoming) const;
    void accept(Device& device, const PagePool& pages, std::span<const Draft> drafts,
                const Buffer& kept) const;

  private:
    struct Pass {
        const Span* span;
        FloatRows prepared, output;
    };

    static Shape checked(Shape shape);
    int head_tiles() const { return int(ceil_div(shape_.value_dim, kStateColumns)); }
    int tiles() const { return heads() * head_tiles(); }
    size_t tile_floats() const { return size_t(shape_.key_dim) * kStateColumns; }

    // A prepared row has each key head's key and query, then each tile's values, then each head's two gates.
    size_t first_value() const { return round_up(2 * key_width(), 16); }
    size_t first_gate() const { return first_value() + size_t(tiles()) * kStateColumns; }
    size_t stride() const { return row_stride(int(first_gate()) + 2 * heads()); }

    void prepare_row(Device& device, const Inputs& inputs, int row, float* prepared, uint8_t* scratch) const;
    void advance(Device& device, const PagePool& pages, const std::vector<Pass>& passes,
                 Upcoming upcoming) const;

    Shape shape_;
    std::vector<float> rates_, biases_;
    RowNorm key_norm_, query_norm_;
    int first_piece_ = 0;
};

}  // namespace tokenloom
