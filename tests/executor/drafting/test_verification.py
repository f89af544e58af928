"""Chains and trees of right and wrong guesses, on a model whose logits hash all the KV that it reads."""

import random
from itertools import count

import pytest

from tests.executor.fake_runner import GROUPS, VOCAB_SIZE, FakeRunner, fake_harness
from tokenloom._executor.drafting.interface import Draft
from tokenloom._executor.drafting.speculator import Speculator
from tokenloom._executor.drafting.standalone import StandaloneDrafter
from tokenloom._protocol.config import PAGE_TOKENS
from tokenloom._protocol.worker import LogprobOptions


class Oracle:
    """Knows each reply, and hides a random part of it among wrong guesses. Checks what it is told."""

    max_depth = 9
    weighs_own_drafts = True

    def __init__(self, texts, trees):
        self._texts, self._trees, self._rng = texts, trees, random.Random(0)

    def propose(self, requests, borrow):
        return [self._draft(request) for request in requests]

    def _draft(self, request):
        known = len(request.tokens)
        assert request.tokens == self._texts[request.id][:known]
        assert len(request.pages) * PAGE_TOKENS >= known + request.depth
        tokens, parents, parent = [], [], -1
        for token in (self._texts[request.id] + [0] * request.depth)[known : known + request.depth]:
            if self._rng.random() < 0.25:
                tokens.append((token + 1) % VOCAB_SIZE)
                parents.append(parent)
            if self._trees or len(tokens) < request.depth:
                tokens.append(token)
                parents.append(parent)
                parent = len(tokens) - 1
        return Draft(tokens, parents) if self._trees else Draft(tokens[: request.depth])

    def observe(self, runs):
        for run in runs:
            text, end = self._texts[run.id], run.start + len(run.tokens)
            assert run.tokens == text[run.start : end]
            assert [run.next_token] == (text[end : end + 1] or [None])

    def remove(self, request_id, tokens):
        assert tokens == self._texts[request_id]

    def add(self, request): ...
    def flush(self): ...
    def copy_page(self, source, target): ...


def fail_late(logits, prompt, reply, params):
    logits[len(reply)] += 2
    if len(reply) == 11:
        raise ValueError("enough")


OPTIONS = [
    {},
    {"temperature": 1.0, "seed": 5, "sample_index": 1, "logprobs": LogprobOptions(3, top=2)},
    {"repetition_penalty": 1.5, "frequency_penalty": 0.5, "logit_bias": {7: 1.0}},
    {"stop_token_ids": list(range(10)), "min_new_tokens": 20, "temperature": 0.7},
    {"stop_token_ids": [1, 2, 3], "logprobs": LogprobOptions()},
    {"hidden_states": "all"},
    {"logit_processor": "fail_late", "hidden_states": "last"},
]


def run_all(speculator=None, copies=1, **config):
    harness = fake_harness(processors={"fail_late": fail_late}, speculator=speculator, **config)
    prompts = [list(range(20 + 7 * index)) for index in range(len(OPTIONS))] * copies
    replies = [
        harness.submit(prompt, 60, **options)
        for prompt, options in zip(prompts, OPTIONS * copies, strict=True)
    ]
    harness.drain()
    return harness, prompts, replies


@pytest.fixture(scope="module")
def plain():
    _, prompts, replies = run_all()
    return [prompt + reply.tokens for prompt, reply in zip(prompts, replies, strict=True)], replies


@pytest.mark.parametrize("trees", [False, True])
@pytest.mark.parametrize(
    "config",
    [
        {},
        {"page_count": 9, "chunked_prefill_size": 7},
        {"page_count": 24},
        {"copies": 6},
        *({"groups": groups} for groups in GROUPS.values()),
        {"groups": GROUPS["both"], "page_count": 24, "chunked_prefill_size": 7},
    ],
)
def test_drafts_change_nothing(plain, trees, config):
    texts, expected = (part * config.get("copies", 1) for part in plain)
    _, _, replies = run_all(Speculator(Oracle(texts, trees)), **config)
    assert replies == expected
    assert sum(reply.drafts.accepted for reply in replies) > 100
    for reply in replies:
        assert reply.drafts.accepted <= reply.drafts.drafted
        if reply.finish.type != "abort":
            assert 1 + reply.drafts.steps + reply.drafts.accepted == len(reply.tokens)


@pytest.mark.parametrize("groups", [None, GROUPS["both"]])
@pytest.mark.parametrize("trees", [False, True])
def test_the_cache_holds_the_reply_and_no_rejected_draft(plain, trees, groups):
    texts = list(plain[0])
    harness, _, _ = run_all(Speculator(Oracle(texts, trees)), groups=groups)
    prompt = [*texts[0], 1]
    cold = fake_harness().run(prompt, 5)
    texts.append(prompt + cold.tokens)
    warm = harness.run(prompt, 5)
    assert warm == cold
    assert warm.cached_tokens == len(texts[0]) - 1


def test_a_step_that_takes_a_snapshot_is_not_drafted_over(plain):
    """Two like requests come from a dead worker. The second leaves the first after its last, lone token."""
    text, reply = plain[0][0], plain[1][0].tokens
    config = {"groups": GROUPS["state"], "chunked_prefill_size": 16, "max_running_requests": 1}
    harness = fake_harness(speculator=Speculator(Oracle([text, text], trees=False)), **config)
    moved = [harness.submit(text[:20], 60, reply=reply[:count]) for count in (13, 30)]
    harness.drain()
    assert [each.tokens for each in moved] == [reply[13:], reply[30:]]


@pytest.mark.parametrize(
    "config",
    [
        {"page_count": 256},
        {"page_count": 9, "chunked_prefill_size": 7},
        {"page_count": 256, "groups": GROUPS["both"]},
    ],
)
def test_a_model_drafting_for_itself_is_never_wrong(config):
    """Its mirrored pages stay right through cache hits, chunks, retractions and steps that it sits out."""
    pages = config["page_count"]
    own_pages = 12 if "groups" in config else pages
    drafter = StandaloneDrafter(FakeRunner(own_pages, VOCAB_SIZE), pages, 4, own_pages)
    drafter.weighs_own_drafts = True  # so that depths do not depend on the clock
    propose, rng = drafter.propose, random.Random(1)
    drafter.propose = lambda requests, borrow: (
        propose(requests, borrow) if rng.random() < 0.6 else [Draft([]) for _ in requests]
    )
    harness = fake_harness(speculator=Speculator(drafter, count().__next__), **config)
    replies = []
    for seed in range(24):
        prompt = [seed % 2, *range(rng.randrange(10, 90))]
        replies.append(harness.submit(prompt, 50, temperature=seed % 3, seed=seed))
        for _ in range(rng.randrange(8)):
            harness.step()
    harness.drain()
    assert all(reply.drafts.accepted == reply.drafts.drafted for reply in replies)
    assert sum(reply.drafts.drafted for reply in replies) > 400
    assert any(reply.retractions for reply in replies) == (pages == 9)
