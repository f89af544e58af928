// AVX-512 with VNNI. Built twice: with BF16, and without it for Cascade Lake, Ice Lake and AMX.
#pragma once

#include <immintrin.h>

constexpr int kLanes = 16;
#include "../kernels/vector.h"

namespace tokenloom {
namespace {

// 24 sums cover the multipliers' latency twice over, and leave eight registers for expanding weights.
constexpr int kFloatRows = 12, kTileVectors = 2;

INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats maximum(Floats a, Floats b) { return _mm512_max_ps(a, b); }
INLINE Floats minimum(Floats a, Floats b) { return _mm512_min_ps(a, b); }
INLINE bool any(Ints x) { return _mm512_test_epi32_mask(__m512i(x), __m512i(x)); }
INLINE void hide(auto& value) { asm volatile("" : "+v"(value)); }
INLINE Floats load_f16(const void* address) { return _mm512_cvtph_ps(load<__m256i>(address)); }
INLINE Words load_bytes(const void* address) { return Words(_mm512_cvtepu8_epi32(load<__m128i>(address))); }

INLINE Words look_up(const int8_t* table, Words indices) {
    return Words(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), __m512i(indices)));
}

INLINE Pair interleave(Floats a, Floats b) {
    const Ints low{0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
    return {_mm512_permutex2var_ps(a, __m512i(low), b), _mm512_permutex2var_ps(a, __m512i(low + 8), b)};
}

// The dot products are assembly because GCC copies the sum around each of their intrinsics.
struct NativeDot {
    static constexpr int kRows = kFloatRows, kPasses = 1, kMostSums = 24;
    static INLINE Words weight(Words unit, int) { return unit; }
    static INLINE Words input(Words unit, int) { return unit; }
};

struct Int8Dot : NativeDot {
    using Sum = Ints;
    static constexpr bool kOffsetWeights = true;
    static INLINE Sum add(Sum sum, Words weight, Words input) {
        asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weight), "v"(input));
        return sum;
    }
};
using Int7Dot = Int8Dot;

struct Int16Dot : NativeDot {
    using Sum = Ints;
    static INLINE Sum add(Sum sum, Words weight, Words input) {
        asm volatile("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(weight), "v"(input));
        return sum;
    }
};

#ifdef __AVX512BF16__
#define TOKENLOOM_OWN_BF16_DOT
struct Bf16Dot : NativeDot {
    using Sum = Floats;
    static INLINE Sum add(Sum sum, Words weight, Words input) {
        asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(weight), "v"(input));
        return sum;
    }
};
#endif

}  // namespace
}  // namespace tokenloom
