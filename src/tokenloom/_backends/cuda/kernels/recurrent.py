"""Layers that carry a state from token to token: the causal convolution and the gated delta rule.

One program owns each part of a pass's state, and passes that share a state only read it. The delta rule has
one loop in one compiled kernel, which runs prompts, decoding, drafts and their acceptance alike.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from tokenloom._backends.cuda.device import Device
from tokenloom._backends.cuda.kernels.product import activate
from tokenloom._backends.cuda.states import LINE, PASS_FIELDS, States
from tokenloom._backends.cuda.weights import ConvolutionLayer, DeltaLayer, RecurrentLayer

_LINE = tl.constexpr(LINE)
_PASS_FIELDS = tl.constexpr(PASS_FIELDS)
_BLOCK = tl.constexpr(512)  # columns of a convolution
_HEADS = tl.constexpr(8)  # whatever a shard has, since the tile decides the order of a sum
_TILE_FLOATS = 2048  # of a delta rule's state, which stay in one program's registers

# The compiler would otherwise make other code, perhaps with another order of sums, for some of their values.
_with_states = triton.jit(
    do_not_specialize=["page_count", "first_line"], do_not_specialize_on_alignment=["table"]
)


@triton.jit
def _where_not_negative(mask, number):
    """`mask & (number >= 0)`, which the interpreter gets wrong for a scalar."""
    return tl.where(mask, number, -1) >= 0


@triton.jit
def _places(pool, pages, page_count, floats, live, LAYERS: tl.constexpr, SHARE: tl.constexpr):
    """Of a state's `floats`. Each attention layer has a `SHARE` of every page, apart from the others'."""
    share = floats // SHARE
    page = tl.load(pages + share // LAYERS, live, 0)
    return pool + ((share % LAYERS).to(tl.int64) * page_count + page) * SHARE + floats % SHARE


@triton.jit
def _inputs(
    x,
    pool,
    table,
    task,
    page_count,
    first_line,
    tokens,
    columns,
    live,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    DEPTH: tl.constexpr,
    LAYERS: tl.constexpr,
    SHARE: tl.constexpr,
):
    """Of a pass's tokens. Those before its first are negative, and come from its state."""
    rows = (tl.load(task) + tokens).to(tl.int64)
    own = tl.load(x + rows * STRIDE + columns, _where_not_negative(live, tokens), 0.0).to(tl.float32)
    source = tl.load(task + 1)
    stored = _where_not_negative(live, tl.where(tokens < 0, source, -1))
    floats = first_line * _LINE + (DEPTH + tl.minimum(tokens, 0)) * WIDTH + columns
    earlier = tl.load(_places(pool, table + source, page_count, floats, stored, LAYERS, SHARE), stored, 0.0)
    return tl.where(tokens >= 0, own, earlier)


@_with_states
def _convolve(
    x,
    out,
    taps,
    bias,
    owners,
    pool,
    table,
    page_count,
    first_line,
    TAPS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    DEPTH: tl.constexpr,
    LAYERS: tl.constexpr,
    SHARE: tl.constexpr,
):
    row = tl.program_id(0)
    owner = tl.load(owners + row)
    if owner < 0:  # the row only pads the step
        return
    table += tl.load(table)
    task = table + 1 + owner * _PASS_FIELDS
    columns = tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    live = columns < WIDTH
    total = tl.full((_BLOCK,), 0, tl.float32)
    if bias is not None:
        total = tl.load(bias + columns, live, 0.0)
    for tap in tl.static_range(TAPS):
        token = row - tl.load(task) + (tap + 1 - TAPS)
        total += tl.load(taps + tap * WIDTH + columns, live, 0.0) * _inputs(
            x,
            pool,
            table,
            task,
            page_count,
            first_line,
            token,
            columns,
            live,
            WIDTH,
            STRIDE,
            DEPTH,
            LAYERS,
            SHARE,
        )
    tl.store(out + row.to(tl.int64) * WIDTH + columns, activate(total, ACTIVATION), live)


@_with_states
def _save_inputs(
    x,
    pool,
    table,
    page_count,
    first_line,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    DEPTH: tl.constexpr,
    LAYERS: tl.constexpr,
    SHARE: tl.constexpr,
):
    table += tl.load(table)
    if tl.program_id(0) >= tl.load(table):
        return
    task = table + 1 + tl.program_id(0) * _PASS_FIELDS
    depths = tl.arange(0, HEIGHT)[:, None]
    columns = (tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK))[None, :]
    live = (depths < DEPTH) & (columns < WIDTH)
    floats = first_line * _LINE + depths * WIDTH + columns
    for stop in range(tl.load(task + 2), tl.load(task + 3), 2):
        tokens = tl.load(table + stop) - DEPTH + depths
        latest = _inputs(
            x,
            pool,
            table,
            task,
            page_count,
            first_line,
            tokens,
            columns,
            live,
            WIDTH,
            STRIDE,
            DEPTH,
            LAYERS,
            SHARE,
        )
        tl.debug_barrier()  # a short pass moves its state's rows up, which other warps may still be reading
        target = tl.load(table + stop + 1)
        saved = _where_not_negative(live, target)
        tl.store(_places(pool, table + target, page_count, floats, saved, LAYERS, SHARE), latest, saved)


@triton.jit
def _unit(places, live):
    x = tl.load(places, live, 0.0).to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x, 1) + 1e-6)[:, None]


@triton.jit
def _softplus(x):
    small = tl.exp(-tl.abs(x))
    rounded = 1 + small
    # The quotient undoes that rounding, which a large rate would otherwise magnify.
    return tl.maximum(x, 0.0) + tl.where(rounded == 1, small, tl.log(rounded) * (small / (rounded - 1)))


@triton.jit
def _prepare_delta(
    values,
    queries,
    keys,
    decays,
    writes,
    out,
    key_heads,
    rates,
    biases,
    query_scale,
    VALUE_STRIDE: tl.constexpr,
    QUERY_STRIDE: tl.constexpr,
    KEY_STRIDE: tl.constexpr,
    DECAY_STRIDE: tl.constexpr,
    WRITE_STRIDE: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    ENTRY: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * _HEADS + tl.arange(0, _HEADS)
    live = heads < HEADS
    entries = out + (row * HEADS + heads) * ENTRY

    dims = tl.arange(0, KEY_BLOCK)[None, :]
    sources = tl.load(key_heads + heads, live, 0)[:, None] * KEY_DIM + dims
    wanted = live[:, None] & (dims < KEY_DIM)
    tl.store(entries[:, None] + dims, _unit(keys + row * KEY_STRIDE + sources, wanted), live[:, None])
    query = _unit(queries + row * QUERY_STRIDE + sources, wanted) * query_scale
    tl.store(entries[:, None] + KEY_BLOCK + dims, query, live[:, None])

    columns = tl.arange(0, VALUE_BLOCK)[None, :]
    copied = live[:, None] & (columns < VALUE_DIM)
    value = tl.load(values + row * VALUE_STRIDE + heads[:, None] * VALUE_DIM + columns, copied, 0.0)
    tl.store(entries[:, None] + 2 * KEY_BLOCK + columns, value.to(tl.float32), copied)

    decay = tl.load(decays + row * DECAY_STRIDE + heads, live, 0.0).to(tl.float32)
    decay = tl.exp(tl.load(rates + heads, live, 0.0) * _softplus(decay + tl.load(biases + heads, live, 0.0)))
    write = tl.load(writes + row * WRITE_STRIDE + heads, live, 0.0).to(tl.float32)
    tl.store(entries + 2 * KEY_BLOCK + VALUE_DIM, decay, live)
    tl.store(entries + 2 * KEY_BLOCK + VALUE_DIM + 1, activate(write, "sigmoid"), live)


@_with_states
def _advance_delta(
    prepared,
    out,
    pool,
    table,
    page_count,
    first_line,
    COLUMNS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    ENTRY: tl.constexpr,
    LAYERS: tl.constexpr,
    SHARE: tl.constexpr,
):
    table += tl.load(table)
    if tl.program_id(0) >= tl.load(table):
        return
    task = table + 1 + tl.program_id(0) * _PASS_FIELDS
    head = tl.program_id(1)
    columns = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    # As tall as the tile, so that each warp loads keys for itself and does not wait for the others.
    dims = tl.broadcast_to(tl.arange(0, KEY_BLOCK)[None, :], (COLUMNS, KEY_BLOCK))
    live = columns < VALUE_DIM
    cells = live[:, None] & (dims < KEY_DIM)
    floats = first_line * _LINE + ((head * VALUE_DIM + columns) * KEY_DIM)[:, None] + dims

    source = tl.load(task + 1)
    stored = _where_not_negative(cells, source)
    state = tl.load(_places(pool, table + source, page_count, floats, stored, LAYERS, SHARE), stored, 0.0)
    tl.debug_barrier()  # warps share the cells of a small tile, and one may save them before another has read
    first_row = tl.load(task).to(tl.int64)
    first_stop = tl.load(task + 2)
    for stop in range(first_stop, tl.load(task + 3), 2):
        # Loaded again, since Triton 3.7 drops a carried value that only bounds an inner loop.
        done = tl.load(table + stop - 2, stop > first_stop, 0)
        for token in range(done, tl.load(table + stop)):
            index = (first_row + token) * HEADS + head
            entry = prepared + index * ENTRY
            key = tl.load(entry + dims)
            query = tl.load(entry + KEY_BLOCK + dims)
            value = tl.load(entry + 2 * KEY_BLOCK + columns, live, 0.0)
            write = tl.load(entry + 2 * KEY_BLOCK + VALUE_DIM + 1)
            state *= tl.load(entry + 2 * KEY_BLOCK + VALUE_DIM)
            state += ((value - tl.sum(state * key, 1)) * write)[:, None] * key
            tl.store(out + index * VALUE_DIM + columns, tl.sum(state * query, 1), live)
        target = tl.load(table + stop + 1)
        saved = _where_not_negative(cells, target)
        tl.store(_places(pool, table + target, page_count, floats, saved, LAYERS, SHARE), state, saved)


def convolve(
    device: Device, states: States, owners: Tensor, layer: ConvolutionLayer, x: Tensor, out: Tensor
) -> None:
    """Only reads the states, so its rows run side by side. `owners` has each row's pass."""
    device.launch(
        _convolve,
        (len(x), triton.cdiv(layer.width, _BLOCK.value)),
        x,
        out,
        layer.taps,
        layer.bias,
        owners,
        TAPS=len(layer.taps),
        ACTIVATION=layer.activation or "none",
        **_history(layer, x),
        **_state_of(layer, states),
    )


def save_inputs(device: Device, states: States, layer: ConvolutionLayer, x: Tensor) -> None:
    """Advances a convolution's states, and writes their snapshots."""
    device.launch(
        _save_inputs,
        (states.most_passes, triton.cdiv(layer.width, _BLOCK.value)),
        x,
        HEIGHT=triton.next_power_of_2(layer.depth),
        **_history(layer, x),
        **_state_of(layer, states),
    )


def prepare_delta(device: Device, layer: DeltaLayer, *inputs: Tensor) -> Tensor:
    """From a `DeltaRule`'s inputs, each row's entry for each head: key, query, value, decay and write."""
    rows = len(inputs[0])
    out = device.floats(rows, layer.kept_width)
    device.launch(
        _prepare_delta,
        (rows, triton.cdiv(layer.heads, _HEADS.value)),
        *inputs,
        out,
        layer.key_heads,
        layer.rates,
        layer.decay_bias,
        layer.key_dim**-0.5,
        *(x.stride(0) for x in inputs),
        VALUE_BLOCK=triton.next_power_of_2(layer.value_dim),
        **_entries(layer),
    )
    return out


def advance_delta(device: Device, states: States, layer: DeltaLayer, prepared: Tensor, out: Tensor) -> None:
    """A head's state lies column by column. No sum crosses columns, so programs split them."""
    columns = min(max(_TILE_FLOATS // layer.key_block, 1), triton.next_power_of_2(layer.value_dim))
    device.launch(
        _advance_delta,
        (states.most_passes, layer.heads, triton.cdiv(layer.value_dim, columns)),
        prepared,
        out,
        COLUMNS=columns,
        **_entries(layer),
        **_state_of(layer, states),
    )


def replay(device: Device, states: States, layer: RecurrentLayer, kept: Tensor) -> None:
    """Advances states over rows that the layer has kept."""
    if isinstance(layer, ConvolutionLayer):
        save_inputs(device, states, layer, kept)
    else:  # nobody reads the results, but a kernel without them might order its sums otherwise
        advance_delta(device, states, layer, kept, device.floats(len(kept), layer.width))


def _history(layer: ConvolutionLayer, x: Tensor) -> dict[str, int]:
    return {"WIDTH": layer.width, "STRIDE": x.stride(0), "DEPTH": layer.depth}


def _entries(layer: DeltaLayer) -> dict[str, int]:
    sizes = {"HEADS": layer.heads, "KEY_DIM": layer.key_dim, "VALUE_DIM": layer.value_dim}
    return sizes | {"KEY_BLOCK": layer.key_block, "ENTRY": layer.kept_width // layer.heads}


def _state_of(layer: RecurrentLayer, states: States) -> dict[str, Any]:
    layers, page_count, share = states.pages.shape
    places = {"pool": states.pages, "table": states.table, "page_count": page_count}
    return places | {"first_line": layer.first_line, "LAYERS": layers, "SHARE": share}
