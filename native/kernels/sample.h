// Picking a token, with no sort and no state.
//
// Every token draws an exponential waiting time from a hash of (seed, sample index, position, token),
// divided by its weight, and the first to arrive wins. Two similar distributions thus mostly agree.
#pragma once

namespace tokenloom {
namespace {

// Calls visit(index, logits) over whole blocks of 16, with -inf past the end.
template <class Visit>
INLINE void scan(const float* logits, int count, const Visit& visit) {
    const int whole = count / 16 * 16;
    for (int i = 0; i < whole; i += kLanes) visit(i, load(logits + i));
    if (whole == count) return;
    float tail[16];
    for (int i = 0; i < 16; ++i) tail[i] = whole + i < count ? logits[whole + i] : -kInfinity;
    for (int i = 0; i < 16; i += kLanes) visit(whole + i, load(tail + i));
}

// The first of the largest logits, or -1 if the row is not a distribution.
inline int most_likely(const float* logits, int count) {
    Floats peaks = splat(-kInfinity);
    Ints places{}, broken{};
    scan(logits, count, [&](int index, Floats x) {
        places = x > peaks ? Ints{} + index : places;
        peaks = maximum(x, peaks);
        broken |= ~(x < kInfinity);
    });
    const float peak = largest_lane(peaks);
    if (any(broken) || peak == -kInfinity) return -1;
    int first = count;
    for (int lane = 0; lane < kLanes; ++lane)
        first = peaks[lane] == peak ? smaller(first, places[lane] + lane) : first;
    return first;
}

INLINE uint64_t scramble64(uint64_t x) {
    x = (x + 0x9e3779b97f4a7c15) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 31) * 0x94d049bb133111eb;
    x = (x ^ x >> 29) * 0xbf58476d1ce4e5b9;
    return x ^ x >> 32;
}

INLINE Words scramble(Words x) {
    x = (x ^ x >> 16) * 0x7feb352d;
    x = (x ^ x >> 15) * 0x846ca68b;
    return x ^ x >> 16;
}

INLINE Words random_bits(uint64_t key, Ints tokens) {
    return scramble(scramble(Words(tokens) ^ uint32_t(key)) + uint32_t(key >> 32));
}

inline double waiting_time(uint32_t bits, float weight) {
    return -logarithm(1 - (bits + 0.5) / 4294967296.0) / weight;
}

inline int first_to_arrive(const float* weights, int count, uint64_t key, int favourite) {
    int winner = favourite;
    double earliest = waiting_time(random_bits(key, Ints{} + favourite)[0], weights[favourite]);
    for (int i = 0; i < count; i += kLanes) {
        // -log(1 - u) is at least u, which rules out nearly every token without a logarithm.
        const Words bits = random_bits(key, lane_numbers() + i);
        const Ints in_reach =
            to_floats(Ints(bits >> 8)) < load(weights + i) * float(earliest * (1.001 * (1 << 24)));
        if (!any(in_reach)) continue;
        for (int lane = 0; lane < kLanes; ++lane) {
            if (!in_reach[lane]) continue;
            const double time = waiting_time(bits[lane], weights[i + lane]);
            if (time < earliest) earliest = time, winner = i + lane;
        }
    }
    return winner;
}

int sample(const float* logits, int count, const Draw& draw, uint8_t* scratch) {
    const int favourite = most_likely(logits, count);
    if (favourite < 0 || draw.temperature < 1e-6 || draw.top_k == 1) return favourite;

    float* const weights = reinterpret_cast<float*>(scratch);
    const float peak = logits[favourite], sharpness = float(kLog2E / smaller(draw.temperature, 1e30)),
                least = float(draw.min_p);
    OrderedSum total;
    scan(logits, count, [&](int index, Floats x) {
        const Floats weight = power_of_two((x - peak) * sharpness);
        total.add(index, weight);
        store(weights + index, weight < least ? Floats{} : weight);
    });

    const uint64_t key = scramble64(scramble64(scramble64(draw.seed) ^ draw.sample_index) ^ draw.position);
    for (;;) {
        const int winner = first_to_arrive(weights, count, key, favourite);
        if (winner == favourite || (draw.top_k < 1 && draw.top_p >= 1)) return winner;
        // A winner outside top-k or top-p is dropped with all that rank below it, and the rest race again.
        OrderedSum mass_above;
        Ints count_above{};
        const float logit = logits[winner];
        scan(logits, count, [&](int index, Floats x) {
            const Ints above = (x > logit) | ((x == logit) & (lane_numbers() + index < winner));
            const Floats weight = Floats(Ints(load(weights + index)) & above);
            mass_above.add(index, weight);
            count_above -= above;
            store(weights + index, weight);
        });
        const bool in_top_k = draw.top_k < 1 || lane_total(count_above) < draw.top_k;
        if (in_top_k && (draw.top_p >= 1 || mass_above.total() < draw.top_p * total.total())) return winner;
    }
}

float log_normalizer(const float* logits, int count) {
    const int favourite = most_likely(logits, count);
    if (favourite < 0) return __builtin_nanf("");
    const float peak = logits[favourite];
    OrderedSum<64> total;
    scan(logits, count, [&](int index, Floats x) { total.add(index, power_of_two((x - peak) * kLog2E)); });
    return float(peak + logarithm(total.total()));
}

}  // namespace
}  // namespace tokenloom
