"""Requests whose grammar takes long to compile."""

import threading
import time

import pytest

from tests.executor.fake_runner import fake_harness
from tokenloom._executor.sampling import remote_matcher
from tokenloom._executor.sampling.grammar_compiler import GrammarCompiler
from tokenloom._protocol.worker import Grammar

SLOW = Grammar("regex", "a{3}")


class GatedCompiler(GrammarCompiler):
    def __init__(self, folder):
        super().__init__(str(folder), 301, [2])
        self.gate, self.compiled = threading.Event(), []

    def matcher(self, grammar):
        self.compiled.append(grammar)
        assert self.gate.wait(120)
        return super().matcher(grammar)


@pytest.fixture
def compiler(tiny_model):
    gated = GatedCompiler(tiny_model)
    yield gated
    gated.gate.set()


def test_a_compilation_past_its_time_is_refused_and_spares_the_others(compiler, monkeypatch):
    monkeypatch.setattr(remote_matcher, "MAX_COMPILE_SECONDS", 0.01)
    harness = fake_harness(vocab_size=301, compiler=compiler)
    plain = harness.submit([8, 9], 10)
    for _ in range(2):  # the second joins a compilation that is overdue already
        finish = harness.run([1], 5, grammar=SLOW).finish
        assert (finish.status, finish.message) == (
            400,
            "The grammar took longer than 0.01 seconds to compile.",
        )
    assert len(plain.tokens) == 10


def test_loading_the_tokenizer_does_not_count_as_compiling(compiler, monkeypatch):
    load = compiler._load_tokenizer

    def load_slowly():
        time.sleep(1.5)
        return load()

    monkeypatch.setattr(remote_matcher, "MAX_COMPILE_SECONDS", 1.0)
    monkeypatch.setattr(compiler, "_load_tokenizer", load_slowly)
    compiler.gate.set()
    assert fake_harness(vocab_size=301, compiler=compiler).run([1], 5, grammar=SLOW).finish.type == "stop"


def test_the_queues_limits_hold_while_a_grammar_compiles(compiler):
    limits = {"queue_timeout": 0.01, "max_running_requests": 1, "max_queued_requests": 1}
    harness = fake_harness(vocab_size=301, compiler=compiler, **limits)
    replies = [harness.submit([1], 5, grammar=SLOW) for _ in range(3)]
    harness.drain()
    assert [reply.finish.status for reply in replies] == [503, 503, 429]
    assert "queue_timeout, 0.01 seconds" in replies[0].finish.message


def test_requests_share_one_compilation_and_each_gets_its_own_matcher(compiler):
    harness = fake_harness(vocab_size=301, compiler=compiler)
    aborted, *replies = [harness.submit([1], 5, grammar=SLOW) for _ in range(9)]
    harness.stepper.abort([aborted.id])
    compiler.gate.set()
    harness.drain()
    assert compiler.compiled == [SLOW]
    assert [(len(reply.tokens), reply.finish.type) for reply in replies] == [(3, "stop")] * 8


@pytest.mark.parametrize("regex", ["", "a?"])
def test_a_grammar_may_allow_the_empty_text(compiler, regex):
    compiler.gate.set()
    harness = fake_harness(vocab_size=301, compiler=compiler)
    assert harness.run([1], 5, grammar=Grammar("regex", regex), stop_token_ids=[2]).finish.type == "stop"
