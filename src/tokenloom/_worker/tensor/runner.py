"""A model on all shards, as one `Runner`."""

from collections.abc import Callable, Mapping, Sequence
from typing import cast

import numpy as np
from numpy.typing import NDArray

from tokenloom._backends.logprobs import LogprobQuery, Logprobs, ScoringRunner
from tokenloom._backends.runner import Draw, Floats, LowRank, QueueingRunner, Runner, Span
from tokenloom._backends.shards import ShardedBackend
from tokenloom._graph.sharding import ShardWeight
from tokenloom._protocol.cache_groups import Group
from tokenloom._worker.tensor.followers import Followers


class LeadingRunner:
    """Tells the followers each call before it makes it. They meet in the gathers, and rarely answer."""

    def __init__(self, own: Runner, backend: ShardedBackend, followers: Followers, number: int) -> None:
        self._own, self._followers, self._number = own, followers, number
        self._named, self._layouts = backend.named, backend.layouts
        # Shard 0 has the final states and the logits whole.
        self.hidden_states, self.raw_states = own.hidden_states, own.raw_states
        self.sample, self.log_normalizers, self.retained = own.sample, own.log_normalizers, own.retained
        self.take_timings, self.stop_timings = own.take_timings, own.stop_timings

    def forward(self, spans: Sequence[Span], outputs: list[int]) -> None:
        self._followers.tell(self._number, "forward", spans, outputs)
        self._own.forward(spans, outputs)

    def accept(self, rows: Sequence[tuple[int, int]]) -> None:
        self._own.accept(rows)
        self._followers.tell(self._number, "accept", rows)

    def logits(self, first: int, count: int) -> Floats:
        self._followers.tell(self._number, "logits", first, count)
        return self._own.logits(first, count)

    def launch_scored(
        self,
        spans: Sequence[Span],
        outputs: list[int],
        draws: Sequence[Draw],
        queries: Sequence[LogprobQuery],
    ) -> Callable[[], tuple[list[int], list[Logprobs]]]:
        """Every shard draws the same tokens, and so can feed them to its next launch."""
        self._followers.tell(self._number, "launch", spans, outputs, draws)
        return cast(ScoringRunner, self._own).launch_scored(spans, outputs, draws, queries)

    def take_kv(self) -> None:
        self._followers.tell(self._number, "take_kv")
        cast(QueueingRunner, self._own).take_kv()

    def release_kv(self) -> None:
        self._followers.tell(self._number, "release_kv")
        self._own.release_kv()

    def copy_page(self, source: int, target: int) -> None:
        self._followers.tell(self._number, "copy_page", source, target)
        self._own.copy_page(source, target)

    def read_pages(self, pages: list[int], group: Group = "full") -> NDArray[np.uint8]:
        """The very bytes that one shard would give."""
        own = self._own.read_pages(pages, group)
        self._followers.tell(self._number, "read_pages", pages, group, wants_answer=True)
        return self._layouts[group].join([own, *self._followers.answers()])

    def write_pages(self, pages: list[int], rows: NDArray[np.uint8], group: Group = "full") -> None:
        if rows.shape[1:] != (self._layouts[group].row_bytes,):
            raise ValueError("the rows do not have the size of the pages")
        own, *others = self._layouts[group].split(rows)
        self._own.write_pages(pages, own, group)
        self._followers.tell_each(self._number, "write_pages", [(pages, share, group) for share in others])

    def adapter_targets(self) -> Mapping[str, tuple[int, int]]:
        targets = self._own.adapter_targets()
        return {name: (self._named[name].whole.shape[0], inputs) for name, (_, inputs) in targets.items()}

    def add_adapter(self, number: int, deltas: Mapping[str, LowRank]) -> None:
        self._own.add_adapter(number, own_deltas(self._named, deltas))
        self._followers.tell(self._number, "add_adapter", number, dict(deltas))

    def remove_adapter(self, number: int) -> None:
        self._own.remove_adapter(number)
        self._followers.tell(self._number, "remove_adapter", number)


def own_deltas(weights: Mapping[str, ShardWeight], deltas: Mapping[str, LowRank]) -> dict[str, LowRank]:
    return {name: LowRank(down, weights[name].pick(up)) for name, (down, up) in deltas.items()}
