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

// Returns the bytes of weights that it has multiplied.
template <class Dot>
double multiply_in_registers(int rounds) {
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
    return double(rounds) * kChains * kVectorBytes;
}

double multiply_only(Arithmetic arithmetic, int rounds) {
    switch (arithmetic) {
        using enum Arithmetic;
        case f32: return 2 * multiply_in_registers<F32Dot>(rounds) / 4;
        case bf16: return 2 * multiply_in_registers<Bf16Dot>(rounds) / 2 / Bf16Dot::kPasses;
        case int7: return 2 * multiply_in_registers<Int7Dot>(rounds);
        case small_codes: return 2 * multiply_in_registers<SmallCodeDot>(rounds);
        default: return 2 * multiply_in_registers<Int8Dot>(rounds);
    }
}

}  // namespace
}  // namespace tokenloom
