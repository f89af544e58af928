"""What a worker has produced, for its load."""

from math import exp

from tokenloom._protocol.worker import Output

_FADE_SECONDS = 1.0  # of the order at which routers poll


class Throughput:
    """The rate fades between steps, so it needs no timer to fall to nothing."""

    def __init__(self) -> None:
        self._tokens = 0.0
        self._counted_at = 0.0
        self._checks = self._drafted = self._accepted = 0

    def add(self, outputs: list[Output], now: float) -> None:
        tokens = self._tokens * exp((self._counted_at - now) / _FADE_SECONDS)
        for output in outputs:
            tokens += len(output.tokens)
            if drafts := output.drafts:
                self._checks += drafts.steps
                self._drafted += drafts.drafted
                self._accepted += drafts.accepted
        self._tokens, self._counted_at = tokens, now

    def tokens_per_second(self, now: float) -> float:
        return round(self._tokens * exp((self._counted_at - now) / _FADE_SECONDS) / _FADE_SECONDS, 2)

    def speculation(self) -> dict[str, float]:
        return {
            "accept_length": 1 + self._accepted / max(self._checks, 1),
            "accept_rate": self._accepted / max(self._drafted, 1),
        }
