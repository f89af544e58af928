"""Finds out which sequence crashed a worker, without failing the others that the worker had.

Each of them writes a few tokens alone on a reserved replica. One that crashes that worker too has failed,
and one that does not goes back among the others.
"""

from collections.abc import Callable

from tokenloom._cluster.replica import Replica
from tokenloom._cluster.sequence import TrackedSequence


class Quarantine:
    def __init__(self, replicas: list[Replica]) -> None:
        self.waiting: dict[int, TrackedSequence] = {}  # by id
        self.reserved: Replica | None = None  # it is given no other sequences
        self._replicas = replicas

    def take_next(self, may_run: Callable[[TrackedSequence], bool]) -> tuple[Replica, TrackedSequence] | None:
        """Returns the oldest sequence that may run, and the reserved replica, if that is idle.

        It also reserves a replica when one is needed, and frees it when the last run has ended.
        """
        reserved = self.reserved
        ready = [id for id, sequence in self.waiting.items() if may_run(sequence)]
        if not ready:
            if reserved is not None and not any(each.is_quarantined for each in reserved.sequences.values()):
                self.reserved = None
            return None
        reserved = self.reserved = reserved or self._choose_replica()
        if reserved is None or reserved.sequences:
            return None
        return reserved, self.waiting.pop(min(ready))

    def _choose_replica(self) -> Replica | None:
        """Prefers an idle replica, then waits for one that is restarting, and only then takes a busy one."""
        serving = [replica for replica in self._replicas if replica.serves]
        quietest = min(serving, key=lambda replica: len(replica.sequences), default=None)
        is_one_restarting = any(not (replica.serves or replica.failed_starts) for replica in self._replicas)
        return None if quietest is None or (quietest.sequences and is_one_restarting) else quietest
