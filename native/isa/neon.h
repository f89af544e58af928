// NEON with the dot product extension. BFDOT rounds unlike x86, so bfloat16 goes through plain FMA.
#pragma once

#include <arm_neon.h>

constexpr int kLanes = 4;
#include "../kernels/vector.h"

namespace tokenloom {
namespace {

// Twenty sums, four weights and the inputs in flight fit the 32 registers.
constexpr int kFloatRows = 5, kTileVectors = 4;

INLINE Floats fused(Floats a, Floats b, Floats c) {
    return Floats(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
}
INLINE Floats maximum(Floats a, Floats b) { return a > b ? a : b; }
INLINE Floats minimum(Floats a, Floats b) { return a < b ? a : b; }
INLINE bool any(Ints x) { return vmaxvq_u32(uint32x4_t(x)) != 0; }
INLINE void hide(auto& value) { asm volatile("" : "+w"(value)); }
INLINE Floats load_f16(const void* address) { return Floats(vcvt_f32_f16(load<float16x4_t>(address))); }

INLINE Words load_bytes(const void* address) {
    return Words(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(load<uint32_t>(address))))));
}

INLINE Words look_up(const int8_t* table, Words indices) {
    return Words(vqtbl1q_s8(vld1q_s8(table), uint8x16_t(indices)));
}

INLINE Pair interleave(Floats a, Floats b) {
    return {Floats(vzip1q_f32(float32x4_t(a), float32x4_t(b))),
            Floats(vzip2q_f32(float32x4_t(a), float32x4_t(b)))};
}

struct Int8Dot {
    using Sum = Ints;
    static constexpr int kRows = kFloatRows, kPasses = 1;
    static constexpr bool kOffsetWeights = false;
    static INLINE Words weight(Words unit, int) { return unit ^ 0x80808080; }

    static INLINE Sum add(Sum sum, Words weight, Words input) {
        return Ints(vdotq_s32(int32x4_t(sum), int8x16_t(weight), int8x16_t(input)));
    }
};
using Int7Dot = Int8Dot;

// Each pass takes one half of the units. An input has that half twice, so that a broadcast fills the vector.
struct Int16Dot {
    using Sum = Ints;
    static constexpr int kRows = kFloatRows, kPasses = 2, kMostSums = kRows * kTileVectors;
    static INLINE int16x4_t weight(Words unit, int pass) {
        return pass ? vshrn_n_s32(int32x4_t(unit), 16) : vmovn_s32(int32x4_t(unit));
    }
    static INLINE Words input(Words unit, int pass) { return (pass ? unit >> 16 : unit & 0xffff) * 0x10001; }
    static INLINE Sum add(Sum sum, int16x4_t weight, Words input) {
        return Ints(vmlal_s16(int32x4_t(sum), weight, vget_low_s16(int16x8_t(input))));
    }
};

}  // namespace
}  // namespace tokenloom
