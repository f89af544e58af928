// The table of kernels that each instruction set fills in. A kernel does one task on one thread.
#pragma once

#include "../block_layout.h"

namespace tokenloom {

// Memory to prefetch while computing: `count` regions of `bytes` each.
struct Ahead {
    const uint8_t* const* regions;
    int count;
    size_t bytes;
};

// Turns a float row into a row of Activations.
struct Preparation {
    Arithmetic arithmetic;
    int width;
    const float* gains;  // multiplies each input; padded with zeros
    bool normalize;      // divide by the root mean square first
    float epsilon;
    bool center;          // subtract the mean before that
    const float* shifts;  // added last; padded with zeros, or null
};

// An adapter's weights for half a panel: for each pair of ranks, a line with a unit for each output.
struct Expansion {
    const uint8_t* lines;
    int first_rank, ranks;
};

// What an adapter adds to one row of a linear layer. The layer's parts have their ranks side by side.
struct RowDelta {
    int ranks;            // 0 for a row that gets nothing
    const uint8_t* down;  // for each block of ranks, for each chunk, a line for each rank
    const Expansion* up;  // two for each panel
    uint16_t* shrunk;     // the row times `down`
};

constexpr int kShrunkRows = 4;  // that read an adapter's `down` together

enum class Activation { none, silu, gelu, gelu_tanh, relu, tanh, sigmoid };

// A gated layer gives g * sigmoid(sharpness * g) * (u + 1), with g at most `limit` and u within it either
// way.
struct ClampedGate {
    float limit, sharpness;
};

enum class Epilogue {
    store,
    add,   // onto what the output holds
    gate,  // the panel is 16 gates, then their 16 values
};

// Rows times one panel.
struct Product {
    Format format;
    Panel panel;
    int chunks;
    Activations input;  // starting at the first row
    int rows;
    const float* bias;       // or null
    const RowDelta* deltas;  // for each row, or null
    int panel_index;
    Epilogue epilogue;
    Activation activation;  // of the gates, or else of every output
    float* output;
    size_t output_stride;
    Ahead ahead;
    const ClampedGate* clamped = nullptr;  // in place of the activation, which is then none
};

// kPanel rows of a checkpoint's matrix, to be packed.
struct PanelSource {
    Dtype dtype;
    const void* rows[kPanel];  // null for padding
    int width;
    const float* gains;  // as in Preparation
};

// kPanel rows that a checkpoint holds quantized.
struct CodedSource {
    const uint8_t* rows[kPanel];  // all zero bytes for padding
    int width;
    int group;     // inputs that share a scale, in fp8 and the grouped formats
    size_t ahead;  // from a row to one that will be packed next
};

struct PackedPanel {
    uint8_t* chunks;
    float* scales;
    Patch* patches;  // room for every weight
    int patch_count;
    int top_exponent;
};

struct HeadShape {
    int heads, kv_heads, dim;
    int padded_dim;  // a multiple of kPanel
    KvFormat format;
};

// What one layer does to its queries and keys.
struct HeadTransform {
    float query_scale;  // includes log2(e), since softmax is taken in base 2
    int rotated_pairs;
    const Preparation *query_norm, *key_norm;  // or null
};

// Rotates one token's queries and key for one KV head, and stores them and its value.
struct TokenStore {
    const float* raw_queries;  // of all heads
    const float *key, *value;  // or null, to store nothing in the page
    const float* rotation;     // a cosine for each rotated pair, then as many sines
    int kv_head;
    uint8_t* queries;  // the token's, for all heads
    uint8_t* page;
    int slot;
};

// One query head of one token. A state is padded_dim weighted sums, then a line with their maximum and mass.
struct Query {
    const uint8_t* units;
    int hidden, visible;  // it sees the keys from position `hidden` up to, but without, `visible`
    float* state;
    // Null, or what a score gains in base 2: bias[d] for the key at `position` + d. Beyond the pass's
    // `bias_reach` it is constant, and it can be read for kSegment further entries each way.
    const float* bias;
    int position;
    // Null, or a word for each page of the sequence, with a bit for each key in sight that the query sees.
    // A pass's queries all have one or none does. They have no bias, and may see no key of a segment.
    const uint32_t* mask;
};
constexpr size_t state_floats(int padded_dim) { return size_t(padded_dim) + kLine / 4; }

// Up to kAttentionRows queries against one segment of keys.
struct SegmentPass {
    KvFormat format;
    int padded_dim;
    const Query* queries;
    int rows;
    const uint8_t* const* pages;
    int page_count;
    int first_key;
    bool fold;  // merge into the state of each query that sees earlier keys, rather than replace it
    int bias_reach;
    bool is_cold;  // no earlier pass has fetched the pages
    Ahead ahead;
};

// One token's sums over some columns. Rows are read and written up to a multiple of 16 columns.
struct ConvolvedRow {
    int taps, columns;
    const float* const* inputs;  // for each tap
    const float* weights;        // a row for each tap, and one for the bias
    Activation activation;
    float* output;
};

constexpr int kStateColumns =
    32;  // in a tile of a delta rule's state, which has a row for each key dimension

// Some tokens against one tile. Each token's inputs lie `stride` floats after the last one's.
struct DeltaRun {
    int key_dim, tokens;
    const float* keys;  // the key, then the query
    const float* values;
    const float* gates;  // what the state is multiplied by, and how much is written
    size_t stride;
    const float* source;  // the tile before the first token; may be `state`
    float* state;
    float* output;  // or null
    size_t output_stride;
    int columns;           // of the output
    const uint8_t* ahead;  // a tile to prefetch
};

struct Draw {
    double temperature;
    int64_t top_k;
    double top_p, min_p;
    uint64_t seed, sample_index, position;
};

constexpr int kMostInputLines = 2;  // in a chunk

// Scratch that a kernel needs for rows of `width` values.
constexpr size_t row_scratch_bytes(size_t width) { return 3 * round_up(width, kInputMultiple) * 4; }
constexpr size_t panel_scratch_bytes(size_t width) {
    return round_up(width, kInputMultiple) * kPanelRow + row_scratch_bytes(width);
}
constexpr size_t attention_scratch_bytes(int padded_dim) {
    return kAttentionRows * (size_t(padded_dim + kSegment) * 2 * kMostInputLines + kSegment * 4 +
                             state_floats(padded_dim) * 4);
}

struct Kernels {
    const char* isa;
    int (*input_chunk_bytes)(Arithmetic);  // of a row of Activations

    void (*prepare)(const Preparation&, const float* row, const Activations& into, int index,
                    uint8_t* bf16_copy, uint8_t* scratch);
    // Takes up to kShrunkRows of `prepare`'s copies, end to end, with those of one adapter together.
    void (*shrink)(const RowDelta* const*, int rows, const uint8_t* units, int chunks);
    void (*normalize)(const Preparation&, const float* row, float* output, bool adds, uint8_t* scratch);
    void (*multiply)(const Product&, uint8_t* scratch);
    // What follows a product, for kPanel float sums a row. It may overwrite them.
    void (*finish)(const Product&, int first_row, int rows, float* sums);
    void (*softmax)(const float* scores, int count, float* shares);
    // activation(x * before) * after. It reads and writes up to a multiple of 16 values.
    void (*activate_run)(Activation, const float* input, int count, float before, float after, float* output);
    double (*logarithm)(double);

    void (*pack)(Format, const PanelSource&, PackedPanel&, uint8_t* scratch);
    void (*unpack_row)(Format, const Panel&, int lane, int width, float* output, uint8_t* scratch);
    void (*widen_row)(Dtype, const void* row, int width, float* output, uint8_t* scratch);
    // Returns the row's energy under `gains`, and adds each column's share of its plain energy to `shares`.
    float (*measure_row)(Dtype, const void* row, int width, const float* gains, float* shares,
                         uint8_t* scratch);

    // The same for weights that come quantized. Packing returns whether all of them are finite.
    void (*prepare_blocks)(const Preparation&, Format, const int32_t* order, const float* row,
                           const Activations& into, int index, uint8_t* bf16_copy, uint8_t* scratch);
    void (*multiply_blocks)(const Product&);
    bool (*pack_coded)(Format, const CodedSource&, Groups, uint8_t* panel);
    void (*unpack_block_row)(Format, const Panel&, const int32_t* order, int lane, float* output,
                             uint8_t* scratch);

    void (*store_token)(const HeadShape&, const HeadTransform&, const TokenStore&, uint8_t* scratch);
    void (*attend)(const SegmentPass&, uint8_t* scratch);
    // Merges `count` states, `stride` floats apart, in order, and writes the normalised head. `sink` is null,
    // or the score in base 2 of one more key, whose value is zero.
    void (*finish_head)(const HeadShape&, float* states, int count, size_t stride, const float* sink,
                        float* output, uint8_t* scratch);

    void (*convolve)(const ConvolvedRow&);
    // Writes each head's two `DeltaRun::gates`.
    void (*delta_gates)(const float* decays, const float* writes, const float* rates, const float* biases,
                        int heads, float* gates);
    void (*advance_delta)(const DeltaRun&);

    int (*sample)(const float* logits, int count, const Draw&, uint8_t* scratch);
    float (*log_normalizer)(const float* logits, int count);

    // The machine's limits: these only read memory, or only multiply. The second returns its operations.
    uint32_t (*read_memory)(const uint8_t* data, size_t bytes, size_t prefetch_distance);
    double (*multiply_only)(Arithmetic, int rounds);
};

}  // namespace tokenloom
