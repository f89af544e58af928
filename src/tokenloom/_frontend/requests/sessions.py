"""Sessions remember the tokens of earlier turns. Their KV is in the prefix cache, so they pin no page."""

import os
import time
from array import array
from collections.abc import Callable

from tokenloom._frontend.requests import limits
from tokenloom._frontend.requests.checks import check_name
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.generation import SessionParams


class _Turn:
    __slots__ = ("parent", "prompt_tokens", "tokens")

    def __init__(self, parent: str | None, prompt: list[int], reply: list[int]) -> None:
        self.parent = parent
        self.prompt_tokens = len(prompt)
        self.tokens = array("i", prompt + reply)


class Session:
    """Only a finished turn is recorded, so one that is dropped or fails changes nothing."""

    def __init__(
        self, timeout: float, streaming: bool, clock: Callable[[], float], on_growth: Callable[[], None]
    ) -> None:
        self.held_tokens = 0
        self._on_growth = on_growth
        self._timeout = timeout
        self._streaming = streaming
        self._clock = clock
        self._last_used = clock()
        self._turns: dict[str, _Turn] = {}  # by rid, oldest first

    @property
    def expired(self) -> bool:
        return self._clock() - self._last_used > self._timeout

    def history(self, params: SessionParams) -> tuple[str | None, list[int]]:
        """The turn that a request continues, and the tokens that go before the request's own."""
        self._last_used = self._clock()
        if params.offset is not None and params.offset < 0:
            raise RequestError(f"offset must be at least 0, not {params.offset}.", param="session_params")
        parent = params.rid
        if parent is None and self._streaming and not params.replace:
            parent = next(reversed(self._turns), None)
        if parent is None:
            return None, []
        turn = self._turns.get(parent)
        if turn is None:
            message = f"Session {params.id!r} has no finished request {parent[:80]!r}."
            raise RequestError(message, param="session_params")
        length = turn.prompt_tokens if params.drop_previous_output else len(turn.tokens)
        return parent, turn.tokens[: min(length, params.offset or length)].tolist()

    def record(
        self, rid: str, reply: list[int], *, parent: str | None, replace: bool, prompt: list[int]
    ) -> None:
        self._last_used = self._clock()
        if replace:
            self._forget_after(parent)
        self._turns.pop(rid, None)
        self._turns[rid] = _Turn(parent, prompt, reply)
        self.held_tokens = sum(len(turn.tokens) for turn in self._turns.values())
        while len(self._turns) > (
            1 if self.held_tokens > limits.MAX_SESSION_TOKENS else limits.MAX_SESSION_TURNS
        ):
            self.forget_oldest()
        self._on_growth()

    def forget_oldest(self) -> None:
        self.held_tokens -= len(self._turns.pop(next(iter(self._turns))).tokens)

    def _forget_after(self, ancestor: str | None) -> None:
        forgotten = {ancestor}
        for rid, turn in list(self._turns.items()):
            if ancestor is None or turn.parent in forgotten:
                forgotten.add(rid)
                del self._turns[rid]


class Sessions:
    """Those of one caller. Expiry is checked on use, so an idle server runs no timer."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._open: dict[str, Session] = {}

    def open(self, session_id: str | None, timeout: float | None, streaming: bool) -> str:
        check_name(session_id, "session_id")
        if timeout is not None and not 0 < timeout <= limits.MAX_SESSION_TIMEOUT:
            rule = f"above 0 and at most {limits.MAX_SESSION_TIMEOUT:.0f} seconds"
            raise RequestError(f"timeout must be {rule}, not {timeout}.", param="timeout")
        if session_id in self._open or len(self._open) >= limits.MAX_SESSIONS:
            self._open = {id: session for id, session in self._open.items() if not session.expired}
        if session_id in self._open:
            raise RequestError(f"Session {session_id!r} is already open.", param="session_id")
        if len(self._open) >= limits.MAX_SESSIONS:
            raise RequestError(f"{limits.MAX_SESSIONS} sessions are open, which is the limit.", status=429)
        session_id = session_id or os.urandom(16).hex()
        self._open[session_id] = Session(
            timeout or limits.DEFAULT_SESSION_TIMEOUT, streaming, self._clock, self._trim
        )
        return session_id

    def close(self, session_id: str) -> None:
        self._open.pop(session_id, None)

    def find(self, session_id: str) -> Session:
        session = self._open.get(session_id)
        if session is None or session.expired:
            self.close(session_id)
            message = (
                f"Session {session_id[:80]!r} does not exist: it was never opened, is closed or has expired."
            )
            raise RequestError(message, param="session_params")
        return session

    def _trim(self) -> None:
        sessions = self._open.values()
        while sum([session.held_tokens for session in sessions]) > limits.MAX_CALLER_SESSION_TOKENS:
            largest = max(sessions, key=lambda session: session.held_tokens)
            half = largest.held_tokens // 2
            while largest.held_tokens > half:
                largest.forget_oldest()
