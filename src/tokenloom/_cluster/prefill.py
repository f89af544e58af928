"""The replica that reads prompts for the others, under `--disaggregation-mode both`."""

from collections.abc import Iterable

from tokenloom._cluster.link import encode
from tokenloom._cluster.replica import Replica
from tokenloom._protocol.disaggregation import pair
from tokenloom._protocol.worker import Abort, Output, Submit


class PrefillReplica:
    """Nothing depends on its outputs: a decode worker computes whatever does not reach it."""

    def __init__(self, replica: Replica) -> None:
        self.replica = replica
        self.running: set[int] = set()

    def share(self, submit: Submit) -> Submit:
        """Starts the reading of the prompt, and returns what the decode worker is to be sent."""
        port = self.replica.info.bootstrap_port
        if not self.replica.serves or port is None:
            return submit
        prefill_leg, decode_leg = pair(submit, port)
        if prefill_leg is not None:
            self.running.add(submit.id)
            self.replica.send(encode(prefill_leg))
            self.replica.watchdog.expect()
        return decode_leg

    def abort(self, ids: Iterable[int]) -> None:
        if running := self.running.intersection(ids):
            self.replica.send(encode(Abort(list(running))))

    def record(self, outputs: list[Output]) -> None:
        self.running.difference_update([output.id for output in outputs if output.finish is not None])
