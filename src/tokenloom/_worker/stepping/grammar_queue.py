"""Holds requests while background threads compile their grammars."""

import heapq
import math
import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from time import monotonic
from typing import TYPE_CHECKING

from tokenloom._executor.sampling import remote_matcher
from tokenloom._executor.sampling.grammar_compiler import GrammarCompiler
from tokenloom._executor.sampling.grammar_mask import GrammarMask
from tokenloom._grammars.process import STACK_BYTES, Stopped, as_refusal
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.worker import Grammar, Submit
from tokenloom._worker.stepping.slow_masks import SlowMasks
from tokenloom._worker.wake_timer import WakeTimer

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from llguidance import LLMatcher

MAX_WAIT_SECONDS = 30.0  # for a turn to compile, and for the compiling

_THREADS = 4  # so that a slow grammar does not hold up the quick ones
_TAKING_SECONDS = 0.02  # between two steps: thousands of replies may each need a copy of a matcher
_LEAST_TAKEN = 16  # so that a few replies begin in the same step
_CHECK_SECONDS = 0.1  # between checks for overdue requests, while any wait

_Taken = tuple[Submit, float, GrammarMask | RequestError]  # with its time of submission


@dataclass
class _Compilation:
    """One for each grammar, however many requests wait for it."""

    grammar: Grammar
    requests: dict[int, Submit] = field(default_factory=dict)
    started_at: float = math.inf
    result: "LLMatcher | Stopped | RequestError | None" = None  # stays None if nobody waited

    def __lt__(self, other: "_Compilation") -> bool:
        """Short grammars go first, since slow ones are mostly long."""
        return len(self.grammar.text) < len(other.grammar.text)


class GrammarQueue:
    def __init__(self, compiler: GrammarCompiler, on_compiled: Callable[[], None]) -> None:
        self.held: dict[int, float] = {}  # id to time of submission; delete an entry to cancel it
        self.masks = SlowMasks(compiler, on_compiled)
        self._compiler = compiler
        self._on_compiled = on_compiled
        self._open: dict[Grammar, _Compilation] = {}
        self._unstarted: list[_Compilation] = []  # a heap
        self._unstarted_lock = threading.Lock()
        self._done: deque[_Compilation] = deque()
        self._remote: dict[int, tuple[Submit, GrammarMask]] = {}  # held until their first masks come
        self._timer = WakeTimer(self._on_timer)
        self._is_check_due = False

    def add(self, request: Submit, grammar: Grammar, submitted_at: float) -> None:
        self.held[request.id] = submitted_at
        if compilation := self._open.get(grammar):
            compilation.requests[request.id] = request
            if compilation.result is None:
                self._set_timer()
            return
        compilation = self._open[grammar] = _Compilation(grammar, {request.id: request})
        # Another thread would answer only during the next step, and take a core from it.
        if cached := self._compiler.cached_matcher(grammar):
            compilation.result = cached[0]
            self._done.append(compilation)
        else:
            self._start(compilation)

    @property
    def has_compiled(self) -> bool:
        """Whether `take_compiled` has anything to do. Aborted requests keep their images until then."""
        return bool(self._done or self._remote) or self._is_check_due

    def take_compiled(self, queue_timeout: float | None = None) -> Iterator[_Taken]:
        """A mask has taken its request's reply so far. Also refuses requests that have waited too long."""
        deadline = monotonic() + _TAKING_SECONDS
        while self._done and monotonic() < deadline:
            compilation = self._done.popleft()
            waiting, result = self._waiting_for(compilation), compilation.result
            if result is None and waiting:
                self._start(compilation)
                continue
            for count, request in enumerate(waiting, 1):
                del compilation.requests[request.id]
                if isinstance(result, RequestError):
                    yield request, self.held.pop(request.id), result
                elif result is not None:
                    own = None if isinstance(result, Stopped) else result.deep_copy()
                    yield from self._begin(request, compilation.grammar, own)
                if _LEAST_TAKEN <= count < len(waiting) and monotonic() > deadline:
                    self._done.append(compilation)
                    break
            else:
                del self._open[compilation.grammar]
        if self._done:
            self._on_compiled()
        if self._remote:
            yield from self._take_remote()
        if self._is_check_due:
            self._is_check_due = False
            yield from self._take_overdue(math.inf if queue_timeout is None else queue_timeout)
            if self.held:
                self._set_timer()

    def _waiting_for(self, compilation: _Compilation) -> list[Submit]:
        return [request for request in list(compilation.requests.values()) if request.id in self.held]

    def _begin(self, request: Submit, grammar: Grammar, matcher: "LLMatcher | None") -> Iterator[_Taken]:
        try:
            mask = self.masks.new_mask(request, grammar, matcher)
        except RequestError as error:
            yield request, self.held.pop(request.id), as_refusal(error)
            return
        if mask.is_remote:
            self._remote[request.id] = request, mask
            self._set_timer()
        else:
            yield request, self.held.pop(request.id), mask

    def _take_remote(self) -> Iterator[_Taken]:
        for id, (request, mask) in list(self._remote.items()):
            if id not in self.held:
                del self._remote[id]  # which stops the work on it
            elif mask.is_ready:
                del self._remote[id]
                ending = mask.ending()
                failure = ending and ending.status and RequestError(ending.message or "", ending.status)
                yield request, self.held.pop(id), failure or mask

    def _take_overdue(self, queue_timeout: float) -> Iterator[_Taken]:
        now = monotonic()
        waits = [(request, math.inf) for request, _ in self._remote.values()]
        for compilation in self._open.values():
            if compilation.result is None:
                waits += [(request, compilation.started_at) for request in self._waiting_for(compilation)]
        for request, started_at in waits:
            waited = now - self.held.get(request.id, now) if request.reply is None else 0.0
            if now - started_at > remote_matcher.MAX_COMPILE_SECONDS:
                refusal = remote_matcher.too_slow()
            elif waited > queue_timeout:
                limit = f"queue_timeout, {queue_timeout:g} seconds"
                refusal = RequestError(f"The request's grammar was not ready within {limit}.", 503)
            elif waited > MAX_WAIT_SECONDS:
                cause = f"within {MAX_WAIT_SECONDS:g} seconds, since others are being compiled"
                refusal = RequestError(f"The request's grammar was not ready {cause}.", 503)
            else:
                continue
            self._remote.pop(request.id, None)
            yield request, self.held.pop(request.id), refusal

    @cached_property
    def _threads(self) -> "Executor":
        from concurrent.futures import ThreadPoolExecutor  # brings in `logging`, which would delay the start

        return ThreadPoolExecutor(_THREADS, "grammars")

    def _start(self, compilation: _Compilation) -> None:
        with self._unstarted_lock:
            heapq.heappush(self._unstarted, compilation)
        usual = threading.stack_size(STACK_BYTES)
        try:
            self._threads.submit(self._compile_next)
        finally:
            threading.stack_size(usual)
        self._set_timer()

    def _compile_next(self) -> None:
        with self._unstarted_lock:
            compilation = heapq.heappop(self._unstarted)
        if self._waiting_for(compilation):
            try:
                self._compiler.load()  # which is no fault of this grammar's
                compilation.started_at = monotonic()
                compilation.result = self._compiler.matcher(compilation.grammar)[0]
            except Stopped:
                compilation.result = Stopped()
            except BaseException as error:  # a Rust panic is no `Exception`, and needs an answer too
                compilation.result = as_refusal(error)
        self._done.append(compilation)
        self._on_compiled()

    def _set_timer(self) -> None:
        self._timer.wake_by(monotonic() + _CHECK_SECONDS)

    def _on_timer(self) -> None:
        self._is_check_due = True
        self._on_compiled()
