import enum
from collections.abc import Callable, Sequence
from typing import overload

import numpy as np
from numpy.typing import NDArray

from tokenloom._backends.runner import Draw, Span
from tokenloom._graph.weights import Floats
from tokenloom._protocol import cache_groups

PAGE_TOKENS: int

def usable_isas() -> list[str]: ...
def limit_threads(count: int, /) -> None: ...
def head_page_bytes(dim: int, format: KvFormat, /) -> int: ...
def pages_holding(pieces: Sequence[int], page_bytes: int, /) -> int: ...

class KvFormat(enum.Enum):
    bfloat16 = 0
    int8 = 1

class Dtype(enum.Enum):
    f32 = 0
    f16 = 1
    bf16 = 2

class Format(enum.Enum):
    f32 = 0
    f16 = 1
    bf16 = 2
    bf12 = 3
    int8 = 4
    int4 = 5
    fp8 = 6
    q4_0 = 7
    q4_1 = 8
    q5_0 = 9
    q5_1 = 10
    mxfp4 = 11
    q2_k = 12
    q3_k = 13
    q4_k = 14
    q5_k = 15
    q6_k = 16
    grouped4 = 17
    grouped4_fine = 18
    q8_0 = 19
    iq4_nl = 20
    iq4_xs = 21
    grouped8 = 22
    grouped8_fine = 23

class Device:
    isa: str
    threads: int
    row_block_bytes: int
    def __init__(
        self, threads: int, isa: str = "", cpus: Sequence[Sequence[int]] = (), nodes: Sequence[int] = ()
    ) -> None: ...
    def sample(self, logits: Floats, draws: Sequence[Draw], /) -> list[int]: ...
    def log_normalizers(self, logits: Floats, rows: list[int], /) -> list[float]: ...
    def measure(self, rows: NDArray[np.uint8], dtype: Dtype, gains: Floats, /) -> tuple[Floats, Floats]: ...
    def read_rate(self, memory: NDArray[np.uint8], prefetch_distance: int, /) -> float: ...
    def multiply_rate(self, format: Format, /) -> float: ...
    def job_seconds(self) -> float: ...
    def simulate(self, threads: int, job_seconds: float, /) -> None: ...
    def repeat_simulation(self) -> None: ...
    def now(self) -> float: ...

class Matrix:
    format: Format
    outputs: int
    width: int
    bytes: NDArray[np.uint8]
    stored_bytes: int
    @overload
    def __init__(self, device: Device, format: Format, outputs: int, width: int, gated: bool, /) -> None: ...
    @overload
    def __init__(
        self,
        device: Device,
        format: Format,
        outputs: int,
        width: int,
        gated: bool,
        group: int,
        scale: Dtype,
        order: NDArray[np.int32],
        /,
    ) -> None: ...
    @overload
    def __init__(self, sections: list[Matrix], gated: bool, /) -> None: ...
    def pack_coded(
        self, parts: list[NDArray[np.uint8]], on_rows: Callable[[int], None] | None = None
    ) -> bool: ...
    def pack(self, parts: list[NDArray[np.uint8]], dtype: Dtype, gains: Floats, /) -> None: ...

class Table:
    def __init__(
        self,
        device: Device,
        rows: NDArray[np.uint8],
        dtype: Dtype,
        on_rows: Callable[[int], None] | None = None,
    ) -> None: ...

class Group:
    def __init__(
        self, shard: int, size: int, memory: NDArray[np.uint8], meeting: float | Callable[[int], None], /
    ) -> None: ...

class Split:
    def __init__(self, group: Group, widths: Sequence[int], /) -> None: ...

class Activation(enum.Enum):
    none = 0
    silu = 1
    gelu = 2
    gelu_tanh = 3
    relu = 4
    tanh = 5
    sigmoid = 6

class ClampedGate:
    def __init__(self, limit: float, sharpness: float, /) -> None: ...

class LookupBy(enum.Enum):
    token = 0
    position = 1
    segment = 2
    id = 3

class RowNorm:
    def __init__(
        self,
        gains: Floats,
        epsilon: float | None = None,
        centered: bool = False,
        shifts: Floats | None = None,
    ) -> None: ...

class Lookup:
    def __init__(
        self,
        source: Matrix | Table,
        gains: Floats,
        by: LookupBy,
        split: Split | None = None,
        adds: bool = True,
    ) -> None: ...

class Linear:
    def __init__(
        self, matrix: Matrix, norm: RowNorm, bias: Floats, adds: bool, activation: Activation | ClampedGate, /
    ) -> None: ...

class Scoring:
    def __init__(
        self, is_sigmoid: bool, choice_bias: Sequence[float], epsilon: float, gains: Sequence[float], /
    ) -> None: ...

class Mixture:
    def __init__(
        self,
        router: Linear,
        ups: list[Linear],
        downs: list[Linear],
        chosen: int,
        renormalize: bool,
        up_split: Split | None = None,
        down_split: Split | None = None,
        scoring: Scoring = ...,
    ) -> None: ...

class Convolution:
    def __init__(self, taps: Floats, bias: Floats, activation: Activation, /) -> None: ...
    @staticmethod
    def pieces(width: int, taps: int, /) -> list[int]: ...

class DeltaRule:
    def __init__(
        self,
        key_heads: int,
        key_dim: int,
        value_dim: int,
        key_head_of: Sequence[int],
        rates: Floats,
        biases: Floats,
        /,
    ) -> None: ...
    @staticmethod
    def pieces(heads: int, key_dim: int, value_dim: int, /) -> list[int]: ...

class Rotary:
    def __init__(self, frequencies: Sequence[float], scale: float, axes: Sequence[int], /) -> None: ...

class Indexer:
    def __init__(self, heads: int, dim: int, block: int, chosen: int, rotary: Rotary, /) -> None: ...
    @staticmethod
    def page_bytes(dim: int, block: int, /) -> int: ...

class LayerHeads:
    def __init__(
        self,
        queries: int,
        keys: int,
        dim: int,
        rotary: Rotary,
        scale: float | None,
        window: int | None,
        query_norm: RowNorm | None,
        key_norm: RowNorm | None,
        distance_bias: Sequence[float],
        reads_layer: int | None,
        sinks: Sequence[float] = ...,
        stored_in: cache_groups.Group = "full",
        mutual: bool = False,
        kv_format: KvFormat = ...,
    ) -> None: ...

class Value:
    def columns(self, first: int, count: int, /) -> Value: ...

class Program:
    def __init__(self, device: Device, /) -> None: ...
    def set_groups(
        self, page_bytes: int, window: int, window_pages: int, state_pages: int, pages: int, /
    ) -> None: ...
    def bound_logits(self, scale: float, cap: float | None) -> None: ...
    def set_attention(self, causal: bool, layers: list[LayerHeads], pages: int, /) -> None: ...
    def add_slot(self, width: int, /) -> Value: ...
    def add_lookup(self, lookup: Lookup, output: Value, /) -> None: ...
    def add_supplied(self, output: Value, optional: bool = False) -> None: ...
    def add_token_ids(self, base: int, output: Value, /) -> None: ...
    def add_call(
        self, name: str, function: Callable[[Floats, Floats], None], input: Value, output: Value, /
    ) -> None: ...
    def add_similarity(self, x: Value, y: Value, output: Value, /) -> None: ...
    def add_select(self, indexer: Indexer, queries: Value, keys: Value, /) -> None: ...
    def add_copy(self, norm: RowNorm, input: Value, output: Value, adds: bool, /) -> None: ...
    def add_linear(self, name: str, linear: Linear, input: Value, output: Value, /) -> None: ...
    def add_mixture(
        self,
        name: str,
        mixture: Mixture,
        input: Value,
        output: Value,
        adds: bool = True,
        routed: Value | None = None,
    ) -> None: ...
    def add_activate(self, activation: Activation, factor: float, input: Value, output: Value, /) -> None: ...
    def add_multiply(
        self,
        norm: RowNorm | None,
        input: Value,
        activation: Activation,
        factors: Value,
        output: Value,
        adds: bool,
    ) -> None: ...
    def add_scale_by_position(self, period: int, gain: float, input: Value, output: Value, /) -> None: ...
    def add_clamp(self, low: float, high: float, input: Value, output: Value, /) -> None: ...
    def add_rotate(self, dim: int, rotary: Rotary, input: Value, output: Value, /) -> None: ...
    def add_convolution(self, convolution: Convolution, input: Value, output: Value, /) -> None: ...
    def add_delta_rule(
        self,
        rule: DeltaRule,
        values: Value,
        queries: Value,
        keys: Value,
        decays: Value,
        writes: Value,
        output: Value,
        /,
    ) -> None: ...
    def add_attention(
        self, layer: int, queries: Value, keys: Value | None, values: Value | None, output: Value
    ) -> None: ...
    def add_retain(self, input: Value, /) -> None: ...
    def add_gather(self, split: Split, input: Value, output: Value, adds: bool, /) -> None: ...
    def set_head(
        self, head: Linear | None, input: Value, norm: RowNorm, split: Split | None = None
    ) -> None: ...
    def add_adapter(self, number: int, parts: Sequence[tuple[int, int, Floats, Floats]], /) -> None: ...
    def remove_adapter(self, number: int) -> None: ...
    def forward(self, spans: Sequence[Span], outputs: list[int]) -> None: ...
    def accept(self, rows: Sequence[tuple[int, int]]) -> None: ...
    def logits(self, first: int, count: int) -> Floats: ...
    def hidden_states(self, first: int, count: int) -> Floats: ...
    def raw_states(self, first: int, count: int) -> Floats: ...
    def retained(self, pages: list[int], start: int, count: int) -> Floats: ...
    def copy_page(self, source: int, target: int) -> None: ...
    def read_pages(self, pages: list[int], group: cache_groups.Group = "full") -> NDArray[np.uint8]: ...
    def write_pages(
        self, pages: list[int], rows: NDArray[np.uint8], group: cache_groups.Group = "full"
    ) -> None: ...
    def release(self) -> None: ...
    def take_timings(self) -> dict[str, float]: ...
    def stop_timings(self) -> None: ...
