"""Tries grammars and schemas in child processes, which need no tokenizer and so start quickly."""

import contextlib
import os
import threading
from typing import TypeVar

import msgspec

from tokenloom._grammars.definition import definition_of, fault_of
from tokenloom._grammars.process import GrammarProcess, Stopped, serve
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.worker import Grammar

_MOST_PROCESSES = 4  # for first tries, which are short
_MOST_LONG_PROCESSES = 2
_MOST_IDLE = 2
_FIRST_TRY_SECONDS = 0.5

_Answer = TypeVar("_Answer")


class _Trial(msgspec.Struct, tag=True):
    grammar: Grammar


class _Rewrite(msgspec.Struct, tag=True):
    schema: str
    strict: bool


class Rewritten(msgspec.Struct, frozen=True):
    schema: str
    relaxed: tuple[str, ...]


class _Processes:
    def __init__(self) -> None:
        self.reset()
        os.register_at_fork(after_in_child=self.reset)

    def reset(self) -> None:
        self._places = threading.Semaphore(_MOST_PROCESSES)
        self._long_places = threading.Semaphore(_MOST_LONG_PROCESSES)
        self._idle: list[GrammarProcess] = []

    def ask(self, question: object, kind: type[_Answer], seconds: float) -> _Answer:
        """Slow questions are asked again in a queue of their own, so that quick ones need not wait."""
        try:
            with self._places:
                return self._ask(question, kind, min(seconds, _FIRST_TRY_SECONDS))
        except Stopped:
            if seconds <= _FIRST_TRY_SECONDS:
                raise
        if not self._long_places.acquire(timeout=seconds):
            raise RequestError("Too many slow schemas are being checked; try again shortly.", 503)
        try:
            return self._ask(question, kind, seconds)
        finally:
            self._long_places.release()

    def _ask(self, question: object, kind: type[_Answer], seconds: float) -> _Answer:
        try:
            process = self._idle.pop()
        except IndexError:
            process = GrammarProcess(__name__)
        try:
            return process.ask(question, kind, seconds)
        finally:
            if process.is_running and len(self._idle) < _MOST_IDLE:
                self._idle.append(process)
            else:
                process.close()

    def close_idle(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._idle.pop().close()


_processes = _Processes()
close_idle_processes = _processes.close_idle


def tried_definition(grammar: Grammar, cpu_seconds: float) -> str:
    """A definition that compiles, or fails to, within that time. Raises `Stopped` or `RequestError`."""
    return _processes.ask(_Trial(grammar), str, cpu_seconds)


def rewritten_schema(text: str, strict: bool, cpu_seconds: float) -> Rewritten | None:
    """None for a schema that compiles as it is. Raises `Stopped` or `RequestError`."""
    return _processes.ask(_Rewrite(text, strict), Rewritten | None, cpu_seconds)  # type: ignore[arg-type]


def best_definition(grammar: Grammar) -> str:
    """A schema that does not compile is replaced by one that does, if that needs nothing relaxed."""
    definition = definition_of(grammar)
    if fault_of(definition) and grammar.kind == "json_schema":
        with contextlib.suppress(RequestError):  # compiling will give the reason
            if rewritten := _rewrite(grammar.text, strict=True):
                return definition_of(Grammar("json_schema", rewritten.schema))
    return definition


def _rewrite(text: str, strict: bool) -> Rewritten | None:
    from tokenloom._grammars.relaxing import rewrite

    result = rewrite(text, strict)
    return result and Rewritten(*result)


def _answer(question: _Trial | _Rewrite) -> object:
    if isinstance(question, _Trial):
        return best_definition(question.grammar)
    return _rewrite(question.schema, question.strict)


if __name__ == "__main__":
    import llguidance.gbnf_to_lark  # noqa: F401  (before any clock runs)

    serve(_Trial | _Rewrite, _answer)
