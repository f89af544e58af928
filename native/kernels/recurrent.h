// Layers that carry a state from token to token. A lane is one column, so no sum crosses lanes.
#pragma once

namespace tokenloom {
namespace {

// The sum starts from the bias and takes the oldest input first.
void convolve(const ConvolvedRow& row) {
    const int count = int(round_up(row.columns, 16));
    for (int i = 0; i < count; i += kLanes) {
        Floats sum = load(row.weights + row.taps * count + i);
        for (int tap = 0; tap < row.taps; ++tap)
            sum = fused(load(row.weights + tap * count + i), load(row.inputs[tap] + i), sum);
        store(row.output + i, sum);
    }
    if (row.activation != Activation::none)
        activate_run(row.activation, row.output, row.columns, 1, 1, row.output);
}

void delta_gates(const float* decays, const float* writes, const float* rates, const float* biases, int heads,
                 float* gates) {
    for (int head = 0; head < heads; ++head) {
        const Floats x = splat(decays[head] + biases[head]);
        const double softplus =
            maximum(Floats{}, x)[0] + logarithm(1.0 + power_of_two(magnitude(x) * -kLog2E)[0]);
        gates[2 * head] = power_of_two(splat(float(rates[head] * softplus / kLn2)))[0];
        gates[2 * head + 1] = sigmoid(splat(writes[head]))[0];
    }
}

// One pass over the tile updates it, multiplies it by the query, and multiplies it by the next token's key.
// That last sum is the same wherever a run is cut, since it reads the very values that are stored.
void advance_delta(const DeltaRun& run) {
    constexpr int kVectors = kStateColumns / kLanes, kTokensAhead = 2;
    const int key_dim = run.key_dim;
    const float *source = run.source, *keys = run.keys;
    float* const state = run.state;
    const uint8_t* ahead = run.ahead;  // half of it is fetched in each of the first two passes

    Floats recalled[kVectors] = {};
    for (int i = 0; i < key_dim; ++i, ahead += kLine) {
        __builtin_prefetch(ahead, 0, 2);
        const Floats key = splat(keys[i]);
        UNROLL for (int v = 0; v < kVectors; ++v) recalled[v] =
            fused(load(source + i * kStateColumns + v * kLanes), key, recalled[v]);
    }
    for (int token = 0; token < run.tokens; ++token, source = state, keys += run.stride) {
        const float *const values = run.values + token * run.stride, *const gates =
                                                                         run.gates + token * run.stride;
        const float* const next_keys = token + 1 < run.tokens ? keys + run.stride : keys;
        if (token + kTokensAhead < run.tokens) {
            const size_t later = kTokensAhead * run.stride;
            for (int i = 0; i < 2 * key_dim; i += 16) __builtin_prefetch(keys + later + i);
            for (int i = 0; i < kStateColumns; i += 16) __builtin_prefetch(values + later + i);
            __builtin_prefetch(gates + later);
        }
        for (int i = 0; token == 0 && i < key_dim; ++i) __builtin_prefetch(ahead + i * kLine, 0, 2);

        const Floats decay = splat(gates[0]);
        Floats change[kVectors], result[kVectors] = {};
        UNROLL for (int v = 0; v < kVectors; ++v) {
            change[v] = (load(values + v * kLanes) - recalled[v] * decay) * gates[1];
            recalled[v] = Floats{};
        }
        NO_UNROLL for (int i = 0; i < key_dim; ++i) {
            const Floats key = splat(keys[i]), query = splat(keys[key_dim + i]), next = splat(next_keys[i]);
            UNROLL for (int v = 0; v < kVectors; ++v) {
                const int at = i * kStateColumns + v * kLanes;
                const Floats cell = fused(key, change[v], load(source + at) * decay);
                store(state + at, cell);
                result[v] = fused(cell, query, result[v]);
                recalled[v] = fused(cell, next, recalled[v]);
            }
        }
        if (!run.output) continue;
        float* const output = run.output + token * run.output_stride;
        float partial[kStateColumns];
        float* const whole = run.columns == kStateColumns ? output : partial;
        UNROLL for (int v = 0; v < kVectors; ++v) store(whole + v * kLanes, result[v]);
        if (whole != output) std::memcpy(output, partial, size_t(run.columns) * 4);
    }
}

}  // namespace
}  // namespace tokenloom
