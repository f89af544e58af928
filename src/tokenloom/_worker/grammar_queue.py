"""Holds requests while background threads compile their grammars."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from tokenloom._executor.grammar_compiler import GrammarCompiler, one_line
from tokenloom._executor.grammar_mask import GrammarMask
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.worker import Grammar, Submit

_THREADS = 4  # so that a slow grammar does not hold up the quick ones
# llguidance recurses along a chain of rules or references. This is address space, touched only as needed.
_STACK_BYTES = 1 << 30


class GrammarQueue:
    def __init__(self, compiler: GrammarCompiler, on_compiled: Callable[[], None]) -> None:
        self.held: dict[int, float] = {}  # id to time of submission; delete an entry to cancel it
        self._compiler = compiler
        self._on_compiled = on_compiled
        self._done: deque[tuple[Submit, GrammarMask | RequestError]] = deque()
        self._threads = ThreadPoolExecutor(_THREADS, "grammars")

    def add(self, request: Submit, grammar: Grammar, submitted_at: float) -> None:
        self.held[request.id] = submitted_at
        # Another thread would answer only during the next step, and take a core from it.
        if cached := self._compiler.cached_matcher(grammar):
            self._done.append((request, GrammarMask(*cached, request)))
            return
        usual = threading.stack_size(_STACK_BYTES)
        try:
            self._threads.submit(self._compile_and_report, request, grammar)
        finally:
            threading.stack_size(usual)

    @property
    def has_compiled(self) -> bool:
        """Aborted requests count too: until they are taken, they keep their images' memory."""
        return bool(self._done)

    def take_compiled(self) -> Iterator[tuple[Submit, float, GrammarMask | RequestError]]:
        while self._done:
            request, result = self._done.popleft()
            if request.id in self.held:
                yield request, self.held.pop(request.id), result

    def _compile_and_report(self, request: Submit, grammar: Grammar) -> None:
        if request.id in self.held:
            self._done.append((request, self._compile(request, grammar)))
            self._on_compiled()

    def _compile(self, request: Submit, grammar: Grammar) -> GrammarMask | RequestError:
        try:
            return GrammarMask(*self._compiler.matcher(grammar), request)
        except RequestError as error:
            return error
        except BaseException as error:  # a Rust panic is no `Exception`, and needs an answer too
            return RequestError(f"The grammar cannot be compiled: {one_line(str(error))}.")
