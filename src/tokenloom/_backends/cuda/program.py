"""A model as a flat list of kernel launches."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from torch import Tensor

from tokenloom._backends.cuda.adapters import AdaptedRows
from tokenloom._backends.cuda.device import Device
from tokenloom._backends.cuda.gathering import Split
from tokenloom._backends.cuda.states import States
from tokenloom._backends.cuda.step import StepTable
from tokenloom._backends.cuda.weights import Gains, Matrix, RecurrentLayer
from tokenloom._graph.fusion import Heads
from tokenloom._graph.ops import Supplied


@dataclass(eq=False)
class Value:
    width: int
    is_narrow: bool = False  # bfloat16, which suits what is only ever multiplied


class Part(NamedTuple):
    """Some of a value's columns, for a kernel that reads them where they lie."""

    value: Value
    columns: slice


@dataclass
class Step:
    """What the ops of one step work on. Indexing gives a value's rows, and allocates them at first."""

    device: Device
    table: StepTable
    kv: Sequence[Tensor]  # by layer
    retained: Tensor
    states: States
    kept: Mapping[RecurrentLayer, Tensor]  # each layer's inputs for the drafted rows
    adapted: Sequence[AdaptedRows] = ()
    embeds: tuple[Tensor, Tensor] | None = None  # rows, and which of the step's they replace
    supplied: Tensor | None = None
    values: dict[Value, Tensor] = field(default_factory=dict)

    def __getitem__(self, value: Value | Part) -> Tensor:
        if isinstance(value, Part):
            return self[value.value][:, value.columns]
        if value not in self.values:
            allocate = self.device.bfloats if value.is_narrow else self.device.floats
            self.values[value] = allocate(self.table.row_count, value.width)
        return self.values[value]


@dataclass(frozen=True)
class Launch:
    name: str
    run: Callable[[Step], None]
    values: tuple[Value, ...]  # all that it reads or writes


Watch = Callable[[str, Callable[[], None]], None]
"""Is given each op's name and a function that launches it, and calls the function."""


@dataclass
class Program:
    launches: list[Launch] = field(default_factory=list)
    adaptable: list[Matrix] = field(default_factory=list)
    heads: Heads | None = None  # the first layer's
    layer_count: int = 0
    recurrent: list[RecurrentLayer] = field(default_factory=list)
    state_pages: int = 0
    token_count: int | None = None  # of the embeddings
    supplied: Supplied | None = None
    retained_width: int = 0
    final: Value = field(init=False)
    final_norm: Gains | None = None
    output: Matrix | None = None
    output_split: Split | None = None

    @property
    def keeps_kv(self) -> bool:
        return self.heads is not None and self.heads.causal

    def run(self, step: Step, watch: Watch | None = None) -> Tensor:
        """Returns the final rows. Every other value is freed after its last use."""
        last_use = {value: launch for launch in self.launches for value in launch.values}
        for launch in self.launches:
            if watch is None:
                launch.run(step)
            else:
                watch(launch.name, partial(launch.run, step))
            for value in launch.values:
                if last_use[value] is launch and value is not self.final:
                    step.values.pop(value, None)
        return step[self.final]
