// From a checkpoint's quantized rows to panels, and from a block-scaled panel back to one row.
// No value is changed: fields only move.
#pragma once

namespace tokenloom {
namespace {

// Copies `bytes` of one row into its lane, in fields of type T.
template <class T>
INLINE void copy_fields(const uint8_t* row, int bytes, uint8_t* fields, int lane) {
    UNROLL for (int at = 0; at < bytes; at += sizeof(T))
        store(fields + at * kPanel + lane * sizeof(T), load<T>(row + at));
}

// Exchanges the bits under `mask` with those `distance` above them.
INLINE Words swap_bits(Words x, uint32_t mask, int distance) {
    const Words differing = (x ^ x >> distance) & mask;
    return x ^ differing ^ differing << distance;
}

// Nibble i moves to byte i % 4.
INLINE Words spread_nibbles(Words x) { return swap_bits(swap_bits(x, 0xff00, 8), 0x00f000f0, 4); }

// Bit 4 * u + j moves to bit u of byte j.
INLINE Words spread_bits(Words x) {
    Words spread{};
    UNROLL for (int unit = 0; unit < kBlockUnits; ++unit) spread |=
        ((x >> 4 * unit & 15) * 0x00204081 & kEachByte) << unit;
    return spread;
}

INLINE void change_words(uint8_t* fields, int bytes, const auto& change) {
    for (int at = 0; at < bytes * kPanel; at += kVectorBytes)
        store(fields + at, change(load<Words>(fields + at)));
}

// `width` inputs from `first` on.
template <Format F>
INLINE void pack_stretch(const CodedSource& source, Groups, int first, int width, uint8_t* stretch) {
    constexpr BlockShape kShape = block_shape(F);
    const int bytes = width / kShape.weights * kShape.bytes;
    for (int lane = 0; lane < kPanel; ++lane) {
        const uint8_t* const row = source.rows[lane] + first / kShape.weights * kShape.bytes;
        for (int at = 0; at < bytes; at += kLine) __builtin_prefetch(row + source.ahead + at, 0, 2);
        for (int at = 0; at < bytes; at += kShape.bytes) {
            const auto copy = [&]<class T>(T, int from, int to) {
                copy_fields<T>(row + at + from, to - from, stretch + (at + from) * kPanel, lane);
            };
            copy(std::conditional_t<kShape.first_word == 1, uint8_t, uint16_t>{}, 0, kShape.first_word);
            copy(uint32_t{}, kShape.first_word, kShape.words_end);
            copy(uint16_t{}, kShape.words_end, kShape.bytes);
        }
    }
    if constexpr (F == Format::q5_0 || F == Format::q5_1) {
        for (int at = kShape.first_word; at < bytes; at += kShape.bytes)
            change_words(stretch + at * kPanel, 4, spread_bits);
    }
}

template <Format F>
    requires(is_grouped(F))
INLINE void pack_stretch(const CodedSource& source, Groups groups, int first, int width, uint8_t* stretch) {
    constexpr int kBits = block_shape(F).bytes * 8 / kBlock;
    const int bytes = int(ceil_div(width * kBits, 8)), whole = bytes / 4 * 4,
              size = dtype_bytes(groups.scale);
    uint8_t* const codes = stretch + codes_offset(F, groups) * kPanel;
    for (int lane = 0; lane < kPanel; ++lane) {
        const uint8_t* const row = source.rows[lane] + first / 8 * kBits;
        for (int at = 0; at < bytes; at += kLine) __builtin_prefetch(row + source.ahead + at, 0, 2);
        copy_fields<uint32_t>(row, whole, codes, lane);
        for (int at = whole; at < bytes; ++at) codes[whole * kPanel + lane * 4 + at - whole] = row[at];
    }
    change_words(codes, int(round_up(bytes, 4)),
                 [](Words x) { return kBits == 4 ? spread_nibbles(x) : x ^ 0x80808080; });

    const size_t scales = ceil_div(size_t(source.width) * kBits, 8),
                 zeros = scales + ceil_div(source.width, source.group) * size;
    for (int index = 0; index << groups.shift < width; ++index) {
        const size_t group = (first + (index << groups.shift)) / source.group;
        for (int lane = 0; lane < kPanel; ++lane) {
            const uint8_t* const row = source.rows[lane];
            if (size == 4)
                copy_fields<uint32_t>(row + scales + group * 4, 4, stretch + index * 4 * kPanel, lane);
            else copy_fields<uint16_t>(row + scales + group * 2, 2, stretch + index * 2 * kPanel, lane);
            stretch[(zeros_offset(groups) + index) * kPanel + lane] = row[zeros + group];
        }
    }
}

// Whether the values would stay finite if the largest codes multiplied them.
inline bool are_sound(const void* scales, int count) {
    Ints unsound{};
    for (int i = 0; i < count; i += kLanes)
        unsound |= ~(magnitude(load(static_cast<const float*>(scales) + i)) < 0x1p118f);
    return !any(unsound);
}

template <Format F>
bool pack_block_panel(const CodedSource& source, Groups groups, uint8_t* stretch) {
    constexpr Scheme S = block_shape(F).scheme;
    bool sound = true;
    for (int first = 0; first < source.width; first += kStretch) {
        const int width = smaller(kStretch, source.width - first), blocks = int(ceil_div(width, kBlock));
        pack_stretch<F>(source, groups, first, width, stretch);
        Scales scales;
        decode_scales<F>(stretch, groups, blocks, &scales);
        const int count = blocks * kBlock / S.span * kPanel;
        sound &= S.nested ? are_sound(scales.whole, kPanel) : are_sound(scales.spans, count);
        sound &= !kHasOffsets<F> || are_sound(scales.offsets, count);
        stretch += block_panel_bytes(F, groups, width);
    }
    return sound;
}

// The panel is its groups' scales, then a pair of weights at a time.
inline bool pack_fp8(const CodedSource& source, Groups groups, uint8_t* panel) {
    const int width = source.width, scale_count = fp8_scale_count(groups, width);
    uint8_t* const codes = panel + size_t(scale_count) * kPanelRow;
    for (int index = 0; index << groups.shift < width; ++index) {
        const int first = index << groups.shift, count = smaller(1 << groups.shift, width - first);
        for (int lane = 0; lane < kPanel; ++lane) {
            const uint8_t* const row = source.rows[lane];
            for (int at = 0; at < count; at += kLine)
                __builtin_prefetch(row + source.ahead + first + at, 0, 2);
            store(panel + size_t(index) * kPanelRow + lane * 4,
                  load<float>(row + width + first / source.group * 4) * kFp8Unit);
            const int even = count / 2 * 2;
            copy_fields<uint16_t>(row + first, even, codes + size_t(first) * kPanel, lane);
            if (even < count) codes[size_t(first + even) * kPanel + lane * 2] = row[first + even];
        }
    }
    Words nans{};
    for (size_t at = 0; at < size_t(padded(width)) * kPanel; at += kVectorBytes)
        nans |= (load<Words>(codes + at) & 0x7f * kEachByte) + kEachByte;
    return !any(Ints(nans & 0x80 * kEachByte)) && are_sound(panel, scale_count * kPanel);
}

// `panel` starts out zeroed.
bool pack_coded(Format format, const CodedSource& source, Groups groups, uint8_t* panel) {
    if (format == Format::fp8) return pack_fp8(source, groups, panel);
    return with_block_format(format, [&]<Format F>() { return pack_block_panel<F>(source, groups, panel); });
}

template <Format F>
void unpack_blocks(const Panel& panel, int lane, float* values) {
    constexpr BlockShape kShape = block_shape(F);
    constexpr Scheme S = kShape.scheme;
    const int own = lane % kLanes;
    for (int first = 0; first < panel.width; first += S.span) {
        const uint8_t* const stretch =
            panel.chunks + block_panel_bytes(F, panel.groups, first / kStretch * kStretch);
        const Decoder<F> decoder{stretch, lane - own, panel.groups};
        const int span = first % kStretch / S.span;
        float scale, zero = float(kShape.centre), minimum = -0.0f;
        if constexpr (S.nested) scale = decoder.scale()[own] * float(decoder.multiplier(span)[own]);
        else scale = decoder.scale(span)[own];
        if constexpr (kHasZero<F>) zero = decoder.zero(span)[own];
        if constexpr (kHasMinimum<F>) minimum = decoder.minimum(span)[own];
        NO_UNROLL for (int i = first; i < first + S.span; i += 4) {
            const uint32_t codes = decoder.codes(i % kStretch / kBlock, i % kBlock / 4)[own];
            for (int byte = 0; byte < 4; ++byte)
                values[i + byte] = scale * (float(int8_t(codes >> 8 * byte)) - zero) + minimum;
        }
    }
}

void unpack_block_row(Format format, const Panel& panel, const int32_t* order, int lane, float* output,
                      uint8_t* scratch) {
    float* const values = reinterpret_cast<float*>(scratch);
    with_block_format(format, [&]<Format F>() { unpack_blocks<F>(panel, lane, values); });
    for (int i = 0; i < panel.width; ++i) output[order ? order[i] : i] = values[i];
}

}  // namespace
}  // namespace tokenloom
