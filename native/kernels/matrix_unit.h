// Integer products of many rows, for a CPU with an instruction that multiplies small matrices in its vector
// registers. The sums are exact, so they equal those of the vector kernels. The including file has defined
// `kVectorKernels`, which take everything else, and a MatrixUnit<Bytes> for reductions that advance by that
// many inputs a step:
//
//   kRows      of a tile; there are never fewer
//   arrange    stores a vector from each of two neighbouring units, as `multiply` reads them
//   multiply   writes kRows rows of kPanel sums, of signed inputs times signed weights
#pragma once

#include "matrix_tiles.h"

namespace tokenloom {
namespace {

constexpr int kUnitRows = MatrixUnit<kLine>::kRows;

INLINE void for_each_full_tile(int rows, const auto& work) {
    for (int index = 0; index * kUnitRows < rows; ++index) {
        const RowTileOf<kUnitRows> tile(index, rows);
        work(tile.first, tile.done);
    }
}

template <Format F>
void multiply_panel_by_unit(const Product& product, uint8_t* scratch) {
    const int runs = product.chunks * kChunkRuns;
    Prefetcher prefetch(product.ahead, runs);
    Reader<F> reader(product.panel);
    for (int run = 0; run < runs; ++run) {
        reader.seek(run);
        prefetch();
        UNROLL for (int unit = 0; unit < kRunUnits; unit += 2) {
            for (int at = 0; at < kPanelRow; at += kVectorBytes)
                MatrixUnit<kLine>::arrange(reader.unit(unit, at) ^ 0x80808080,
                                           reader.unit(unit + 1, at) ^ 0x80808080,
                                           scratch + size_t(run) * kRunBytes + unit * kPanelRow, at);
        }
    }
    alignas(kLine) uint8_t sums[kUnitRows * kPanelRow];
    for_each_full_tile(product.rows, [&](int first, int done) {
        MatrixUnit<kLine>::multiply(scratch, product.input.lines + size_t(first) * kLine, kLine,
                                    product.input.stride, product.chunks, sums);
        finish_tile<Arithmetic::int8, false>(product, first + done, kUnitRows - done,
                                             sums + done * kPanelRow);
    });
}

void multiply_by_unit(const Product& product, uint8_t* scratch) {
    if (product.rows < kUnitRows || !is_integer(arithmetic_of(product.format)))
        kVectorKernels.multiply(product, scratch);
    else if (product.format == Format::int8) multiply_panel_by_unit<Format::int8>(product, scratch);
    else multiply_panel_by_unit<Format::int4>(product, scratch);
}

// Takes the float steps of `multiply_stretch`, in their order. `sums` has the row's first span.
template <Scheme S>
INLINE void add_spans(const int32_t* sums, int spans, const InputStretch<S>& input, const StretchPass& pass,
                      float* results) {
    const Scales& scales = *pass.scales;
    UNROLL for (int lane = 0; lane < kPanel; lane += kLanes) {
        Floats result = load(results + lane);
        Ints total{};
        for (int span = 0; span < spans; ++span) {
            const Ints sum = load<Ints>(sums + span * kUnitRows * kPanel + lane);
            if constexpr (S.nested) total += sum * load<Ints>(scales.spans[span] + lane);
            else result = fused(to_floats(sum), load(scales.spans[span] + lane) * input.scales[span], result);
        }
        if constexpr (S.nested)
            result = fused(to_floats(total), load(scales.whole + lane) * input.scales[0], result);
        for (int span = 0; pass.has_offsets && span < spans; ++span)
            result = fused(load(scales.offsets[span] + lane), splat(input.sums[span]), result);
        store(results + lane, result);
    }
}

template <Scheme S>
NOINLINE void multiply_stretch_by_unit(const uint8_t* units, const InputStretch<S>* inputs, int rows,
                                       const StretchPass& pass, float* results) {
    const int spans = (S.nested ? kStretchBlocks : pass.blocks) * kBlock / S.span;
    alignas(kLine) int32_t sums[kStretch / S.span][kUnitRows * kPanel];
    for_each_full_tile(rows, [&](int first, int done) {
        for (int span = 0; span < spans; ++span)
            MatrixUnit<S.span>::multiply(
                units + span * S.span * kPanel,
                reinterpret_cast<const uint8_t*>(inputs[first].codes) + span * S.span, sizeof *inputs, 0, 1,
                reinterpret_cast<uint8_t*>(sums[span]));
        for (int row = done; row < kUnitRows; ++row)
            add_spans(&sums[0][row * kPanel], spans, inputs[first + row], pass,
                      results + (first + row) * kPanel);
    });
}

void multiply_blocks_by_unit(const Product& product) {
    if (product.rows < kUnitRows) return kVectorKernels.multiply_blocks(product);
    for_each_pass(product, [&]<Format F>(int first_row, int rows) {
        constexpr Scheme S = block_shape(F).scheme;
        for_each_stretch<F>(product, first_row, rows, 1,
                            [&](auto codes, auto inputs, StretchPass& pass, uint8_t* units, float* results) {
                                expand_centred<MatrixUnit<kLine>::arrange>(codes, pass, units);
                                multiply_stretch_by_unit<S>(units, inputs, rows, pass, results);
                            });
    });
}

constexpr auto with_matrix_unit = with_products<multiply_by_unit, multiply_blocks_by_unit>;

}  // namespace
}  // namespace tokenloom
