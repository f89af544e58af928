// Activation functions, within about 1e-6 of the exact ones. Each passes a NaN on.
#pragma once

namespace tokenloom {
namespace {

// x / (1 + 2^exponent)
INLINE Floats damped(Floats x, Floats exponent) {
    return x / (1.0f + power_of_two(minimum(splat(126.0f), exponent)));
}

INLINE Floats silu(Floats x) { return damped(x, x * -kLog2E); }

INLINE Floats sigmoid(Floats x) { return damped(splat(1.0f), x * -kLog2E); }

INLINE Floats gelu_tanh(Floats x) {
    constexpr float kSlope = -2 * 0.797884560802865355f * kLog2E;
    return damped(x, x * fused(x * x, splat(0.044715f * kSlope), splat(kSlope)));
}

// relu(x) - |x| * tail(|x|). The polynomial is a minimax fit to log2 of the normal distribution's tail.
INLINE Floats gelu(Floats x) {
    constexpr float terms[] = {-0.999999106f,  -1.15114498f,     -0.458934903f,  -0.0532050207f,
                               0.00795372948f, -0.000732306682f, 2.90406497e-05f};
    const Floats size = minimum(magnitude(x), splat(6.0f));
    Floats exponent = splat(terms[6]);
    UNROLL for (int term = 5; term >= 0; --term) exponent = fused(exponent, size, splat(terms[term]));
    return fused(-size, power_of_two(exponent), maximum(Floats{}, x));
}

INLINE Floats hyperbolic_tangent(Floats x) {
    const Floats decay = power_of_two(magnitude(x) * (-2 * kLog2E));
    return Floats(Words((1.0f - decay) / (1.0f + decay)) | (Words(x) & 0x80000000));
}

template <Activation F>
INLINE Floats activate(Floats x) {
    if constexpr (F == Activation::silu) return silu(x);
    else if constexpr (F == Activation::gelu) return gelu(x);
    else if constexpr (F == Activation::gelu_tanh) return gelu_tanh(x);
    else if constexpr (F == Activation::relu) return maximum(Floats{}, x);
    else if constexpr (F == Activation::tanh) return hyperbolic_tangent(x);
    else if constexpr (F == Activation::sigmoid) return sigmoid(x);
    else return x;
}

INLINE void with_activation(Activation activation, const auto& work) {
    switch (activation) {
        using enum Activation;
        case none: return work.template operator()<none>();
        case silu: return work.template operator()<silu>();
        case gelu: return work.template operator()<gelu>();
        case gelu_tanh: return work.template operator()<gelu_tanh>();
        case relu: return work.template operator()<relu>();
        case tanh: return work.template operator()<tanh>();
        case sigmoid: return work.template operator()<sigmoid>();
    }
}

NOINLINE void activate_run(Activation activation, const float* input, int count, float before, float after,
                           float* output) {
    with_activation(activation, [=]<Activation F>() {
        for (int i = 0; i < count; i += kLanes)
            store(output + i, activate<F>(load(input + i) * before) * after);
    });
}

INLINE Floats clamped_product(ClampedGate how, Floats gate, Floats value) {
    gate = minimum(splat(how.limit), gate);
    value = maximum(splat(-how.limit), minimum(splat(how.limit), value));
    return damped(gate, gate * (how.sharpness * -kLog2E)) * (value + 1.0f);
}

// `shares` has room for a multiple of 16.
void softmax(const float* scores, int count, float* shares) {
    const int room = int(round_up(count, 16));
    float peak = -kInfinity;
    for (int i = 0; i < count; ++i) peak = scores[i] > peak ? scores[i] : peak;
    for (int i = 0; i < room; ++i) shares[i] = i < count ? scores[i] - peak : -kInfinity;
    OrderedSum mass;
    for (int i = 0; i < room; i += kLanes) {
        store(shares + i, power_of_two(load(shares + i) * kLog2E));
        mass.add(i, load(shares + i));
    }
    const float total = mass.total();
    for (int i = 0; i < room; i += kLanes) store(shares + i, load(shares + i) / total);
}

}  // namespace
}  // namespace tokenloom
