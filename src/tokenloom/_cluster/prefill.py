"""The rank that reads prompts for the others, under `--disaggregation-mode both`."""

from collections.abc import Iterable

from tokenloom._cluster.link import encode
from tokenloom._cluster.rank import Rank
from tokenloom._protocol.disaggregation import pair
from tokenloom._protocol.worker import Abort, Output, Submit


class PrefillRank:
    """Nothing depends on its outputs: a decode worker computes whatever does not reach it."""

    def __init__(self, rank: Rank) -> None:
        self.rank = rank
        self.running: set[int] = set()

    def share(self, submit: Submit) -> Submit:
        """Starts the reading of the prompt, and returns what the decode worker is to be sent."""
        port = self.rank.info.bootstrap_port
        if not self.rank.serves or port is None:
            return submit
        prefill_leg, decode_leg = pair(submit, port)
        if prefill_leg is not None:
            self.running.add(submit.id)
            self.rank.send(encode(prefill_leg))
            self.rank.watchdog.expect()
        return decode_leg

    def abort(self, ids: Iterable[int]) -> None:
        if running := self.running.intersection(ids):
            self.rank.send(encode(Abort(list(running))))

    def record(self, outputs: list[Output]) -> None:
        self.running.difference_update([output.id for output in outputs if output.finish is not None])
