"""A decode worker's side of the split: a thread for each request fetches its pages."""

import contextlib
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from time import monotonic
from typing import Any

from tokenloom._protocol.config import PAGE_TOKENS, EngineConfig
from tokenloom._protocol.disaggregation import pairing_of
from tokenloom._protocol.pairing import Pairing, loopback_address
from tokenloom._protocol.worker import Finish, Submit
from tokenloom._scheduler.sequence import Sequence
from tokenloom._worker.pages.incoming import Buffer, IncomingPages
from tokenloom._worker.pages.pool import Pool
from tokenloom._worker.pages.settings import peer_timeout
from tokenloom._worker.pages.split.channel import Channel
from tokenloom._worker.pages.split.frames import Cancel, End, FrameError, Want

_CONNECT_SECONDS = 5.0
_MAX_CANCELS = 1024  # that wait to be sent; a room that gets none closes by its time limit
_SHORTFALLS = {
    "absent": "its half of the request did not come in time",
    "aborted": "its half of the request was aborted",
    "expired": "it no longer holds the pages",
    "other_model": "its weights, precision or numerics differ",
    "other_prompt": "its prompt, adapter or cache salt differs",
}


class DecodeSide:
    def __init__(self, config: EngineConfig, pool: Pool, buffer: Buffer) -> None:
        self._secret = config.cluster_secret
        self._timeout = peer_timeout(config)
        self._pool = pool
        self._buffer = buffer
        self._pairings: dict[int, Pairing] = {}  # that have not had their pages
        self._started: dict[int, float] = {}
        self._interrupted: dict[int, Pairing] = {}  # lost their pages while they waited, and go on alone
        self._cancels = ThreadPoolExecutor(4, "page-cancels")
        self._cancel_slots = threading.Semaphore(_MAX_CANCELS)
        self._last_shortfall: str | None = None
        self._page_count = self._transfers = self._shortfalls = 0
        self._seconds = 0.0

    def submitted(self, request: Submit) -> None:
        pairing = pairing_of(request)
        if pairing is not None and pairing.host is not None:
            self._pairings[request.id] = pairing

    def may_supply(self, sequence: Sequence) -> bool:
        """Even with every page cached, since the prefill worker may refuse the request."""
        return sequence.id in self._pairings

    def start(self, sequence: Sequence, first_page: int) -> IncomingPages:
        pairing, end = self._pairings[sequence.id], sequence.reuse_limit // PAGE_TOKENS
        want = Want(
            pairing.room, self._pool.identity(), sequence.digest(end - 1) if end else b"", first_page, end
        )
        incoming = IncomingPages(self._buffer, self._timeout, is_cached=False, ready=[])
        self._started[sequence.id] = monotonic()
        threading.Thread(
            target=self._fetch, args=(pairing, want, incoming), name="page-fetch", daemon=True
        ).start()
        return incoming

    def count(self, page_count: int) -> None:
        self._page_count += page_count

    def finished(self, sequence_id: int, shortfall: str | None) -> None:
        pairing = self._pairings.pop(sequence_id)
        self._transfers += 1
        self._seconds += monotonic() - self._started.pop(sequence_id)
        self._shortfalls += shortfall is not None
        if shortfall is not None and shortfall != self._last_shortfall:
            peer = f"the prefill worker at {pairing.host!r}, port {pairing.port}"
            print(
                f"A prompt is computed here instead of by {peer}: {shortfall}.", file=sys.stderr, flush=True
            )
            self._last_shortfall = shortfall

    def interrupted(self, sequence_id: int) -> None:
        del self._started[sequence_id]
        self._interrupted[sequence_id] = self._pairings.pop(sequence_id)

    def ended(self, sequence_id: int, finish: Finish) -> None:
        pairing = self._pairings.pop(sequence_id, None) or self._interrupted.pop(sequence_id, None)
        if pairing is not None and finish.type == "abort" and self._cancel_slots.acquire(blocking=False):
            self._cancels.submit(self._cancel, pairing).add_done_callback(
                lambda _: self._cancel_slots.release()
            )

    def load(self) -> dict[str, Any]:
        return {
            "mode": "decode",
            "decode_prealloc_queue_reqs": len(self._pairings) - len(self._started),
            "decode_transfer_queue_reqs": len(self._started),
            "kv_transfer_speed_gb_s": self._page_count * self._pool.page_bytes / 1e9 / (self._seconds or 1),
            "kv_transfer_latency_ms": 1000 * self._seconds / max(self._transfers, 1),
            "transferred_tokens": self._page_count * PAGE_TOKENS,
            "recomputed_reqs": self._shortfalls,
        }

    def _fetch(self, pairing: Pairing, want: Want, incoming: IncomingPages) -> None:
        try:
            with contextlib.closing(self._connect(pairing)) as channel:
                incoming.interrupt = channel.interrupt
                if not incoming.is_cancelled:
                    self._receive(channel, want, incoming)
        except (OSError, FrameError) as error:
            incoming.shortfall = str(error)
        finally:
            incoming.close()

    def _receive(self, channel: Channel, want: Want, incoming: IncomingPages) -> None:
        channel.timeout = self._timeout
        channel.send(want)
        missing = [self._pool.page_bytes] * (want.end_page - want.first_page)  # their sizes, the last first
        has_state = bool(missing and self._pool.state_bytes)
        missing[:0] = [self._pool.state_bytes] if has_state else []
        while isinstance(item := channel.receive(missing[-1] if missing else None), memoryview):
            missing.pop()
            if has_state and not missing:
                incoming.state = item
            elif not incoming.put(item):
                return
        if not isinstance(item, End):
            raise FrameError("it sent a message out of turn")
        if item.refusal is not None:
            message = f"The prefill worker refused the request: {item.refusal}"
            incoming.refusal = Finish("abort", message=message, status=item.status)
        elif missing:
            incoming.shortfall = _SHORTFALLS[item.shortfall or "expired"]

    def _cancel(self, pairing: Pairing) -> None:
        with contextlib.suppress(OSError, FrameError), contextlib.closing(self._connect(pairing)) as channel:
            channel.send(Cancel(pairing.room))

    def _connect(self, pairing: Pairing) -> Channel:
        channel, replicas = self._greet(pairing.host or "", pairing.port + (pairing.replica or 0))
        if pairing.replica is None and (replica := pairing.room % replicas):
            channel.close()
            channel, _ = self._greet(pairing.host or "", pairing.port + replica)
        return channel

    def _greet(self, host: str, port: int) -> tuple[Channel, int]:
        address = loopback_address(host) or (host.strip("[]") if self._secret else None)
        if not address or port > 65535:
            raise FrameError("its address is not allowed")
        timeout = min(self._timeout, _CONNECT_SECONDS)
        try:
            channel = Channel(socket.create_connection((address, port), timeout), timeout)
        except ValueError:  # which the resolver raises for some names
            raise FrameError("its address is not valid") from None
        try:
            return channel, channel.greet_server(self._secret)
        except BaseException:
            channel.close()
            raise
