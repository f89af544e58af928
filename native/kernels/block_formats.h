// What the fields of each block-scaled format mean. A weight is
//
//   scale * (code - zero) + minimum
//
// and a Decoder gives these for a vector of outputs, within one stretch:
//
//   codes(block, unit)   four neighbouring codes in each lane: small ones unsigned, bytes signed
//   scale(span)          or, in a nested scheme, scale() and multiplier(span)
//   zero(span)           if it is not the format's centre
//   minimum(span)        if there is one
#pragma once

namespace tokenloom {
namespace {

constexpr uint32_t kEachByte = 0x01010101;

// Offsets are those of the checkpoint's own bytes.
struct Fields {
    const uint8_t* stretch;
    int lane;
    Groups groups;

    INLINE const uint8_t* at(int offset, int size) const {
        return stretch + ptrdiff_t(offset) * kPanel + ptrdiff_t(lane) * size;
    }
    INLINE Words word(int offset) const { return load<Words>(at(offset, 4)); }
    INLINE Floats f16(int offset) const { return load_f16(at(offset, 2)); }
    INLINE Words half(int offset) const {
        typedef uint16_t Narrow __attribute__((vector_size(kLanes * 2)));
        return __builtin_convertvector(load<Narrow>(at(offset, 2)), Words);
    }
    INLINE Words lone_byte(int offset) const { return load_bytes(at(offset, 1)); }

    // `count` bits from each byte of a word.
    INLINE Words bits(int offset, int shift, int count) const {
        return word(offset) >> shift & ((1u << count) - 1) * kEachByte;
    }
    // Byte j of 16 holds codes j and j + 16.
    INLINE Words nibbles(int offset, int unit) const { return bits(offset + unit % 4 * 4, unit / 4 * 4, 4); }
};

INLINE Ints byte_of(Words word, int index) { return Ints(word >> 8 * index & 0xff); }

template <Format F>
struct Decoder;

template <>
struct Decoder<Format::q8_0> : Fields {
    INLINE Words codes(int block, int unit) const { return word(block * 34 + 2 + unit * 4); }
    INLINE Floats scale(int span) const {
        return f16(span * block_shape(Format::q8_0).scheme.span / kBlock * 34);
    }
};

template <>
struct Decoder<Format::q4_0> : Fields {
    INLINE Words codes(int block, int unit) const { return nibbles(block * 18 + 2, unit); }
    INLINE Floats scale(int span) const { return f16(span * 18); }
};

template <>
struct Decoder<Format::q4_1> : Fields {
    INLINE Words codes(int block, int unit) const { return nibbles(block * 20 + 4, unit); }
    INLINE Floats scale(int span) const { return f16(span * 20); }
    INLINE Floats zero(int) const { return Floats{}; }
    INLINE Floats minimum(int span) const { return f16(span * 20 + 2); }
};

// Packing has moved the fifth bits of unit u to bit u of each byte.
INLINE Words five_bits(const Fields& fields, int offset, int unit) {
    const Words fifth = unit < 4 ? fields.word(offset) << (4 - unit) : fields.word(offset) >> (unit - 4);
    return fields.nibbles(offset + 4, unit) | (fifth & 16 * kEachByte);
}

template <>
struct Decoder<Format::q5_0> : Fields {
    INLINE Words codes(int block, int unit) const { return five_bits(*this, block * 22 + 2, unit); }
    INLINE Floats scale(int span) const { return f16(span * 22); }
};

template <>
struct Decoder<Format::q5_1> : Fields {
    INLINE Words codes(int block, int unit) const { return five_bits(*this, block * 24 + 4, unit); }
    INLINE Floats scale(int span) const { return f16(span * 24); }
    INLINE Floats zero(int) const { return Floats{}; }
    INLINE Floats minimum(int span) const { return f16(span * 24 + 2); }
};

// Twice the E2M1 values, plus the centre.
constexpr int8_t kE2m1Levels[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

template <>
struct Decoder<Format::mxfp4> : Fields {
    INLINE Words codes(int block, int unit) const {
        return look_up(kE2m1Levels, nibbles(block * 17 + 1, unit));
    }
    INLINE Floats scale(int span) const { return Floats(lone_byte(span * 17) << 23) * 0.5f; }
};

constexpr int8_t kIq4Levels[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};

template <>
struct Decoder<Format::iq4_nl> : Fields {
    INLINE Words codes(int block, int unit) const {
        return look_up(kIq4Levels, nibbles(block * 18 + 2, unit));
    }
    INLINE Floats scale(int span) const { return f16(span * 18); }
};

template <>
struct Decoder<Format::iq4_xs> : Fields {
    INLINE Words codes(int block, int unit) const {
        return look_up(kIq4Levels, nibbles(8 + block * 16, unit));
    }
    INLINE Floats scale() const { return f16(0); }
    INLINE Ints multiplier(int span) const {
        return Ints((word(4) >> 4 * span & 15) | (half(2) >> 2 * span & 3) << 4) - 32;
    }
};

// 32 bytes hold two bits for each weight of four blocks.
INLINE Words bit_pairs(const Fields& fields, int offset, unsigned block, int unit) {
    return fields.bits(offset + block / 4 * 32 + unit * 4, block % 4 * 2, 2);
}

template <>
struct Decoder<Format::q2_k> : Fields {
    INLINE Words codes(int block, int unit) const { return bit_pairs(*this, 16, block, unit); }
    INLINE Floats scale() const { return f16(80); }
    INLINE Ints multiplier(int span) const { return Ints(word(span / 4 * 4) >> span % 4 * 8 & 15); }
    INLINE Floats minimum(int span) const {
        return -f16(82) * to_floats(Ints(word(span / 4 * 4) >> (span % 4 * 8 + 4) & 15));
    }
};

template <>
struct Decoder<Format::q3_k> : Fields {
    INLINE Words codes(int block, int unit) const {
        return bit_pairs(*this, 32, block, unit) | bits(unit * 4, block, 1) << 2;
    }
    INLINE Floats scale() const { return f16(108); }
    INLINE Ints multiplier(int span) const {
        const Words four = bits(96 + span / 4 % 2 * 4, span / 8 * 4, 4) | bits(104, span / 4 * 2, 2) << 4;
        return byte_of(four, span % 4) - 32;
    }
};

// Three words hold a 6-bit multiplier (`which` is 0) and minimum (1) for each block.
INLINE Ints six_bits(const Fields& fields, int which, int block) {
    const int own = 4 + which * 4;
    const Words four =
        block < 4 ? fields.bits(own, 0, 6) : fields.bits(12, which * 4, 4) | fields.bits(own, 6, 2) << 4;
    return byte_of(four, block % 4);
}

template <>
struct Decoder<Format::q4_k> : Fields {
    INLINE Words codes(unsigned block, int unit) const {
        return bits(16 + block / 2 * 32 + unit * 4, block % 2 * 4, 4);
    }
    INLINE Floats scale() const { return f16(0); }
    INLINE Ints multiplier(int span) const { return six_bits(*this, 0, span); }
    INLINE Floats minimum(int span) const { return -f16(2) * to_floats(six_bits(*this, 1, span)); }
};

template <>
struct Decoder<Format::q5_k> : Fields {
    INLINE Words codes(unsigned block, int unit) const {
        return bits(48 + block / 2 * 32 + unit * 4, block % 2 * 4, 4) | bits(16 + unit * 4, block, 1) << 4;
    }
    INLINE Floats scale() const { return f16(0); }
    INLINE Ints multiplier(int span) const { return six_bits(*this, 0, span / 2); }
    INLINE Floats minimum(int span) const { return -f16(2) * to_floats(six_bits(*this, 1, span / 2)); }
};

template <>
struct Decoder<Format::q6_k> : Fields {
    INLINE Words codes(unsigned block, int unit) const {
        return bits(block / 4 * 64 + block % 2 * 32 + unit * 4, block / 2 % 2 * 4, 4) |
               bit_pairs(*this, 128, block, unit) << 4;
    }
    INLINE Floats scale() const { return f16(208); }
    INLINE Ints multiplier(int span) const {
        return Ints(word(192 + span / 4 * 4) << (24 - span % 4 * 8)) >> 24;
    }
};

// Packing has put a word's first four 4-bit codes in its low nibbles, and taken 128 from 8-bit ones.
template <Format F>
    requires(is_grouped(F))
struct Decoder<F> : Fields {
    static constexpr bool kSmall = arithmetic_of(F) == Arithmetic::small_codes;

    INLINE Words codes(int block, int unit) const {
        const int first = codes_offset(F, groups) + block * block_shape(F).bytes;
        return kSmall ? bits(first + unit / 2 * 4, unit % 2 * 4, 4) : word(first + unit * 4);
    }
    INLINE int group(int span) const { return span * block_shape(F).scheme.span >> groups.shift; }
    INLINE Floats scale(int span) const {
        if (groups.scale == Dtype::f16) return f16(group(span) * 2);
        return Floats(groups.scale == Dtype::bf16 ? half(group(span) * 2) << 16 : word(group(span) * 4));
    }
    INLINE Floats zero(int span) const {
        return to_floats(Ints(lone_byte(zeros_offset(groups) + group(span))) - (kSmall ? 0 : 128));
    }
};

template <Format F>
constexpr bool kHasZero = requires(Decoder<F> decoder) { decoder.zero(0); };
template <Format F>
constexpr bool kHasMinimum = requires(Decoder<F> decoder) { decoder.minimum(0); };

// Calls work.template operator()<format>().
template <Format F = kFirstBlockFormat, class Work>
INLINE auto with_block_format(Format format, const Work& work) {
    if constexpr (F != kLastFormat) {
        if (format != F) return with_block_format<static_cast<Format>(int(F) + 1)>(format, work);
    }
    return work.template operator()<F>();
}

}  // namespace
}  // namespace tokenloom
