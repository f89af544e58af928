// A Dot says how one unit of each side joins a sum. It takes `kPasses` multiplies, each on `weight` and
// `input` as made for that pass, and `kRows` rows is the tallest tile that fits the registers.
// Those of attention have `kMostSums`, which is how many sums the registers can hold in any shape.
// An integer Dot has `kOffsetWeights`: whether its sums still hold the weights' offset of 128.
#pragma once

#include <tuple>

namespace tokenloom {
namespace {

struct F32Dot {
    using Sum = Floats;
    static constexpr int kRows = kFloatRows, kPasses = 1, kMostSums = kRows * kTileVectors;
    static INLINE Words weight(Words unit, int) { return unit; }
    static INLINE Words input(Words unit, int) { return unit; }
    static INLINE Sum add(Sum sum, Words weight, Words input) {
        return fused(Floats(weight), Floats(input), sum);
    }
};

#ifndef TOKENLOOM_OWN_BF16_DOT
// What vdpbf16ps does: the high halves, then the low ones, each a fused multiply-add.
struct Bf16Dot : F32Dot {
    static constexpr int kPasses = 2;
    static INLINE Words weight(Words unit, int pass) { return pass ? unit << 16 : unit & 0xffff0000; }
    static INLINE Words input(Words unit, int pass) { return weight(unit, pass); }
};
#endif

template <Arithmetic A>
using DotFor = std::tuple_element_t<size_t(A), std::tuple<F32Dot, Bf16Dot, Int8Dot, Int7Dot>>;

// Inputs are stored as each pass takes them, a line for each, so that the multiply loop only broadcasts.
template <class Dot>
constexpr int kInputChunk = Dot::kPasses * kLine;

int input_chunk_bytes(Arithmetic arithmetic) {
    return arithmetic == Arithmetic::bf16 ? kInputChunk<Bf16Dot> : kInputChunk<F32Dot>;
}

template <class Dot>
INLINE void store_input(uint8_t* address, Words units) {
    UNROLL for (int pass = 0; pass < Dot::kPasses; ++pass)
        store(address + pass * kLine, Dot::input(units, pass));
}

template <class Dot>
INLINE void store_inputs(const uint8_t* units, int chunks, uint8_t* lines, size_t stride) {
    for (int chunk = 0; chunk < chunks; ++chunk, units += kLine, lines += stride) {
        UNROLL for (int at = 0; at < kLine; at += kVectorBytes)
            store_input<Dot>(lines + at, load<Words>(units + at));
    }
}

}  // namespace
}  // namespace tokenloom
