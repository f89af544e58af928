// Arithmetic that gives the same bits at every vector width.
#pragma once

namespace tokenloom {
namespace {

constexpr float kInfinity = __builtin_inff();
constexpr float kLog2E = 1.44269504088896341f;
constexpr double kLn2 = 0.693147180559945309;
// Adding this rounds a small float to the nearest integer, which is left in the low bits.
constexpr float kRounder = 12582912.0f;

INLINE Floats magnitude(Floats x) { return Floats(Words(x) & 0x7fffffff); }
INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }

// Each value times the factor, as the nearest whole number.
INLINE Words levels_of(Floats values, float factor) {
    return Words(values * factor + kRounder) - Words(splat(kRounder));
}

INLINE Ints lane_numbers() {
    Ints numbers;
    UNROLL for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
    return numbers;
}

// Two bfloat16 values in a unit, rounded to nearest with ties away from zero.
INLINE Words bf16_pair(Floats low, Floats high) {
    return (Words(low) + 0x8000) >> 16 | ((Words(high) + 0x8000) & 0xffff0000);
}

// 2^x for x < 128, by its Taylor series about the nearest integer; exactly 0 from -127 down.
// Degree 6 is within 2e-7 and degree 4 within 6e-5.
template <int Degree = 6>
INLINE Floats power_of_two(Floats x) {
    constexpr float terms[] = {1.0f,           0.693147181f,   0.240226507f,   0.0555041087f,
                               0.00961812911f, 0.00133335581f, 0.000154035304f};
    x = maximum(splat(-127.0f), x);
    const Floats rounded = x + (kRounder + 127);
    const Floats fraction = x - (rounded - (kRounder + 127));
    Floats sum = splat(terms[Degree]);
    UNROLL for (int term = Degree - 1; term >= 0; --term) sum = fused(sum, fraction, splat(terms[term]));
    return sum * Floats(Words(rounded) << 23);
}

// Natural logarithm of a positive, normal number. The C library's differs between machines.
inline double logarithm(double x) {
    const uint64_t bits = load<uint64_t>(&x);
    const int64_t exponent = int64_t(bits - 0x3fe6a09e667f3bcd) >> 52;  // leaves the rest within √2 of 1
    const uint64_t rest_bits = bits - (uint64_t(exponent) << 52);
    const double rest = load<double>(&rest_bits), ratio = (rest - 1) / (rest + 1);
    double series = 0;
    UNROLL for (int odd = 19; odd > 0; odd -= 2) series = series * ratio * ratio + 1.0 / odd;
    return double(exponent) * kLn2 + 2 * ratio * series;
}

INLINE float largest_lane(Floats x) {
    float lanes[kLanes];
    store(lanes, x);
    UNROLL for (int half = kLanes / 2; half > 0; half /= 2) {
        UNROLL for (int i = 0; i < half; ++i) lanes[i] =
            lanes[i] > lanes[i + half] ? lanes[i] : lanes[i + half];
    }
    return lanes[0];
}

INLINE int32_t lane_total(Ints x) {
    int32_t total = 0;
    UNROLL for (int lane = 0; lane < kLanes; ++lane) total += x[lane];
    return total;
}

// A float sum kept in `Width` running parts whatever the vector width: value i goes to part i % Width.
template <int Width = 16>
struct OrderedSum {
    Floats parts[Width / kLanes] = {};

    INLINE void add(unsigned index, Floats values) { parts[index % Width / kLanes] += values; }

    INLINE float total() const {
        float lanes[Width];
        std::memcpy(lanes, parts, sizeof lanes);
        UNROLL for (int half = Width / 2; half > 0; half /= 2) {
            for (int i = 0; i < half; ++i) lanes[i] += lanes[i + half];
        }
        return lanes[0];
    }
};

}  // namespace
}  // namespace tokenloom
