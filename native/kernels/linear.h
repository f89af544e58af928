// Rows times one panel of a weight matrix, and what follows the product.
#pragma once

namespace tokenloom {
namespace {

template <Arithmetic A, bool OffsetWeights, Epilogue E>
INLINE void finish_rows(const Product& product, int first_row, int rows, const uint8_t* sums, float* output,
                        size_t stride) {
    const float *const bias = product.bias, *const scales = product.panel.scales;
    for (int row = first_row; row < first_row + rows; ++row, sums += kPanelRow, output += stride) {
        const int32_t excess = OffsetWeights ? 128 * product.input.sums[row] : 0;
        const float row_scale = is_integer(A) ? product.input.scales[row] : 1;
        const auto value = [&](int column) {
            Floats result = load(sums + column * 4);
            if constexpr (is_integer(A))
                result = to_floats(Ints(result) - excess) * (load(scales + column) * row_scale);
            return bias ? result + load(bias + column) : result;
        };
        UNROLL for (int column = 0; column < (E == Epilogue::gate ? kPanel / 2 : kPanel); column += kLanes) {
            if constexpr (E == Epilogue::gate)
                store(output + column, silu(value(column)) * value(column + kPanel / 2));
            else if constexpr (E == Epilogue::add)
                store(output + column, load(output + column) + value(column));
            else store(output + column, value(column));
        }
    }
}

template <Activation F>
NOINLINE void activate_rows(const Product& product, int rows, const float* values, float* output) {
    const Epilogue epilogue = product.epilogue;
    const size_t stride = product.output_stride;
    for (int row = 0; row < rows; ++row, values += kPanel, output += stride) {
        for (int column = 0; column < (epilogue == Epilogue::gate ? kPanel / 2 : kPanel); column += kLanes) {
            Floats result = activate<F>(load(values + column));
            if (epilogue == Epilogue::gate) result *= load(values + column + kPanel / 2);
            else if (epilogue == Epilogue::add) result = load(output + column) + result;
            store(output + column, result);
        }
    }
}

NOINLINE void finish_values(const Product& product, int first_row, int rows, float* values, float* output) {
    if (product.deltas) expand(product.deltas + first_row, rows, product.panel_index, values);
    if (!product.clamped)
        return with_activation(product.activation,
                               [&]<Activation F>() { activate_rows<F>(product, rows, values, output); });
    for (int row = 0; row < rows; ++row, values += kPanel, output += product.output_stride) {
        for (int column = 0; column < kPanel / 2; column += kLanes)
            store(output + column, clamped_product(*product.clamped, load(values + column),
                                                   load(values + column + kPanel / 2)));
    }
}

// Plain products and SwiGLU go straight to the output. The rest take a second pass, which has the same bits.
template <Arithmetic A, bool OffsetWeights = requires { requires DotFor<A>::kOffsetWeights; }>
NOINLINE void finish_tile(const Product& product, int first_row, int rows, uint8_t* sums) {
    using enum Epilogue;
    const size_t stride = product.output_stride;
    float *const output = product.output + first_row * stride, *const values = reinterpret_cast<float*>(sums);
    const bool direct =
        !product.deltas &&
        product.activation == (product.epilogue == gate ? Activation::silu : Activation::none);
    if (direct && product.epilogue == gate)
        return finish_rows<A, OffsetWeights, gate>(product, first_row, rows, sums, output, stride);
    if (direct && product.epilogue == add)
        return finish_rows<A, OffsetWeights, add>(product, first_row, rows, sums, output, stride);
    finish_rows<A, OffsetWeights, store>(product, first_row, rows, sums, direct ? output : values,
                                         direct ? stride : kPanel);
    if (!direct) finish_values(product, first_row, rows, values, output);
}

void finish(const Product& product, int first_row, int rows, float* sums) {
    finish_tile<Arithmetic::f32>(product, first_row, rows, reinterpret_cast<uint8_t*>(sums));
}

template <class Dot, int Rows, class Source, bool Keeps>
NOINLINE void multiply_rows(const Product& product, const Panel& panel, int first_row, Prefetcher& prefetcher,
                            uint8_t* sums, uint8_t* __restrict kept) {
    const Tile tile{product.input.lines + size_t(first_row) * kInputChunk<Dot>, product.input.stride,
                    product.chunks, sums, kPanelRow};
    multiply_tile<Dot, Rows, Source, Keeps>(tile, panel, prefetcher, kept);
}

// The first of several tiles expands the panel as it goes, and the others read what it left.
template <Format F>
void multiply_panel(const Product& product, uint8_t* scratch) {
    using Dot = DotFor<arithmetic_of(F)>;
    const Tiling<Dot> tiling(product.rows);
    Prefetcher prefetcher(product.ahead, tiling.prefetch_calls(product.chunks));
    const Panel expanded{needs_expanding(F) ? scratch : product.panel.chunks, nullptr, nullptr, 0};
    alignas(kLine) uint8_t sums[Dot::kRows * kPanelRow];
    tiling.for_each([&]<int Rows>(int first_row) {
        UNROLL for (int row = first_row; row < first_row + Rows; ++row) {
            const float* const output = product.output + row * product.output_stride;
            __builtin_prefetch(output, 1);
            if (product.epilogue != Epilogue::gate) __builtin_prefetch(output + kPanel / 2, 1);
        }
        if (!needs_expanding(F) || first_row > 0) {
            multiply_rows<Dot, Rows, PlainReader, false>(product, expanded, first_row, prefetcher, sums,
                                                         nullptr);
        } else if constexpr (needs_expanding(F)) {
            if (tiling.tiles == 1)
                multiply_rows<Dot, Rows, Reader<F>, false>(product, product.panel, 0, prefetcher, sums,
                                                           nullptr);
            else if constexpr (2 * Rows > Dot::kRows)
                multiply_rows<Dot, Rows, Reader<F>, true>(product, product.panel, 0, prefetcher, sums,
                                                          scratch);
        }
        finish_tile<arithmetic_of(F)>(product, first_row, Rows, sums);
    });
}

}  // namespace
}  // namespace tokenloom
