"""Holds requests while background threads compile their grammars."""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from time import monotonic
from typing import TYPE_CHECKING

from tokenloom._executor.sampling.grammar_compiler import GrammarCompiler, one_line
from tokenloom._executor.sampling.grammar_mask import GrammarMask
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.worker import Grammar, Submit
from tokenloom._worker.wake_timer import WakeTimer

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from llguidance import LLMatcher, LLTokenizer

MAX_COMPILE_SECONDS = 10.0

_THREADS = 4  # so that a slow grammar does not hold up the quick ones
# llguidance recurses along a chain of rules or references. This is address space, touched only as needed.
_STACK_BYTES = 1 << 30
_CHECK_SECONDS = 0.1  # between checks for overdue requests, while any wait


@dataclass
class _Compilation:
    """One for each grammar, however many requests wait for it."""

    grammar: Grammar
    requests: dict[int, Submit] = field(default_factory=dict)
    started_at: float = math.inf
    result: "tuple[LLMatcher, LLTokenizer] | RequestError | None" = None  # stays None if nobody waited


class GrammarQueue:
    def __init__(self, compiler: GrammarCompiler, on_compiled: Callable[[], None]) -> None:
        self.held: dict[int, float] = {}  # id to time of submission; delete an entry to cancel it
        self._compiler = compiler
        self._on_compiled = on_compiled
        self._open: dict[Grammar, _Compilation] = {}
        self._done: deque[_Compilation] = deque()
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
        compilation.result = self._compiler.cached_matcher(grammar)
        if compilation.result is None:
            self._start(compilation)
        else:
            self._done.append(compilation)

    @property
    def has_compiled(self) -> bool:
        """Whether `take_compiled` has anything to do. Aborted requests keep their images until then."""
        return bool(self._done) or self._is_check_due

    def take_compiled(
        self, queue_timeout: float | None = None
    ) -> Iterator[tuple[Submit, float, GrammarMask | RequestError]]:
        """Also gives the refusals of requests that have waited too long."""
        while self._done:
            compilation = self._done.popleft()
            waiting, result = self._waiting_for(compilation), compilation.result
            if result is None and waiting:
                self._start(compilation)
                continue
            del self._open[compilation.grammar]
            for request in waiting:
                if isinstance(result, tuple):
                    own = result[0] if request is waiting[-1] else result[0].deep_copy()
                    yield request, self.held.pop(request.id), GrammarMask(own, result[1], request)
                elif result is not None:
                    yield request, self.held.pop(request.id), result
        if self._is_check_due:
            self._is_check_due = False
            yield from self._take_overdue(math.inf if queue_timeout is None else queue_timeout)
            if self.held:
                self._set_timer()

    def _waiting_for(self, compilation: _Compilation) -> list[Submit]:
        return [request for request in list(compilation.requests.values()) if request.id in self.held]

    def _take_overdue(self, queue_timeout: float) -> Iterator[tuple[Submit, float, RequestError]]:
        """A thread cannot be stopped, so it runs on until llguidance's own limits on work end it."""
        now = monotonic()
        for compilation in self._open.values():
            for request in self._waiting_for(compilation):
                if now - compilation.started_at > MAX_COMPILE_SECONDS:
                    message = f"The grammar took longer than {MAX_COMPILE_SECONDS:g} seconds to compile."
                    refusal = RequestError(message)
                elif now - self.held[request.id] > queue_timeout and request.reply is None:
                    limit = f"queue_timeout, {queue_timeout:g} seconds"
                    refusal = RequestError(f"The request's grammar was not ready within {limit}.", 503)
                else:
                    continue
                del compilation.requests[request.id]
                yield request, self.held.pop(request.id), refusal

    @cached_property
    def _threads(self) -> "Executor":
        from concurrent.futures import ThreadPoolExecutor  # brings in `logging`, which would delay the start

        return ThreadPoolExecutor(_THREADS, "grammars")

    def _start(self, compilation: _Compilation) -> None:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            self._threads.submit(self._compile, compilation)
        finally:
            threading.stack_size(usual)
        self._set_timer()

    def _compile(self, compilation: _Compilation) -> None:
        if self._waiting_for(compilation):
            try:
                self._compiler.load()  # which is no fault of this grammar's
                compilation.started_at = monotonic()
                compilation.result = self._compiler.matcher(compilation.grammar)
            except RequestError as error:
                compilation.result = RequestError(str(error))  # a traceback would keep the requests alive
            except BaseException as error:  # a Rust panic is no `Exception`, and needs an answer too
                compilation.result = RequestError(f"The grammar cannot be compiled: {one_line(str(error))}.")
        self._done.append(compilation)
        self._on_compiled()

    def _set_timer(self) -> None:
        self._timer.wake_by(monotonic() + _CHECK_SECONDS)

    def _on_timer(self) -> None:
        self._is_check_due = True
        self._on_compiled()
