"""One data-parallel copy of the engine. When its worker dies, the replica stays and gets a new one."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:  # replicas are made before their workers load
    from tokenloom._cluster.link import Link
    from tokenloom._cluster.sequence import TrackedSequence
    from tokenloom._cluster.worker import Worker
    from tokenloom._protocol.config import EngineConfig
    from tokenloom._protocol.placement import Placement
    from tokenloom._protocol.worker import Ready, Submit
    from tokenloom._watchdog import Watchdog


class Replica:
    info: Ready  # of its latest worker
    watchdog: Watchdog

    def __init__(self, config: EngineConfig, placement: Placement, worker: Worker) -> None:
        self.index = placement.replica
        self.config = config
        self.placement = placement
        self.worker = worker
        self.link: Link | None = None
        self.outage: str | None = None  # why it does not serve
        self.failed_starts = 0  # the number since it last served
        self.sequences: dict[int, TrackedSequence] = {}
        self.prompt_tokens = 0  # in the prompts of its sequences
        self.unread_tokens = 0  # the part of those that is yet to be read, less the expected cache hits

    @property
    def serves(self) -> bool:
        return self.outage is None

    def send(self, frame: bytes) -> None:
        if self.link is not None:
            self.link.send(frame)

    def without_repeats(self, submit: Submit) -> Submit:
        """The result must be the next `Submit` that is sent."""
        return submit if self.link is None else self.link.repeats.leave_out(submit)

    def add(self, sequence: TrackedSequence) -> None:
        sequence.replica = self.index
        self.sequences[sequence.id] = sequence
        self.prompt_tokens += len(sequence.submit.prompt)
        self.unread_tokens += sequence.unread_tokens

    def note_read(self, sequence: TrackedSequence) -> None:
        self.unread_tokens -= sequence.unread_tokens
        sequence.unread_tokens = 0

    def remove(self, sequence: TrackedSequence) -> None:
        sequence.replica = None
        del self.sequences[sequence.id]
        self.prompt_tokens -= len(sequence.submit.prompt)
        self.note_read(sequence)

    def unlink(self) -> None:
        link, self.link = self.link, None
        if link is not None:
            link.close()
