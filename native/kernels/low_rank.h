// An adapter's two thin products, in bfloat16. Each takes one row, since neighbours may have other adapters.
#pragma once

namespace tokenloom {
namespace {

INLINE Floats add_bf16_products(Floats sum, Words weights, Words inputs) {
    UNROLL for (int pass = 0; pass < Bf16Dot::kPasses; ++pass) sum =
        Bf16Dot::add(sum, Bf16Dot::weight(weights, pass), Bf16Dot::input(inputs, pass));
    return sum;
}

// Here lanes lie along the reduction, 16 of them at any vector width, and are summed in a fixed order.
inline void shrink(const RowDelta& delta, const uint8_t* units, int chunks) {
    constexpr int kAtOnce = kLanes > 1 ? kLanes / 2 : 1;  // eight sums in registers
    constexpr int kFetchedAhead = 4096;
    for (int first = 0; first < delta.ranks; first += kAtOnce) {
        const uint8_t* lines =
            delta.down + (size_t(first / kRankBlock) * chunks * kRankBlock + first % kRankBlock) * kLine;
        OrderedSum<> sums[kAtOnce];
        NO_UNROLL for (int chunk = 0; chunk < chunks; ++chunk, lines += kRankBlock * kLine) {
            UNROLL for (int rank = 0; rank < kAtOnce; ++rank) {
                __builtin_prefetch(lines + rank * kLine + kFetchedAhead);
                UNROLL for (int at = 0; at < kLine; at += kVectorBytes) {
                    Floats& sum = sums[rank].parts[at / kVectorBytes];
                    sum = add_bf16_products(sum, load<Words>(lines + rank * kLine + at),
                                            load<Words>(units + chunk * kLine + at));
                }
            }
        }
        UNROLL for (int rank = 0; rank < kAtOnce; ++rank) {
            const float total = sums[rank].total();
            delta.shrunk[first + rank] = uint16_t((load<uint32_t>(&total) + 0x8000) >> 16);
        }
    }
}

// Adds a row's delta onto its kPanel values.
INLINE void expand(const RowDelta& delta, int panel, float* values) {
    for (int half = 0; half < 2; ++half, values += kPanel / 2) {
        const Expansion& up = delta.up[2 * panel + half];
        if (!up.ranks) continue;
        Floats sums[kLine / kVectorBytes] = {};
        for (int pair = 0; pair < up.ranks / 2; ++pair) {
            const Words inputs = splat_unit(delta.shrunk + up.first_rank + 2 * pair);
            UNROLL for (int v = 0; v < kLine / kVectorBytes; ++v) {
                sums[v] = add_bf16_products(sums[v], load<Words>(up.lines + pair * kLine + v * kVectorBytes),
                                            inputs);
            }
        }
        UNROLL for (int v = 0; v < kLine / kVectorBytes; ++v)
            store(values + v * kLanes, load(values + v * kLanes) + sums[v]);
    }
}

}  // namespace
}  // namespace tokenloom
