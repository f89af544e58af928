"""A place for a worker, which outlasts each worker that fills it."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:  # replicas are made before their workers load
    from tokenloom._cluster.link import Link
    from tokenloom._cluster.sequence import Stream
    from tokenloom._cluster.worker import Worker
    from tokenloom._protocol.config import EngineConfig
    from tokenloom._protocol.placement import Placement
    from tokenloom._protocol.worker import Ready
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
        self.failed_starts = 0  # since it last served
        self.streams: dict[int, Stream] = {}
        self.prompt_tokens = 0  # of its streams
        self.unread_tokens = 0  # of the same, before their first outputs and less the expected cache hits

    @property
    def serves(self) -> bool:
        return self.outage is None

    def send(self, frame: bytes) -> None:
        if self.link is not None:
            self.link.send(frame)

    def add(self, stream: Stream) -> None:
        stream.replica = self.index
        self.streams[stream.id] = stream
        self.prompt_tokens += len(stream.submit.prompt)
        self.unread_tokens += stream.unread_tokens

    def note_read(self, stream: Stream) -> None:
        self.unread_tokens -= stream.unread_tokens
        stream.unread_tokens = 0

    def remove(self, stream: Stream) -> None:
        stream.replica = None
        del self.streams[stream.id]
        self.prompt_tokens -= len(stream.submit.prompt)
        self.note_read(stream)

    def unlink(self) -> None:
        link, self.link = self.link, None
        if link is not None:
            link.close()
