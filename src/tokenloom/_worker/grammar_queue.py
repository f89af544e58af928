"""Holds requests while a background thread compiles their grammars."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from queue import SimpleQueue

from tokenloom._executor.grammar_compiler import GrammarCompiler, one_line
from tokenloom._executor.grammar_mask import GrammarMask
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.worker import Grammar, Submit


class GrammarQueue:
    def __init__(self, compiler: GrammarCompiler, on_compiled: Callable[[], None]) -> None:
        self.held: dict[int, float] = {}  # id to time of submission; delete an entry to cancel it
        self._compiler = compiler
        self._on_compiled = on_compiled
        self._todo: SimpleQueue[tuple[Submit, Grammar]] = SimpleQueue()
        self._done: deque[tuple[Submit, GrammarMask | RequestError]] = deque()
        self._thread = threading.Thread(target=self._compile_forever, name="grammars", daemon=True)

    def add(self, request: Submit, grammar: Grammar, submitted_at: float) -> None:
        self.held[request.id] = submitted_at
        # The other thread would answer only during the next step, and take a core from it.
        if cached := self._compiler.cached_matcher(grammar):
            self._done.append((request, GrammarMask(*cached, request)))
            return
        self._todo.put((request, grammar))
        if self._thread.ident is None:
            self._thread.start()

    def take_compiled(self) -> Iterator[tuple[Submit, float, GrammarMask | RequestError]]:
        while self._done:
            request, result = self._done.popleft()
            if request.id in self.held:
                yield request, self.held.pop(request.id), result

    def _compile_forever(self) -> None:
        while True:
            request, grammar = self._todo.get()
            if request.id in self.held:
                self._done.append((request, self._compile(request, grammar)))
                self._on_compiled()

    def _compile(self, request: Submit, grammar: Grammar) -> GrammarMask | RequestError:
        try:
            return GrammarMask(*self._compiler.matcher(grammar), request)
        except RequestError as error:
            return error
        except BaseException as error:  # a Rust panic is no `Exception`, and must not end this thread
            return RequestError(f"The grammar cannot be compiled: {one_line(str(error))}.")
