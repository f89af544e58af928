"""Grammars that are slow to compile, or slow for each token, beside other requests."""

import itertools
import json

import psutil
import pytest

from tests.executor.fake_runner import GROUPS, fake_harness
from tests.support import wait_until
from tokenloom._executor.sampling import grammar_mask, remote_matcher
from tokenloom._executor.sampling.grammar_compiler import GrammarCompiler
from tokenloom._protocol.worker import Grammar, LogprobOptions
from tokenloom._worker.stepping import grammar_queue

VOCAB_SIZE, END = 49152, 2
AMBIGUOUS = Grammar("ebnf", "root ::= s\ns ::= s s | [a-z ] | s s s")
FLAGS = Grammar("json_schema", json.dumps({"type": "array", "items": {"type": "boolean"}, "maxItems": 3}))
DIGITS = Grammar("regex", "[0-9]{4}")  # one token for each


def chain(length):
    rules = "".join(f'r{index} ::= "a" r{index + 1} | "b"\n' for index in range(length))
    return Grammar("ebnf", f'root ::= r0\n{rules}r{length} ::= "b"')


def hosts():
    commands = [child.as_dict(["cmdline"])["cmdline"] or [] for child in psutil.Process().children()]
    return [command for command in commands if remote_matcher.__name__ in command]


@pytest.fixture(scope="module")
def compiler(model_dir):
    return GrammarCompiler(str(model_dir), VOCAB_SIZE, [END])


def replies_of(harness):
    options = {"stop_token_ids": [END], "temperature": 1.0}
    replies = [
        harness.submit([5], 12, grammar=FLAGS, seed=1, **options),
        harness.submit([5], 12, grammar=FLAGS, seed=2, top_p=0.8, logprobs=LogprobOptions(top=2), **options),
        harness.submit([5], 3, grammar=DIGITS, **options),  # is cut short
        harness.submit([5], 4, grammar=DIGITS, **options),  # is complete with its last token
        harness.submit([5], 9, grammar=DIGITS, reply=[33, 34], **options),
        harness.submit(
            [5], 40, grammar=Grammar("regex", "[a-z]+"), min_new_tokens=35, logit_bias={END: 99}, **options
        ),
    ]
    harness.drain()
    return replies


@pytest.mark.parametrize(("groups", "page_count"), [(None, 2), (GROUPS["both"], 64)])
def test_a_reply_is_the_same_when_its_masks_come_from_another_process(
    compiler, monkeypatch, groups, page_count
):
    expected = replies_of(fake_harness(vocab_size=VOCAB_SIZE, compiler=compiler))
    assert [reply.finish.type for reply in expected[2:]] == ["length", "stop", "stop", "stop"]
    monkeypatch.setattr(grammar_mask, "SLOW_SECONDS", -1.0)
    monkeypatch.setattr("tokenloom._worker.stepping.slow_masks._MOST_HOSTS", 1)
    harness = fake_harness(page_count, VOCAB_SIZE, compiler=compiler, groups=groups)
    assert replies_of(harness) == expected
    assert harness.stepper._grammars.masks._hosts
    wait_until(lambda: not hosts(), "the process ends with its last reply")


def test_others_go_on_while_a_slow_mask_is_computed(compiler):
    harness = fake_harness(vocab_size=VOCAB_SIZE, compiler=compiler)
    slow = [
        harness.submit([5], 500, grammar=AMBIGUOUS, temperature=1.0, top_k=9, seed=seed) for seed in range(3)
    ]
    while not harness.stepper.scheduler.held_back:
        harness.step()
    before = len(slow[0].tokens)
    plain = harness.submit([6], 40)
    while plain.finish is None:
        harness.step()
    assert len(slow[0].tokens) - before < 20
    while len(slow[0].tokens) < before + 2:
        harness.step()
    harness.stepper.abort([reply.id for reply in slow])
    harness.drain()
    assert [reply.finish.status for reply in slow] == [None] * 3
    wait_until(lambda: not hosts(), "the process is stopped")


def test_slow_compilations_are_stopped_and_hold_up_no_other_grammar(compiler, monkeypatch):
    monkeypatch.setattr("tokenloom._executor.sampling.grammar_compiler.TRIAL_SECONDS", 0.1)
    monkeypatch.setattr("tokenloom._worker.stepping.slow_masks._MOST_HOSTS", 1)
    harness = fake_harness(vocab_size=VOCAB_SIZE, compiler=compiler)
    slow = [harness.submit([5], 9, grammar=chain(9000 + extra)) for extra in range(4)]
    quick = harness.submit([5], 9, grammar=Grammar("regex", "yes|no"))
    while quick.finish is None or len(harness.stepper._grammars._remote) < 4:
        harness.step()
    assert (quick.finish.type, [reply.finish for reply in slow]) == ("stop", [None] * 4)
    monkeypatch.setattr(grammar_queue, "MAX_WAIT_SECONDS", 0.01)
    harness.drain()
    assert {(reply.finish.status, "not ready within" in reply.finish.message) for reply in slow} == {
        (503, True)
    }
    wait_until(lambda: not hosts(), "the process is stopped")


def test_a_slow_compilation_has_a_limit_and_is_served_below_it(compiler, monkeypatch):
    monkeypatch.setattr("tokenloom._executor.sampling.grammar_compiler.TRIAL_SECONDS", 0.03)
    harness = fake_harness(vocab_size=VOCAB_SIZE, compiler=compiler)
    assert harness.run([5], 400, grammar=chain(500), temperature=1.0).finish.type == "stop"
    assert harness.stepper._grammars.masks._hosts
    monkeypatch.setattr(remote_matcher, "MAX_COMPILE_SECONDS", 0.5)
    replies = [harness.submit([5], 9, grammar=chain(9000)) for _ in range(30)]
    harness.drain()
    assert {reply.finish.message for reply in replies} == {
        "The grammar took longer than 0.5 seconds to compile."
    }


def test_many_replies_get_their_matchers_over_several_steps(compiler, monkeypatch):
    harness = fake_harness(vocab_size=VOCAB_SIZE, compiler=compiler)
    alone = harness.run([5], 9, grammar=DIGITS)
    clock = itertools.count(step=grammar_queue._TAKING_SECONDS / 4)
    monkeypatch.setattr(grammar_queue, "monotonic", lambda: next(clock))
    replies = [harness.submit([5], 9, grammar=DIGITS) for _ in range(20)]
    harness.step()
    assert 0 < harness.stepper.compiling < 20
    monkeypatch.setattr(grammar_queue, "MAX_WAIT_SECONDS", 0)  # which is for grammars that are not ready
    harness.stepper._grammars._on_timer()
    harness.drain()
    assert [reply.tokens for reply in replies] == [alone.tokens] * 20
