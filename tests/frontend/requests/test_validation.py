"""What is refused, and what reaches the worker."""

import json
import math

import pytest

from tests.frontend.scripted import CONTEXT, END, VOCABULARY, ScriptedWorker, in_loop, request
from tests.support import copy_model
from tokenloom._frontend.requests.defaults import Defaults, read_defaults
from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.sampling import SamplerOptions
from tokenloom._protocol.worker import LogprobOptions

BAD_REQUESTS = [
    ({"temperature": -1}, "temperature"),
    ({"temperature": math.nan}, "temperature"),
    ({"temperature": math.inf}, "temperature"),
    ({"top_p": -0.1}, "top_p"),
    ({"top_k": -2}, "top_k"),
    ({"min_p": 1.5}, "min_p"),
    ({"frequency_penalty": 3}, "frequency_penalty"),
    ({"presence_penalty": math.nan}, "presence_penalty"),
    ({"repetition_penalty": 0}, "repetition_penalty"),
    ({"logit_bias": {VOCABULARY: 1}}, "logit_bias"),
    ({"logit_bias": {1: math.inf}}, "logit_bias"),
    ({"max_new_tokens": -1}, "max_new_tokens"),
    ({"min_new_tokens": 9, "max_new_tokens": 8}, "min_new_tokens"),
    ({"n": 0}, "n must"),
    ({"n": 129}, "n must"),
    ({"sampling_seed": 2**64}, "seed"),
    ({"priority": 2**70}, "priority"),
    ({"stop": ["x"] * 65}, "stop has 65"),
    ({"stop": "x" * 1025}, "1025"),
    ({"stop_token_ids": [-1]}, "stop_token_ids"),
    ({"regex": "a", "ebnf": "b"}, "only one"),
    ({"regex": "\ud800"}, "Unicode"),
    ({"cache_salt": "\ud800"}, "Unicode"),
    ({"text": "\ud800"}, "Unicode"),
    ({"text": ""}, "empty"),
    ({"text": None}, "exactly one"),
    ({"input_ids": [1]}, "exactly one"),
    ({"text": None, "input_ids": [1, 50000]}, f"50000 .* {VOCABULARY}"),
    ({"text": None, "input_ids": [1] * CONTEXT}, f"{CONTEXT} tokens.* holds {CONTEXT}"),
    ({"text": None, "input_ids": [1] * 513, "max_new_tokens": 0}, f"513 tokens.* holds {CONTEXT}"),
    ({"text": "word " * 1_000_000}, f"more than .* holds {CONTEXT}"),
    ({"text": "x" * 9_000_000}, "9000000 characters"),
    ({"text": None, "input_embeds": [[1.0]]}, "2 numbers wide"),
    ({"text": None, "input_embeds": [[1.0, 1e39]]}, "finite"),
    ({"text": None, "input_embeds": [[1.0, 1.0]], "logprobs": LogprobOptions(0)}, "input_embeds"),
    ({"logprobs": LogprobOptions(top=129)}, "top_logprobs"),
    ({"logprobs": LogprobOptions(prompt_start=2)}, "logprob_start_len"),
    ({"logprobs": LogprobOptions(token_ids=[VOCABULARY])}, "token_ids_logprob"),
    ({"logit_processor": "unknown"}, "'unknown'"),
    ({"custom_params": {"big": 2**80}}, "custom_params"),
    ({"custom_params": json.loads('{"a":' * 40 + "1" + "}" * 40)}, "custom_params"),
    ({"rid": "first"}, "rid 'first'"),
]


@pytest.mark.parametrize(("fields", "cause"), BAD_REQUESTS, ids=[cause for _, cause in BAD_REQUESTS])
@in_loop
async def test_a_bad_request_is_named_and_its_batch_never_starts(tokenizer, fields, cause):
    worker = ScriptedWorker(tokenizer)
    with pytest.raises(RequestError, match=cause) as refusal:
        await worker.frontend.generate([request(rid="first"), request(**fields)])
    assert refusal.value.status == 400
    assert worker.submits == []


@pytest.mark.parametrize("batch", [[], [request(n=128)] * 33])
@in_loop
async def test_an_empty_or_huge_batch_is_refused(tokenizer, batch):
    with pytest.raises(RequestError, match="batch"):
        await ScriptedWorker(tokenizer).frontend.generate(batch)


@in_loop
async def test_a_prompt_over_the_pool_blames_the_pool(tokenizer):
    with pytest.raises(RequestError, match=r"100 tokens.*KV pool.* 64"):
        await ScriptedWorker(tokenizer, pool=64).frontend.generate([request(None, input_ids=[1] * 100)])


@pytest.mark.parametrize(
    ("prompt_tokens", "asked", "given"), [(10, 5, 5), (10, None, 502), (511, 10**30, 1), (512, 0, 0)]
)
@in_loop
async def test_the_reply_is_clamped_to_the_context(tokenizer, prompt_tokens, asked, given):
    worker = ScriptedWorker(tokenizer)
    await worker.frontend.generate([request(None, input_ids=[1] * prompt_tokens, max_new_tokens=asked)])
    assert worker.submits[0].max_new_tokens == given


@in_loop
async def test_the_checkpoint_fills_in_only_what_is_left_out(tokenizer):
    worker = ScriptedWorker(tokenizer, temperature=0.6, top_p=0.9)
    await worker.frontend.generate([request(temperature=0), request(ignore_eos=True, stop_token_ids=[7])])
    seen = [(sent.sampling.temperature, sent.sampling.top_p, sent.stop_token_ids) for sent in worker.submits]
    assert seen == [(0, 0.9, [END]), (0.6, 0.9, [7])]


@in_loop
async def test_a_seed_is_reported_as_given_or_made_up(tokenizer):
    worker = ScriptedWorker(tokenizer)
    seeds = [(await worker.reply(request(sampling_seed=seed), [END]))[0].seed for seed in (-1, None, None)]
    assert seeds[0] == -1 and seeds[1] != seeds[2]
    assert [sent.sampling.seed for sent in worker.submits] == [2**64 - 1, *seeds[1:]]


@pytest.mark.parametrize(("source", "expected"), [("model", {"temperature": 0.6}), ("openai", {})])
def test_defaults_and_end_tokens_come_from_every_file(tokenizer, model_dir, tmp_path, source, expected):
    files = {
        "generation_config.json": b'{"temperature": 0.6, "top_k": 0, "top_p": null, "eos_token_id": [7, 8]}',
        "config.json": b'{"eos_token_id": 9}',
    }
    config = EngineConfig(model_path=str(copy_model(model_dir, tmp_path, files)), sampling_defaults=source)
    assert read_defaults(config, tokenizer) == Defaults(
        end_tokens=(END, 7, 8, 9), sampling=SamplerOptions(**expected)
    )
