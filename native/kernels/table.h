// Builds the kernels from the primitives that an instruction set's file has defined before including this:
//
//   fused, maximum, minimum   as x86 has them: the second operand wins when either is NaN
//   any, hide                 whether a lane is not zero; making a value opaque to the optimiser
//   interleave                two vectors, lane by lane
//   load_f16, load_bytes      kLanes halves as floats; kLanes unsigned bytes as words
//   look_up                   each byte, from 0 to 15, replaced by that entry of a table
//   Int8Dot, Int7Dot, and Bf16Dot under TOKENLOOM_NATIVE_BF16 (see dot.h)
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
#include "attention.h"
#include "recurrent.h"
#include "sample.h"
#include "limits.h"
// clang-format on

namespace tokenloom {
namespace {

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
