// AVX2 with FMA and F16C. Built twice: with AVX-VNNI, and without it.
#pragma once

#include <immintrin.h>

constexpr int kLanes = 8;
#include "../kernels/vector.h"

namespace tokenloom {
namespace {

// Ten sums, two units, their two halves and one input fill the 16 registers.
constexpr int kFloatRows = 5, kTileVectors = 2;

INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats maximum(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Floats minimum(Floats a, Floats b) { return _mm256_min_ps(a, b); }
INLINE bool any(Ints x) { return !_mm256_testz_si256(__m256i(x), __m256i(x)); }
INLINE void hide(auto& value) { asm volatile("" : "+x"(value)); }
INLINE Floats load_f16(const void* address) { return _mm256_cvtph_ps(load<__m128i>(address)); }
INLINE Words load_bytes(const void* address) {
    return Words(_mm256_cvtepu8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(address))));
}

INLINE Words look_up(const int8_t* table, Words indices) {
    return Words(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), __m256i(indices)));
}

INLINE Pair interleave(Floats a, Floats b) {
    const __m256 low = _mm256_unpacklo_ps(a, b), high = _mm256_unpackhi_ps(a, b);
    return {_mm256_permute2f128_ps(low, high, 0x20), _mm256_permute2f128_ps(low, high, 0x31)};
}

// As in dot.h, but the mask stays in memory, which leaves the registers for twelve sums.
#define TOKENLOOM_OWN_BF16_DOT
struct Bf16Dot {
    using Sum = Floats;
    static constexpr int kRows = kFloatRows, kPasses = 2, kMostSums = 12;
    static INLINE Words weight(Words unit, int pass) {
        static const Words mask = Words{} + 0xffff0000;
        if (pass) return unit << 16;
        asm("vpand %2, %1, %0" : "=x"(unit) : "x"(unit), "m"(mask));
        return unit;
    }
    static INLINE Words input(Words unit, int pass) { return weight(unit, pass); }
    static INLINE Sum add(Sum sum, Words weight, Words input) {
        return fused(Floats(weight), Floats(input), sum);
    }
};

struct Int16Dot {
    using Sum = Ints;
    static constexpr int kRows = 6, kPasses = 1;
#ifdef __AVXVNNI__
    static constexpr int kMostSums = 12;
#else
    static constexpr int kMostSums = 8;  // the products need a register, and adding them is quick
#endif
    static INLINE Words weight(Words unit, int) { return unit; }
    static INLINE Words input(Words unit, int) { return unit; }
    static INLINE Sum add(Sum sum, Words weight, Words input) {
#ifdef __AVXVNNI__
        asm volatile("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(weight), "x"(input));
        return sum;
#else
        return sum + Sum(_mm256_madd_epi16(__m256i(weight), __m256i(input)));
#endif
    }
};

#ifdef __AVXVNNI__
// Without the prefix, the assembler would write the AVX-512 form.
struct Int8Dot {
    using Sum = Ints;
    static constexpr int kRows = 6, kPasses = 1;
    static constexpr bool kOffsetWeights = true;
    static INLINE Words weight(Words unit, int) { return unit; }
    static INLINE Sum add(Sum sum, Words weight, Words input) {
        asm volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(weight), "x"(input));
        return sum;
    }
};
using Int7Dot = Int8Dot;
#else
INLINE Ints byte_products(__m256i unsigned_bytes, __m256i signed_bytes) {
    return Ints(_mm256_madd_epi16(_mm256_maddubs_epi16(unsigned_bytes, signed_bytes), _mm256_set1_epi16(1)));
}

struct Int7Dot {
    using Sum = Ints;
    static constexpr int kRows = 5, kPasses = 1;
    static constexpr bool kOffsetWeights = true;
    static INLINE Words weight(Words unit, int) { return unit; }
    static INLINE Sum add(Sum sum, Words weight, Words input) {
        return sum + byte_products(__m256i(weight), __m256i(input));
    }
};

// Full inputs would saturate vpmaddubsw, so it gets the weights' magnitudes and the input gets their
// signs; neither side is ever -128. Widening both to 16 bits instead was 6% slower on Zen 5.
struct Int8Dot {
    using Sum = Ints;
    struct Weight {
        __m256i value, magnitude;
    };
    static constexpr int kRows = 4, kPasses = 1;
    static constexpr bool kOffsetWeights = false;
    static INLINE Weight weight(Words unit, int) {
        const __m256i value = __m256i(unit ^ 0x80808080);
        return {value, _mm256_abs_epi8(value)};
    }
    static INLINE Sum add(Sum sum, Weight weight, Words input) {
        return sum + byte_products(weight.magnitude, _mm256_sign_epi8(__m256i(input), weight.value));
    }
};

// A span is summed in 16 bits, which takes two instructions a product rather than three. The sums may wrap
// on the way, since they end within range.
#define TOKENLOOM_SMALL_CODE_DOT
struct SmallCodeDot {
    using Sum = Halves;
    static constexpr int kRows = 6, kBias = 0;
    static INLINE Words ready(Words codes) { return codes; }
    static INLINE Words weight(Words ready, int) { return ready; }
    // On Zen 3 the integer broadcast takes a vector port, and was up to a tenth slower.
    static INLINE Words input(const void* unit) { return Words(_mm256_set1_ps(load<float>(unit))); }
    static INLINE Sum add(Sum sum, Words weight, Words input) {
        return sum + Sum(_mm256_maddubs_epi16(__m256i(weight), __m256i(input)));
    }
    static INLINE uint32_t start(int low, int high) { return uint16_t(low) | uint32_t(high) << 16; }
    static INLINE Words multiplier(Ints value) {
        const Words first_halves = Words{0, 4, 8, 12, 0, 4, 8, 12} * 0x01010101 + 0x01000100;
        return Words(_mm256_shuffle_epi8(__m256i(value), __m256i(first_halves)));
    }
    static INLINE Ints total(Sum sum, Words multiplier = Words{} + 0x10001) {
        return Ints(_mm256_madd_epi16(__m256i(sum), __m256i(multiplier)));
    }
};
#endif

}  // namespace
}  // namespace tokenloom
