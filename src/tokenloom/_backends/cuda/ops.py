"""What each op launches in a step."""

from tokenloom._backends.cuda.adapters import deltas_of
from tokenloom._backends.cuda.gathering import Split
from tokenloom._backends.cuda.kernels import recurrent
from tokenloom._backends.cuda.kernels.attention import attend
from tokenloom._backends.cuda.kernels.mixture import add_choices, route
from tokenloom._backends.cuda.kernels.product import product
from tokenloom._backends.cuda.kernels.rope import rotate_and_store
from tokenloom._backends.cuda.kernels.rows import clear_rows, copy_rows, look_up, multiply_rows
from tokenloom._backends.cuda.program import Part, Step, Value
from tokenloom._backends.cuda.weights import AttentionLayer, ConvolutionLayer, DeltaLayer, Gains, Matrix
from tokenloom._graph.ops import Activation


def embed(step: Step, out: Value, *, table: Matrix, scale: float, split: Split | None) -> None:
    tokens = step.table.tokens[: step.table.row_count] if split else step.table.tokens
    look_up(step.device, split.own_indices(tokens) if split else tokens, table, step[out], scale)
    if split:
        step.values[out] = split.from_owners(tokens, step[out])
    if step.embeds is not None:
        rows, targets = step.embeds
        copy_rows(step.device, rows, step[out], targets=targets)


def supply(step: Step, out: Value) -> None:
    if step.supplied is None:
        clear_rows(step.device, step[out])
    else:
        step.values[out] = step.supplied


def add_lookup(step: Step, total: Value, *, table: Matrix, by: str) -> None:
    indices = step.table.positions if by == "position" else step.table.segments
    look_up(step.device, indices, table, step[total], adds=True)


def copy(
    step: Step, x: Value, out: Value, *, norm: Gains | None, adds: bool = False, column: int = 0
) -> None:
    source, target = step[x], step[out][:, column : column + x.width]
    if norm and norm.width < x.width:  # each head is a row
        source, target = source.view(-1, norm.width), target.view(-1, norm.width)
    copy_rows(step.device, source, target, norm, adds)


def take_columns(step: Step, x: Value, out: Value, *, first: int) -> None:
    copy_rows(step.device, step[x][:, first : first + out.width], step[out])


def multiply(
    step: Step,
    factors: Part,
    out: Value,
    x: Value | None = None,
    *,
    activation: Activation | None,
    adds: bool,
) -> None:
    multiply_rows(step.device, step[x] if x else None, step[factors], step[out], activation, adds)


def gather(step: Step, x: Value, out: Value, *, split: Split, adds: bool) -> None:
    whole = split.gather(step[x])
    if adds or out.is_narrow != x.is_narrow:
        copy_rows(step.device, whole, step[out], adds=adds)
    else:
        step.values[out] = whole


def retain(step: Step, x: Value) -> None:
    copy_rows(step.device, step[x], step.retained, targets=step.table.slots)


def linear(
    step: Step, x: Value, out: Value, *, matrix: Matrix, activation: Activation | None, adds: bool
) -> None:
    rows = step[x]
    if not x.is_narrow:
        rows = step.device.bfloats(*rows.shape)
        copy_rows(step.device, step[x], rows)
    deltas = deltas_of(step.device, step.adapted, matrix, rows)
    product(step.device, rows, matrix, step[out], activation, adds, deltas)


def add_experts(
    step: Step,
    x: Value,
    scores: Value,
    total: Value,
    *,
    gated: Matrix,
    down: Matrix,
    gated_split: Split | None,
    down_split: Split | None,
    chosen: int,
    renormalize: bool,
    adds: bool,
) -> None:
    device, count = step.device, step.table.row_count * chosen
    groups, shares = route(device, step[scores], chosen, renormalize)
    inner, results = device.bfloats(count, gated.width), device.floats(count, down.width)
    product(device, step[x], gated, inner, "silu", groups=groups)
    inner = gated_split.gather(inner) if gated_split else inner
    product(device, inner, down, results, groups=groups._replace(fan=1))
    add_choices(device, step[total], down_split.gather(results) if down_split else results, shares, adds)


def attention(step: Step, qkv: Value, out: Value, *, layer: AttentionLayer, index: int) -> None:
    queries = step.device.bfloats(step.table.row_count, out.width)
    rotate_and_store(step.device, step.table, layer, step[qkv], queries, step.kv[index])
    attend(step.device, step.table, layer.heads, queries, step.kv[index], step[out])


def convolution(step: Step, x: Part, out: Value, *, layer: ConvolutionLayer) -> None:
    recurrent.convolve(step.device, step.states, step.table.owners, layer, step[x], step[out])
    recurrent.save_inputs(step.device, step.states, layer, step[x])
    copy_rows(step.device, step[x], step.kept[layer], targets=step.table.kept_rows)


def delta_rule(step: Step, out: Value, *inputs: Part, layer: DeltaLayer) -> None:
    prepared = recurrent.prepare_delta(step.device, layer, *(step[x] for x in inputs))
    recurrent.advance_delta(step.device, step.states, layer, prepared, step[out])
    copy_rows(step.device, prepared, step.kept[layer], targets=step.table.kept_rows)
