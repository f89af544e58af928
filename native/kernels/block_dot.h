// A block Dot says how a span's codes and inputs become a whole number. Its sums may take any form, as
// long as `total` is exact:
//
//   ready, weight, add   codes as a panel is expanded, as the multiplier takes them, and one unit's products
//   input                a unit of inputs in every lane
//   kBias                what `ready` has added to each code
//   start(low, high)     a sum that holds these, for the first and the last two bytes of a unit
//   multiplier, total    a sum as 32 bits, alone or times a number that `multiplier` has made ready
#pragma once

namespace tokenloom {
namespace {

template <bool Small>
struct PlainBlockDot {
    using Sum = Ints;
    static constexpr bool kUnsigned = Int8Dot::kOffsetWeights;
    static constexpr int kRows = smaller(Int8Dot::kRows, 8), kBias = kUnsigned && !Small ? 128 : 0;

    static INLINE Words ready(Words codes) { return kBias ? codes ^ 0x80808080 : codes; }
    static INLINE auto weight(Words ready, int) {
        return Int8Dot::weight(kUnsigned ? ready : ready ^ 0x80808080, 0);
    }
    static INLINE Words input(const void* unit) { return splat_unit(unit); }
    static INLINE Sum add(Sum sum, auto weight, Words input) { return Int8Dot::add(sum, weight, input); }
    static INLINE uint32_t start(int low, int high) { return uint32_t(low + high); }
    static INLINE Words multiplier(Ints value) { return Words(value); }
    static INLINE Ints total(Sum sum) { return sum; }
    static INLINE Ints total(Sum sum, Words multiplier) { return sum * Ints(multiplier); }
};

#ifndef TOKENLOOM_SMALL_CODE_DOT
using SmallCodeDot = PlainBlockDot<true>;
#endif

template <Arithmetic A>
using BlockDotFor = std::conditional_t<A == Arithmetic::small_codes, SmallCodeDot, PlainBlockDot<false>>;

}  // namespace
}  // namespace tokenloom
