"""Matchers that live in a child process, for grammars that would hold up a step."""

import threading
import weakref
from collections.abc import Callable
from itertools import count
from queue import SimpleQueue
from typing import TYPE_CHECKING

import msgspec

from tokenloom._grammars.checks import best_definition
from tokenloom._grammars.definition import check_matcher, compile_definition, consume
from tokenloom._grammars.process import GrammarProcess, Stopped, as_refusal, serve
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.worker import Grammar

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MAX_COMPILE_SECONDS = 10.0
MAX_MASK_SECONDS = 10.0  # of CPU time

_LOAD_SECONDS = 600.0
# Here every token gets a whole mask, where a step often only checks its pick. So the clock is the limit.
_MAX_PARSER_ITEMS = 5_000_000

_keys = count()


class Vocabulary(msgspec.Struct, tag=True):
    definition: bytes  # as tokenizer.json
    size: int
    end_tokens: list[int]

    def tokenizer(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        return LLTokenizer(self.definition.decode(), n_vocab=self.size, eos_token=self.end_tokens or None)


class MatcherState(msgspec.Struct):
    bitmask: bytes = b""
    is_accepting: bool = False
    is_stopped: bool = False
    refusal: str | None = None
    status: int = 400


class _Compile(msgspec.Struct, tag=True):
    grammar: Grammar
    still_used: list[Grammar]


class _Advance(msgspec.Struct, tag=True):
    """It holds the whole reply, so that a new process can go on."""

    key: int
    grammar: Grammar
    tokens: list[int]
    wants_mask: bool
    open_keys: list[int] = []


class _Job:
    def __init__(self, question: _Advance, on_done: Callable[[], None]) -> None:
        self.question = question
        self.on_done = on_done
        self.done = threading.Event()
        self.state = MatcherState()


class MatcherHost:
    """A thread and its child process, which runs for as long as any matcher is open."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.open: dict[int, Grammar] = {}  # by the matcher's key
        self._vocabulary = vocabulary
        self._process = GrammarProcess(__name__)
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()  # None: no matcher is open
        self._compiled: set[Grammar] = set()
        self._refusals: dict[Grammar, RequestError] = {}  # so that a call's replies need only one attempt
        threading.Thread(target=self._run, name="grammar-host", daemon=True).start()

    def submit(self, job: _Job) -> None:
        self._jobs.put(job)

    def close(self, key: int) -> None:
        del self.open[key]
        if not self.open:
            self._process.stop()
            self._jobs.put(None)

    def _run(self) -> None:
        while True:
            job = self._jobs.get()
            if job is None:
                self._process.close()
                self._refusals.clear()
                continue
            if job.question.key in self.open:
                try:
                    job.state = self._answer(job.question)
                except Exception as error:
                    refusal = as_refusal(error)
                    job.state = MatcherState(refusal=str(refusal), status=refusal.status)
            job.done.set()
            job.on_done()

    def _answer(self, question: _Advance) -> MatcherState:
        grammar, process, open_now = question.grammar, self._process, self.open.copy()
        self._compiled &= {*open_now.values()}
        self._refusals = {each: error for each, error in self._refusals.items() if each in open_now.values()}
        if refusal := self._refusals.get(grammar):
            raise as_refusal(refusal)
        if not process.is_running:
            self._compiled.clear()
            try:
                process.ask(self._vocabulary, bool, _LOAD_SECONDS)
            except Stopped:
                raise RequestError("The process for slow grammars has ended.", 503) from None
        if grammar not in self._compiled:
            try:
                process.ask(_Compile(grammar, [*self._compiled]), bool, MAX_COMPILE_SECONDS, counts_cpu=False)
            except (Stopped, RequestError) as error:
                self._refusals[grammar] = too_slow() if isinstance(error, Stopped) else as_refusal(error)
                raise as_refusal(self._refusals[grammar]) from None
            self._compiled.add(grammar)
        question.open_keys = [*open_now]
        try:
            return process.ask(question, MatcherState, MAX_MASK_SECONDS)
        except Stopped:
            raise RequestError(
                f"The grammar took longer than {MAX_MASK_SECONDS:g} seconds for a token."
            ) from None


class RemoteMatcher:
    """One reply's. Dropping it closes it."""

    def __init__(
        self, host: MatcherHost, grammar: Grammar, on_asked: Callable[[], None], on_done: Callable[[], None]
    ) -> None:
        self._host, self._grammar, self._key = host, grammar, next(_keys)
        self._on_asked, self._on_done = on_asked, on_done
        self._job: _Job
        host.open[self._key] = grammar
        weakref.finalize(self, host.close, self._key)

    @property
    def is_ready(self) -> bool:
        return self._job.done.is_set()

    def ask(self, tokens: list[int], wants_mask: bool) -> None:
        self._job = _Job(_Advance(self._key, self._grammar, list(tokens), wants_mask), self._on_done)
        self._on_asked()
        self._host.submit(self._job)

    def state(self) -> MatcherState:
        """After the tokens last asked about. Waits for it."""
        self._job.done.wait()
        return self._job.state


def too_slow() -> RequestError:
    return RequestError(f"The grammar took longer than {MAX_COMPILE_SECONDS:g} seconds to compile.")


class _Child:
    def __init__(self) -> None:
        self._tokenizer: LLTokenizer
        self._compiled: dict[Grammar, LLMatcher] = {}
        self._replies: dict[int, tuple[LLMatcher, int]] = {}  # and how many tokens each has taken

    def answer(self, question: Vocabulary | _Compile | _Advance) -> object:
        if isinstance(question, _Advance):
            return self._advance(question)
        if isinstance(question, Vocabulary):
            self._tokenizer = question.tokenizer()
        else:
            self._compiled = {grammar: self._compiled[grammar] for grammar in question.still_used}
            kind, definition = question.grammar.kind, best_definition(question.grammar)
            matcher = compile_definition(kind, definition, self._tokenizer, _MAX_PARSER_ITEMS)
            self._compiled[question.grammar] = matcher
        return True

    def _advance(self, question: _Advance) -> MatcherState:
        self._replies = {key: self._replies[key] for key in question.open_keys if key in self._replies}
        matcher, taken = self._replies.get(question.key) or (self._compiled[question.grammar].deep_copy(), 0)
        self._replies[question.key] = matcher, len(question.tokens)
        if any(consume(matcher, token) for token in question.tokens[taken:]):
            return MatcherState(is_stopped=True)
        if not question.wants_mask:
            return MatcherState()
        bitmask = matcher.compute_bitmask()
        check_matcher(matcher)
        return MatcherState(bitmask, matcher.is_accepting())


if __name__ == "__main__":
    serve(Vocabulary | _Compile | _Advance, _Child().answer)
