"""A model as a list of ops."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from tokenloom._graph.ops import Norm, Op
from tokenloom._graph.weights import Weight


@dataclass(frozen=True, eq=False)
class Graph:
    """A graph without `Embed` counts its spans' tokens and does not read them."""

    final: Op  # what `Runner.raw_states` gives
    norm: Norm | None = None  # of `final`, for `Runner.hidden_states` and the logits
    output: Weight | None = None  # may be the very object that `Embed` has; with none there are no logits
    retain: Op | None = None  # a `Retain`
    logit_scale: float = 1.0
    logit_cap: float | None = None  # the scaled logits become cap * tanh(logit / cap)
    frees_windows: bool = False  # whether a back end may give windowed layers a cache group of their own

    @cached_property
    def ops(self) -> list[Op]:
        """Each op after its inputs, which come in the order of its fields."""
        ordered: dict[Op, None] = {}
        # What is retained comes as early as it can, since later ops may run on fewer rows.
        pending = [self.final, self.retain] if self.retain else [self.final]
        while pending:
            if missing := [x for x in pending[-1].inputs() if x not in ordered]:
                pending.append(missing[0])
            else:
                ordered[pending.pop()] = None
        return list(ordered)

    @cached_property
    def readers(self) -> dict[Op, list[Op | None]]:
        """Of each op, in order. None stands for the graph's caller, who reads `final`."""
        readers: dict[Op, list[Op | None]] = defaultdict(list)
        for op in self.ops:
            for x in op.inputs():
                readers[x].append(op)
        readers[self.final].append(None)
        return readers

    def rewrite(self, rule: Callable[[Op, Callable[[Op], Op]], Op]) -> Self:
        """`rule` is given each op in order, and a function that gives what an earlier op became."""
        rewritten: dict[Op, Op] = {}
        for op in self.ops:
            rewritten[op] = rule(op, rewritten.__getitem__)
        return replace(self, final=rewritten[self.final], retain=self.retain and rewritten[self.retain])
