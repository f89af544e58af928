// What the products of AMX and i8mm have in common. The including file has defined `kVectorKernels`.
#pragma once

// clang-format off
#include "math.h"
#include "activations.h"
#include "dot.h"
#include "low_rank.h"
#include "rows.h"
#include "formats.h"
#include "tile.h"
#include "linear.h"
#include "block_dot.h"
#include "block_formats.h"
#include "block_product.h"
// clang-format on

namespace tokenloom {
namespace {

// Tiles have one height, so the last starts early, and repeats `done` rows.
template <int Height>
struct RowTileOf {
    int first, done, end;

    RowTileOf(int index, int rows)
        : first(smaller(index * Height, rows - smaller(rows, Height))),
          done(index * Height - first),
          end(smaller(rows, Height)) {}
};

// `Arrange` stores a vector from each of two neighbouring units.
template <auto Arrange, Format F>
NOINLINE void expand_centred(const StoredCodes<F> codes, StretchPass& pass, uint8_t* __restrict units) {
    typedef uint8_t Bytes __attribute__((vector_size(kVectorBytes)));
    Fetcher fetch = pass.fetch;
    NO_UNROLL for (int block = 0; block < pass.blocks; ++block, units += kBlockUnits * kPanelRow) {
        fetch();
        NO_UNROLL for (int lane = 0; lane < kPanel; lane += kLanes) {
            const Decoder<F> decoder{codes.stretch, lane, codes.groups};
            const auto centred = [&](int unit) {
                return Words(Bytes(decoder.codes(block, unit)) - uint8_t(block_shape(F).centre));
            };
            UNROLL for (int unit = 0; unit < kBlockUnits; unit += 2)
                Arrange(centred(unit), centred(unit + 1), units + unit * kPanelRow, lane * 4);
        }
    }
    pass.fetch = fetch;
}

template <auto Multiply, auto MultiplyBlocks>
Kernels with_products(const char* isa) {
    Kernels kernels = kVectorKernels;
    kernels.isa = isa;
    kernels.multiply = Multiply;
    kernels.multiply_blocks = MultiplyBlocks;
    return kernels;
}

}  // namespace
}  // namespace tokenloom
