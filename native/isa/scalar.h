// One lane and plain C++. This defines the bits that every other instruction set must give.
#pragma once

constexpr int kLanes = 1;
#include "../kernels/vector.h"

namespace tokenloom {
namespace {

constexpr int kFloatRows = 3, kTileVectors = 2;

INLINE Floats fused(Floats a, Floats b, Floats c) { return Floats{__builtin_fmaf(a[0], b[0], c[0])}; }
INLINE Floats maximum(Floats a, Floats b) { return a[0] > b[0] ? a : b; }
INLINE Floats minimum(Floats a, Floats b) { return a[0] < b[0] ? a : b; }
INLINE bool any(Ints x) { return x[0] != 0; }
INLINE void hide(auto& value) { asm volatile("" : "+m"(value)); }

INLINE Pair interleave(Floats a, Floats b) { return {a, b}; }

INLINE Floats load_f16(const void* address) {
    const uint32_t half = load<uint16_t>(address), exponent = half >> 10 & 31, fraction = half & 1023;
    const Words size = exponent == 0 ? Words(Floats{float(fraction) * 0x1p-24f})
                                     : Words{(exponent == 31 ? 255 : exponent + 112) << 23 | fraction << 13};
    return Floats(size | half >> 15 << 31);
}

INLINE Words load_bytes(const void* address) { return Words{load<uint8_t>(address)}; }

INLINE Words look_up(const int8_t* table, Words indices) {
    Words entries{};
    for (int shift = 0; shift < 32; shift += 8)
        entries |= uint32_t(uint8_t(table[indices[0] >> shift & 15])) << shift;
    return entries;
}

struct Int8Dot {
    using Sum = Ints;
    static constexpr int kRows = 3, kPasses = 1;
    static constexpr bool kOffsetWeights = false;
    static INLINE Words weight(Words unit, int) { return unit ^ 0x80808080; }

    static INLINE Sum add(Sum sum, Words weight, Words input) {
        for (int shift = 0; shift < 32; shift += 8)
            sum += int8_t(weight[0] >> shift) * int8_t(input[0] >> shift);
        return sum;
    }
};
using Int7Dot = Int8Dot;

struct Int16Dot {
    using Sum = Ints;
    static constexpr int kRows = 3, kPasses = 1, kMostSums = 9;
    static INLINE Words weight(Words unit, int) { return unit; }
    static INLINE Words input(Words unit, int) { return unit; }
    static INLINE Sum add(Sum sum, Words weight, Words input) {
        return sum + int16_t(weight[0]) * int16_t(input[0]) +
               int16_t(weight[0] >> 16) * int16_t(input[0] >> 16);
    }
};

}  // namespace
}  // namespace tokenloom
