// AVX2 with FMA and F16C.
#include <immintrin.h>

constexpr int kLanes = 8;
#include "../kernels/vector.h"

namespace tokenloom {
namespace {

// Ten sums, two units, their two halves, one input and a mask fill the 16 registers.
constexpr int kFloatRows = 5, kTileVectors = 2;

INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats maximum(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Floats minimum(Floats a, Floats b) { return _mm256_min_ps(a, b); }
INLINE bool any(Ints x) { return !_mm256_testz_si256(__m256i(x), __m256i(x)); }
INLINE void hide(auto& value) { asm volatile("" : "+x"(value)); }
INLINE Floats load_f16(const void* address) { return _mm256_cvtph_ps(load<__m128i>(address)); }

INLINE Pair interleave(Floats a, Floats b) {
    const __m256 low = _mm256_unpacklo_ps(a, b), high = _mm256_unpackhi_ps(a, b);
    return {_mm256_permute2f128_ps(low, high, 0x20), _mm256_permute2f128_ps(low, high, 0x31)};
}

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

}  // namespace
}  // namespace tokenloom

#include "../kernels/table.h"

namespace tokenloom {
extern const Kernels kAvx2Kernels = kernel_table("avx2");
}
