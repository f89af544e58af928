"""A thinking budget, with markers that are tokens and markers that are spelled."""

import pytest

from tests.executor.drafting.test_verification import Oracle
from tests.executor.fake_runner import fake_harness
from tokenloom._checkpoints.tokenizer import Tokenizer
from tokenloom._executor.drafting.speculator import Speculator
from tokenloom._executor.sampling.grammar_compiler import GrammarCompiler
from tokenloom._frontend.requests.thinking import thinking_budget
from tokenloom._protocol.worker import Grammar

VOCAB_SIZE = 49152
MARKERS = [("<think>", "</think>"), ("<issue_start>", "<issue_closed>")]


@pytest.fixture(scope="module")
def tokenizer(model_dir):
    return Tokenizer(model_dir)


def script(logits, prompt, reply, params):
    if len(reply) < len(params["tokens"]):
        logits[params["tokens"][len(reply)]] = 1e4


def run(tokenizer, markers, budget, text, is_open=False, harness=None, **options):
    harness = harness or fake_harness(vocab_size=VOCAB_SIZE, processors={"script": script})
    thinking = (
        None if budget is None else thinking_budget(tokenizer, VOCAB_SIZE, budget, *markers, is_open=is_open)
    )
    params = {"tokens": tokenizer.encode(text, False)}
    return harness.run([5], 24, thinking=thinking, logit_processor="script", custom_params=params, **options)


@pytest.mark.parametrize("markers", MARKERS)
@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize(("budget", "thought"), [(0, ""), (3, " one two three")])
def test_a_thought_is_closed_once_at_its_budget(tokenizer, markers, is_open, budget, thought):
    start = "" if is_open else f"\n{markers[0]}"
    reply = run(tokenizer, markers, budget, f"{start} one two three four five six", is_open)
    text = tokenizer.decode(reply.tokens, False)
    assert text.startswith(f"{start}{thought}{markers[1]}")
    assert text.count(markers[1]) == 1


@pytest.mark.parametrize("markers", MARKERS)
@pytest.mark.parametrize(
    "text", ["{0}Hm.{1}\nSo it is, and so on and so forth", "No thought, only {0} in passing"]
)
def test_a_reply_within_its_budget_is_left_alone(tokenizer, markers, text):
    text = text.format(*markers)
    assert run(tokenizer, markers, 8, text) == run(tokenizer, markers, None, text)


@pytest.mark.parametrize("markers", MARKERS)
def test_drafts_and_a_change_of_worker_leave_the_tokens(tokenizer, markers):
    text = f"{markers[0]} one two three four five six"
    expected = run(tokenizer, markers, 3, text).tokens
    for cut in range(1, 11):
        assert expected[:cut] + run(tokenizer, markers, 3, text, reply=expected[:cut]).tokens == expected
    speculator = Speculator(Oracle({0: [5, *expected]}, trees=True))
    harness = fake_harness(vocab_size=VOCAB_SIZE, processors={"script": script}, speculator=speculator)
    drafted = run(tokenizer, markers, 3, text, harness=harness)
    assert (drafted.tokens, drafted.drafts.accepted > 0) == (expected, True)


@pytest.mark.parametrize("top_k", [-1, 5])
def test_under_a_grammar_the_closer_waits_for_a_whole_character(model_dir, tokenizer, top_k):
    compiler = GrammarCompiler(str(model_dir), VOCAB_SIZE, [2])
    harness = fake_harness(vocab_size=VOCAB_SIZE, processors={"script": script}, compiler=compiler)
    grammar = Grammar("lark", 'start: thought "yes"\nthought[lazy]: /(?s:.*)<\\/think>/')
    assert len(tokenizer.encode("龘", False)) > 1
    reply = run(
        tokenizer, MARKERS[0], 1, "龘龘龘", True, harness, grammar=grammar, temperature=1.0, top_k=top_k
    )
    assert (tokenizer.decode(reply.tokens), reply.finish.type) == ("龘</think>yes", "stop")
