// An adapter's two thin products, in bfloat16. Rows go through together only to fill the multiplier:
// each row's sums are the ones that it would get alone.
#pragma once

namespace tokenloom {
namespace {

INLINE Floats add_bf16_products(Floats sum, Words weights, Words inputs) {
    UNROLL for (int pass = 0; pass < Bf16Dot::kPasses; ++pass) sum =
        Bf16Dot::add(sum, Bf16Dot::weight(weights, pass), Bf16Dot::input(inputs, pass));
    return sum;
}

// Here lanes lie along the reduction, 16 of them at any vector width, and are summed in a fixed order.
// The rows have one adapter, whose weights are read once for all of them.
template <int Rows>
INLINE void shrink_rows(const RowDelta* const* deltas, const uint8_t* units, int chunks) {
    // As many sums as fit the registers.
    constexpr int kAtOnce = Rows > 1 ? (kLanes == 16 ? 4 : 1) : (kLanes + 1) / 2;
    constexpr int kFetchedAhead = 4096;
    for (int first = 0; first < deltas[0]->ranks; first += kAtOnce) {
        const uint8_t* lines =
            deltas[0]->down + (size_t(first / kRankBlock) * chunks * kRankBlock + first % kRankBlock) * kLine;
        OrderedSum<> sums[Rows][kAtOnce];
        NO_UNROLL for (int chunk = 0; chunk < chunks; ++chunk, lines += kRankBlock * kLine) {
            UNROLL for (int rank = 0; rank < kAtOnce; ++rank) {
                __builtin_prefetch(lines + rank * kLine + kFetchedAhead);
                UNROLL for (int at = 0; at < kLine; at += kVectorBytes) {
                    const Words weights = load<Words>(lines + rank * kLine + at);
                    UNROLL for (int row = 0; row < Rows; ++row) {
                        Floats& sum = sums[row][rank].parts[at / kVectorBytes];
                        sum = add_bf16_products(sum, weights,
                                                load<Words>(units + (row * chunks + chunk) * kLine + at));
                    }
                }
            }
        }
        UNROLL for (int row = 0; row < Rows; ++row) {
            UNROLL for (int rank = 0; rank < kAtOnce; ++rank) {
                const float total = sums[row][rank].total();
                deltas[row]->shrunk[first + rank] = uint16_t((load<uint32_t>(&total) + 0x8000) >> 16);
            }
        }
    }
}

void shrink(const RowDelta* const* deltas, int rows, const uint8_t* units, int chunks) {
    if (rows == kShrunkRows && deltas[0]->down == deltas[rows - 1]->down)
        return shrink_rows<kShrunkRows>(deltas, units, chunks);
    for (int row = 0; row < rows; ++row) shrink_rows<1>(deltas + row, units + row * chunks * kLine, chunks);
}

// Adds onto `Halves` half panels of each row, from `first_half` on. All of them have `ranks` ranks.
template <int Rows, int Halves>
INLINE void expand_rows(const RowDelta* deltas, int first_half, int ranks, float* values) {
    constexpr int kVectors = kLine / kVectorBytes;
    Floats sums[Rows * Halves][kVectors] = {};
    const uint8_t* lines[Rows * Halves];
    const uint16_t* shrunk[Rows * Halves];
    UNROLL for (int i = 0; i < Rows * Halves; ++i) {
        const Expansion& up = deltas[i / Halves].up[first_half + i % Halves];
        lines[i] = up.lines;
        shrunk[i] = deltas[i / Halves].shrunk + up.first_rank;
    }
    NO_UNROLL for (int block = 0; block < ranks / 2; block += kRankBlock / 2) {
        UNROLL for (int i = 0; i < Rows * Halves; ++i) {
            UNROLL for (int pair = block; pair < block + kRankBlock / 2; ++pair) {
                const Words inputs = splat_unit(shrunk[i] + 2 * pair);
                UNROLL for (int v = 0; v < kVectors; ++v) sums[i][v] = add_bf16_products(
                    sums[i][v], load<Words>(lines[i] + pair * kLine + v * kVectorBytes), inputs);
            }
        }
    }
    UNROLL for (int i = 0; i < Rows * Halves; ++i) {
        UNROLL for (int v = 0; v < kVectors; ++v) {
            float* const value = values + i * kPanel / 2 + v * kLanes;
            store(value, load(value) + sums[i][v]);
        }
    }
}

// Adds each row's delta onto its kPanel values.
NOINLINE void expand(const RowDelta* deltas, int rows, int panel, float* values) {
    constexpr int kRows = kLanes == 16 ? 4 : kLanes == 8 ? 2 : 1;
    const auto ranks = [&](int row, int half) {
        return deltas[row].ranks ? deltas[row].up[2 * panel + half].ranks : 0;
    };
    for (int row = 0; row < rows;) {
        const int common = ranks(row, 0);
        bool alike = common && row + kRows <= rows;
        UNROLL for (int i = 1; i < 2 * kRows; ++i) alike = alike && ranks(row + i / 2, i % 2) == common;
        if (alike) {
            expand_rows<kRows, 2>(deltas + row, 2 * panel, common, values + row * kPanel);
            row += kRows;
            continue;
        }
        for (int half = 0; half < 2; ++half) {
            if (const int count = ranks(row, half))
                expand_rows<1, 1>(deltas + row, 2 * panel + half, count,
                                  values + row * kPanel + half * kPanel / 2);
        }
        ++row;
    }
}

}  // namespace
}  // namespace tokenloom
