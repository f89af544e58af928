"""What a back end offers whose logits lie on a device, so that a logprob does not cost a copy of its row."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from tokenloom._backends.runner import Draw, QueueingRunner, Span


class LogprobQuery(NamedTuple):
    row: int
    temperature: float  # 1 gives raw logprobs
    top: int
    token_ids: list[int]


class Logprobs(NamedTuple):
    """Of the picked token, the likeliest `top` and the `token_ids`. A row that is not finite has NaN."""

    tokens: list[int]
    values: list[float]


class ScorableLogits(Protocol):
    def logprobs(self, queries: Sequence[LogprobQuery], tokens: Sequence[int]) -> list[Logprobs]: ...


class ScoringRunner(QueueingRunner, Protocol):
    def launch_scored(
        self,
        spans: Sequence[Span],
        outputs: list[int],
        draws: Sequence[Draw],
        queries: Sequence[LogprobQuery],
    ) -> Callable[[], tuple[list[int], list[Logprobs]]]:
        """As `launch`, with the logprobs of some picks. The queries are in the order of their rows."""
