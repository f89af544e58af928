// How weights, activations and KV lie in memory. Weights and KV are the same on every instruction set.
//
// Every product is built from four-byte units: one float32, two bfloat16 or four int8 values that lie
// 16 apart along the reduction. A vector lane is one output, so no sum ever crosses lanes, and tile
// shape, vector width and thread count cannot change a bit of the result.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tokenloom {

constexpr int kLine = 64;               // bytes in a cache line
constexpr int kPanel = 32;              // outputs stored side by side, and tokens in a KV page
constexpr int kPanelRow = kPanel * 4;   // bytes: one unit for each output of a panel
constexpr int kChunkUnits = kLine / 4;  // a chunk is the stretch of a reduction in one activation line
constexpr int kChunk = kChunkUnits * kPanelRow;  // bytes of a panel's chunk, once expanded
constexpr int kInputMultiple = 64;               // reductions are padded with zeros to a multiple of this
constexpr int kSegmentPages = 8;                 // attention cuts keys at multiples of this many pages
constexpr int kSegment = kSegmentPages * kPanel;
constexpr int kAttentionRows = 48;  // query rows that attention takes through a segment at once
constexpr int kRankBlock = 8;       // an adapter's ranks are padded with zeros to a multiple of this

enum class Dtype { f32, f16, bf16 };

// What the multiplier sees. int7 is int8 with inputs within ±63: beside 4-bit weights the lost bit does
// not show, and AVX2 multiplies it half as fast again.
// Block-scaled weights (block_layout.h) are unsigned codes of up to six bits, or signed bytes.
enum class Arithmetic { f32, bf16, int8, int7, small_codes, byte_codes };

// Whether whole rows are rotated and rounded.
constexpr bool is_integer(Arithmetic arithmetic) {
    return arithmetic == Arithmetic::int8 || arithmetic == Arithmetic::int7;
}

// What memory holds. Formats narrower than their arithmetic are expanded as they are read.
enum class Format {
    f32,
    f16,
    bf16,
    bf12,  // lossless: a bfloat16's low byte, and a 4-bit code for its sign and upper exponent
    int8,  // value + 128, one scale for each output
    int4,  // a 4-bit level and, for every 16 inputs, a 4-bit step; expands to int8
    // The rest come quantized, and are kept as they are.
    fp8,  // E4M3, times a float scale for each group
    // Block-scaled, with small codes. A grouped format is scale * (code - zero); a fine one has groups of 16.
    q4_0,
    q4_1,
    q5_0,
    q5_1,
    mxfp4,
    q2_k,
    q3_k,
    q4_k,
    q5_k,
    q6_k,
    grouped4,
    grouped4_fine,
    // Block-scaled, with bytes.
    q8_0,
    iq4_nl,
    iq4_xs,
    grouped8,
    grouped8_fine,
};
constexpr Format kFirstBlockFormat = Format::q4_0, kLastFormat = Format::grouped8_fine;

constexpr bool is_coded(Format format) { return format >= Format::fp8; }
constexpr bool is_block_scaled(Format format) { return format >= kFirstBlockFormat; }

constexpr Arithmetic arithmetic_of(Format format) {
    if (is_block_scaled(format))
        return format < Format::q8_0 ? Arithmetic::small_codes : Arithmetic::byte_codes;
    if (format == Format::f32 || format == Format::f16 || format == Format::fp8) return Arithmetic::f32;
    if (format == Format::bf16 || format == Format::bf12) return Arithmetic::bf16;
    return format == Format::int8 ? Arithmetic::int8 : Arithmetic::int7;
}

constexpr int value_bytes(Arithmetic arithmetic) {
    return arithmetic == Arithmetic::f32 ? 4 : arithmetic == Arithmetic::bf16 ? 2 : 1;
}

constexpr int stored_chunk_bytes(Format format) {
    if (format == Format::f16) return kChunk / 2;
    if (format == Format::fp8) return kChunk / 4;
    if (format == Format::bf12) return kChunk * 3 / 4;
    if (format == Format::int4) return kChunk / 2 + kLine;
    return kChunk;
}

constexpr size_t ceil_div(size_t value, size_t divisor) { return (value + divisor - 1) / divisor; }
constexpr size_t round_up(size_t value, size_t multiple) { return ceil_div(value, multiple) * multiple; }

// A bf12 weight too small for the 16 codes: its true high byte, and its place among the panel's high bytes.
// A panel's patches are sorted and end with kNoPatch.
using Patch = uint32_t;
constexpr Patch kNoPatch = ~Patch{0};
constexpr Patch make_patch(uint32_t value_index, uint8_t high_byte) { return value_index << 8 | high_byte; }

// The scales of fp8 and of the grouped formats.
struct Groups {
    int shift = 0;  // a stored group has 2^shift inputs, from 16 to 256; a longer one is repeated
    Dtype scale = Dtype::f32;
};

constexpr float kFp8Unit = 256;  // stored scales are multiplied by this; see Reader<Format::fp8>
constexpr int fp8_scale_count(Groups groups, int width) {
    return int(ceil_div(round_up(width, kInputMultiple), size_t{1} << groups.shift));
}

// kPanel outputs of a matrix.
struct Panel {
    const uint8_t* chunks;
    const float* scales;   // int8 arithmetic, and fp8
    const Patch* patches;  // bf12
    int top_exponent;      // bf12: the largest of the panel's upper seven exponent bits, at least 7
    Groups groups = {};
    int width = 0;  // block-scaled
};

// Rows ready to be multiplied. Chunk c of all rows lies, row after row, at lines + c * stride, so a tile
// of any height reads its rows at fixed offsets from one pointer.
struct Activations {
    uint8_t* lines;
    size_t stride;
    float* scales;  // int8 arithmetic, for each row
    int32_t* sums;  // int8 arithmetic: each row's sum, which cancels the weights' offset of 128
};

// One page of one KV head is keys, then values. Keys are a panel with a token in each lane. Values are one
// single-chunk panel for every kPanel dimensions, with pairs of tokens as units. In int8, a word holds two
// units, as the low and the high bytes of its halves, and keys and values each start with a line that has a
// bfloat16 step for each token.
enum class KvFormat { bf16, int8 };

constexpr size_t step_bytes(KvFormat format) { return format == KvFormat::int8 ? kLine : 0; }
constexpr size_t value_panel_bytes(KvFormat format) { return format == KvFormat::int8 ? kChunk / 2 : kChunk; }
constexpr size_t key_bytes(KvFormat format, int padded_dim) {
    return step_bytes(format) + padded_dim / kPanel * value_panel_bytes(format);
}
constexpr size_t head_page_bytes(KvFormat format, int padded_dim) {
    return 2 * key_bytes(format, padded_dim);
}
// Where a token's row of the first panel starts among the values.
constexpr size_t value_row(KvFormat format, int slot) {
    return step_bytes(format) + (slot % kChunkUnits >> (format == KvFormat::int8)) * kPanelRow;
}
constexpr size_t query_bytes(KvFormat format, int padded_dim) { return padded_dim * 2 + step_bytes(format); }

}  // namespace tokenloom
