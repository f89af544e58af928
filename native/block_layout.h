// How block-scaled weights, and the inputs that they multiply, lie in memory.
//
// A reduction is cut into stretches of 256 inputs, and those into blocks of 32; the last stretch may have
// fewer. A panel keeps its rows' bytes as the checkpoint has them, but field by field: what lies `offset`
// bytes into a row's stretch lies kPanel * `offset` bytes into the panel's, once for each lane. So a word of
// codes holds neighbouring inputs, and a panel is as large as its rows were.
#pragma once

#include "layout.h"

namespace tokenloom {

constexpr int kBlock = 32, kBlockUnits = kBlock / 4;
constexpr int kStretch = 256, kStretchBlocks = kStretch / kBlock;

// How a format is multiplied. Formats with one scheme share their multiply loop.
struct Scheme {
    int span;      // inputs whose products are summed before they are scaled: a block, or half of one
    bool nested;   // spans have whole-number multipliers, and only a stretch has float scales, on both sides
    bool centred;  // sums start from the inputs' sum times minus the centre, rather than from zero
};

struct BlockShape {
    int weights, bytes;         // in one of the checkpoint's blocks
    int first_word, words_end;  // the bytes that are kept as words; other fields are halves, or one byte
    Scheme scheme;
    int centre;  // of small codes: with it, any `span` / 2 products must sum to a 16-bit number
};

constexpr BlockShape block_shape(Format format) {
    constexpr Scheme plain{32, false, false}, centred{32, false, true};
    constexpr Scheme nested{32, true, false}, nested_halves{16, true, true};
    switch (format) {
        using enum Format;
        case q4_0: return {32, 18, 2, 18, centred, 8};
        case q4_1: return {32, 20, 4, 20, centred, 8};
        case q5_0: return {32, 22, 2, 22, centred, 16};
        case q5_1: return {32, 24, 4, 24, centred, 16};
        case mxfp4: return {32, 17, 1, 17, centred, 12};
        case q2_k: return {256, 84, 0, 80, nested_halves, 0};
        case q3_k: return {256, 110, 0, 108, nested_halves, 4};
        case q4_k: return {256, 144, 4, 144, nested, 0};
        case q5_k: return {256, 176, 4, 176, nested_halves, 0};
        case q6_k: return {256, 210, 0, 208, nested_halves, 32};
        case grouped4: return {32, 16, 0, 16, centred, 8};
        case grouped4_fine: return {32, 16, 0, 16, {16, false, true}, 8};
        case q8_0: return {32, 34, 2, 34, plain, 0};
        case iq4_nl: return {32, 18, 2, 18, plain, 0};
        case iq4_xs: return {256, 136, 4, 136, nested, 0};
        case grouped8: return {32, 32, 0, 32, plain, 0};
        case grouped8_fine: return {32, 32, 0, 32, {16, false, false}, 0};
        default: return {};
    }
}

// Q8_0's weights are so fine that rounding the inputs would do most of the harm. So a span's 8 bits cover
// only the range from its least input to its greatest, and the middle of that range is multiplied apart.
constexpr bool shifts_inputs(Format format) { return format == Format::q8_0; }

constexpr bool is_grouped(Format format) {
    using enum Format;
    return format == grouped4 || format == grouped4_fine || format == grouped8 || format == grouped8_fine;
}

constexpr int dtype_bytes(Dtype dtype) { return dtype == Dtype::f32 ? 4 : 2; }

// A grouped format's stretch starts with its groups' scales, then a byte for each one's zero.
constexpr int zeros_offset(Groups groups) { return (kStretch >> groups.shift) * dtype_bytes(groups.scale); }
constexpr int codes_offset(Format format, Groups groups) {
    return is_grouped(format) ? int(round_up(zeros_offset(groups) + (kStretch >> groups.shift), 2)) : 0;
}

// Of a panel's first `width` inputs.
constexpr size_t block_panel_bytes(Format format, Groups groups, int width) {
    const BlockShape shape = block_shape(format);
    return kPanel * (ceil_div(width, kStretch) * codes_offset(format, groups) +
                     ceil_div(width, shape.weights) * shape.bytes);
}

// A stretch of one row of Activations, of which it is a chunk. AMX loads unaligned codes five times slower.
template <Scheme S>
struct alignas(kLine) InputStretch {
    int8_t codes[kStretch];
    uint32_t starts[kStretch / S.span];  // what each span's sums start from
    float sums[kStretch / S.span];       // of each span's rounded inputs; if they are shifted, the shift
    float scales[S.nested ? 1 : kStretch / S.span];
};

constexpr int input_stretch_bytes(Scheme scheme) {
    const int spans = kStretch / scheme.span;
    return int(round_up(kStretch + 4 * (2 * spans + (scheme.nested ? 1 : spans)), kLine));
}

}  // namespace tokenloom
