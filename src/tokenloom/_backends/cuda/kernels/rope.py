"""From a layer's projections to what attention reads: head norms, rotation and the write to the KV pages."""

import triton
import triton.language as tl
from torch import Tensor

from tokenloom._backends.cuda.device import Device
from tokenloom._backends.cuda.step import StepTable
from tokenloom._backends.cuda.weights import AttentionLayer
from tokenloom._protocol.config import PAGE_TOKENS

_PAGE = tl.constexpr(PAGE_TOKENS)
_VALUES_PER_PROGRAM = 2048


@triton.jit
def _normalize(x, partner, chosen, gains, epsilon, dims, partners, DIM: tl.constexpr):
    factor = tl.rsqrt(tl.sum(x * x, 1) / DIM + epsilon)[:, None]
    scaled = x * factor * tl.load(gains + dims, dims < DIM, 0.0)
    scaled_partner = partner * factor * tl.load(gains + partners, dims < DIM, 0.0)
    return tl.where(chosen, scaled, x), tl.where(chosen, scaled_partner, partner)


@triton.jit
def _rotate_and_store(
    qkv,
    queries,
    kv,
    positions,
    slots,
    frequencies,
    query_gains,
    key_gains,
    rope_scale,
    query_epsilon,
    key_epsilon,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    heads = (tl.program_id(1) * HEADS + tl.arange(0, HEADS))[:, None]
    dims = tl.arange(0, BLOCK)[None, :]
    partners = tl.where(dims < PAIRS, dims + PAIRS, tl.where(dims < 2 * PAIRS, dims - PAIRS, dims))
    live = (heads < QUERIES + 2 * KEYS) & (dims < DIM)
    is_query = heads < QUERIES
    is_key = (heads >= QUERIES) & (heads < QUERIES + KEYS)

    source = qkv + (row * (QUERIES + 2 * KEYS) + heads) * DIM
    x = tl.load(source + dims, live, 0.0).to(tl.float32)
    partner = tl.load(source + partners, live, 0.0).to(tl.float32)
    if query_gains is not None:
        x, partner = _normalize(x, partner, is_query, query_gains, query_epsilon, dims, partners, DIM)
    if key_gains is not None:
        x, partner = _normalize(x, partner, is_key, key_gains, key_epsilon, dims, partners, DIM)
    if frequencies is not None:
        turns = dims < 2 * PAIRS
        frequency = tl.load(frequencies + tl.minimum(dims, partners), turns, 0.0)
        angle = tl.load(positions + row).to(tl.float32) * frequency
        sine = tl.sin(angle) * tl.where(dims < PAIRS, -rope_scale, rope_scale)
        x = tl.where(turns & (is_query | is_key), x * (tl.cos(angle) * rope_scale) + partner * sine, x)

    rounded = x.to(tl.bfloat16)
    tl.store(queries + (row * QUERIES + heads) * DIM + dims, rounded, live & is_query)
    slot = tl.load(slots + row).to(tl.int64)
    if slot >= 0:  # or the row only pads the step
        places = ((slot // _PAGE * (2 * KEYS) + heads - QUERIES) * _PAGE + slot % _PAGE) * DIM
        tl.store(kv + places + dims, rounded, live & (heads >= QUERIES))


def rotate_and_store(
    device: Device, table: StepTable, layer: AttentionLayer, qkv: Tensor, queries: Tensor, kv: Tensor
) -> None:
    """A page of `kv` holds each key head's tokens, then each value head's."""
    heads, rope = layer.heads, layer.heads.rope
    block = triton.next_power_of_2(heads.dim)
    head_count = heads.queries + 2 * heads.keys
    per_program = min(_VALUES_PER_PROGRAM // block, triton.next_power_of_2(head_count))
    device.launch(
        _rotate_and_store,
        (qkv.shape[0], -(-head_count // per_program)),
        qkv,
        queries,
        kv,
        table.positions,
        table.slots,
        layer.frequencies,
        layer.query_gains,
        layer.key_gains,
        float(rope.scale) if rope else 1.0,
        float(heads.query_norm.epsilon) if heads.query_norm else 0.0,
        float(heads.key_norm.epsilon) if heads.key_norm else 0.0,
        QUERIES=heads.queries,
        KEYS=heads.keys,
        DIM=heads.dim,
        PAIRS=len(rope.frequencies) if rope else 0,
        HEADS=per_program,
        BLOCK=block,
        num_warps=8,
    )
