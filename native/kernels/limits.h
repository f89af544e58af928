// Loops that do nothing but read, or nothing but multiply: the ceilings that a profile is held against.
#pragma once

namespace tokenloom {
namespace {

uint32_t read_memory(const uint8_t* data, size_t bytes, size_t prefetch_distance) {
    Words seen{};
    for (const uint8_t* line = data; line < data + bytes; line += kLine) {
        if (prefetch_distance) __builtin_prefetch(line + prefetch_distance, 0, 2);
        UNROLL for (int at = 0; at < kLine; at += kVectorBytes) seen |= load<Words>(line + at);
    }
    return any(Ints(seen));
}

template <Arithmetic A>
double multiply_in_registers(int rounds) {
    using Dot = DotFor<A>;
    constexpr int kChains = smaller(16, Dot::kRows * kTileVectors);
    typename Dot::Sum sums[kChains] = {};
    Words unit{};
    hide(unit);
    const auto weight = Dot::weight(unit, 0);
    for (int round = 0; round < rounds; ++round) {
        UNROLL for (int chain = 0; chain < kChains; ++chain) {
            hide(unit);
            sums[chain] = Dot::add(sums[chain], weight, unit);
        }
    }
    UNROLL for (int chain = 0; chain < kChains; ++chain) hide(sums[chain]);
    return 2.0 * rounds * kChains * kVectorBytes / value_bytes(A) / Dot::kPasses;
}

double multiply_only(Arithmetic arithmetic, int rounds) {
    if (arithmetic == Arithmetic::int8) return multiply_in_registers<Arithmetic::int8>(rounds);
    if (arithmetic == Arithmetic::int7) return multiply_in_registers<Arithmetic::int7>(rounds);
    if (arithmetic == Arithmetic::bf16) return multiply_in_registers<Arithmetic::bf16>(rounds);
    return multiply_in_registers<Arithmetic::f32>(rounds);
}

}  // namespace
}  // namespace tokenloom
