// Builds the kernels from the primitives that an instruction set's file has defined before including this:
//
//   fused, maximum, minimum   as x86 has them: the second operand wins when either is NaN
//   any, hide                 whether a lane is not zero; making a value opaque to the optimiser
//   interleave                two vectors, lane by lane
//   load_f16, load_bytes      kLanes halves as floats; kLanes unsigned bytes as words
//   look_up                   each byte, from 0 to 15, replaced by that entry of a table
//   Int8Dot, Int7Dot, Int16Dot, and Bf16Dot under TOKENLOOM_OWN_BF16_DOT (see dot.h)
//   SmallCodeDot under TOKENLOOM_SMALL_CODE_DOT, where small codes have a faster way (see block_dot.h)
//   kFloatRows, kTileVectors  the tile that fills the registers
#pragma once

// clang-format off
#include "math.h"
#include "activations.h"
#include "dot.h"
#include "low_rank.h"
#include "rows.h"
#include "formats.h"
#include "pack.h"
#include "tile.h"
#include "linear.h"
#include "block_dot.h"
#include "block_formats.h"
#include "block_inputs.h"
#include "block_product.h"
#include "block_pack.h"
#include "kv_formats.h"
#include "page_product.h"
#include "attention.h"
#include "recurrent.h"
#include "sample.h"
#include "limits.h"
// clang-format on

namespace tokenloom {
namespace {

// These are here so that a file which only adds a MatrixUnit does not compile every vector product again.
void multiply(const Product& product, uint8_t* scratch) {
    with_format(product.format, [&]<Format F>() { multiply_panel<F>(product, scratch); });
}

void multiply_blocks(const Product& product) {
    for_each_pass(product,
                  [&]<Format F>(int first, int rows) { multiply_block_rows<F>(product, first, rows); });
}

constexpr Kernels kernel_table(const char* isa) {
    return {isa,          input_chunk_bytes, prepare,        shrink,
            normalize,    multiply,          finish,         softmax,
            activate_run, logarithm,         pack,           unpack_row,
            widen_row,    measure_row,       prepare_blocks, multiply_blocks,
            pack_coded,   unpack_block_row,  store_token,    attend,
            finish_head,  convolve,          delta_gates,    advance_delta,
            sample,       log_normalizer,    read_memory,    multiply_only};
}

}  // namespace
}  // namespace tokenloom
