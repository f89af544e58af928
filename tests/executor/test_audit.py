"""One prefill picks what decoding picked."""

import pytest

from tests.executor.fake_runner import GROUPS, VOCAB_SIZE, fake_harness
from tokenloom._protocol.worker import LogprobOptions

PROMPT = list(range(40))
OPTIONS = [
    {},
    {"temperature": 1.0, "seed": 5, "sample_index": 1},
    {"repetition_penalty": 1.5, "frequency_penalty": 0.5, "logit_bias": {7: 1.0}},
    {"stop_token_ids": list(range(10)), "min_new_tokens": 20, "temperature": 0.7},
    {"stop_token_ids": [1, 2, 3]},
]


def start_audit(harness, tokens, options):
    logprobs = LogprobOptions(len(PROMPT) - 1)
    return harness.submit(PROMPT + tokens, 0, audit_start=len(PROMPT), logprobs=logprobs, **options)


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("config", [{}, {"chunked_prefill_size": 7, "groups": GROUPS["both"]}])
def test_each_pick_is_the_replys_until_one_differs(options, config):
    harness = fake_harness(**config)
    reply = harness.run(PROMPT, 100, logprobs=LogprobOptions(), **options)
    changed = [*reply.tokens[:2], (reply.tokens[2] + 1) % VOCAB_SIZE, *reply.tokens[3:]]
    whole, other = start_audit(harness, reply.tokens, options), start_audit(harness, changed, options)
    harness.step()
    harness.stepper.scheduler.retract_all()
    harness.drain()
    assert (whole.prompt_logprobs, whole.finish) == (reply.logprobs, reply.finish)
    assert (other.prompt_logprobs, other.finish.type) == (reply.logprobs[:3], "length")


def test_tokens_after_the_end_are_not_picked():
    harness, options = fake_harness(), OPTIONS[-1]
    reply = harness.run(PROMPT, 300, logprobs=LogprobOptions(), **options)
    longer = start_audit(harness, harness.run(PROMPT, len(reply.tokens) + 5).tokens, options)
    harness.drain()
    assert (longer.prompt_logprobs, longer.finish.type) == (reply.logprobs, "stop")
