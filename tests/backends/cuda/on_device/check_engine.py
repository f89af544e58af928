"""Tiny models through `Engine` and its worker, against transformers."""

import gzip
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks.gpu import write_tokenizer
from tests.executor.drafting.eagle_heads import VOCAB, TorchHead
from tests.executor.harness import Harness
from tests.models.tiny import TOKENS, save_llama
from tokenloom import Engine
from tokenloom._backends.cuda.startup import open_gpu
from tokenloom._executor.drafting.factory import load_drafter
from tokenloom._executor.drafting.speculator import Speculator
from tokenloom._models.loader import load_model
from tokenloom._protocol.config import EngineConfig

PROMPTS = [TOKENS[1:31], TOKENS[40:43]]  # the first reply crosses into a second page
GREEDY = {"max_new_tokens": 5, "temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("llama")


@pytest.fixture(scope="module")
def reference(folder):
    write_tokenizer(folder, VOCAB)
    return save_llama(folder)


@pytest.fixture(scope="module")
def engine(folder, reference):
    with Engine(folder, device="cuda", max_total_tokens=512, chunked_prefill_size=20) as engine:
        yield engine


@pytest.fixture(scope="module")
def replies(engine):
    return [reply.token_ids for reply in engine.generate(PROMPTS, **GREEDY)]


def trace(path):
    return json.loads(gzip.decompress(Path(path).read_bytes()))["traceEvents"]


def test_overlapped_replies_and_logprobs_are_those_of_transformers(engine, reference, replies):
    for prompt, reply in zip(PROMPTS, replies, strict=True):
        logits = reference(torch.tensor([prompt + reply[:-1]])).logits[0, len(prompt) - 1 :]
        assert logits.topk(2).values.diff().max() < -0.1, "a near-tie, which a GPU may round the other way"
        assert reply == logits.argmax(-1).tolist()
    [scored] = engine.generate(PROMPTS[1], **GREEDY, return_logprob=True)
    assert scored.token_ids == replies[1]
    expected = logits.log_softmax(-1).max(-1).values
    np.testing.assert_allclose([entry.logprob for entry in scored.logprobs], expected, atol=0.03)


def test_logprobs_from_the_device_are_those_from_the_host(engine):
    options = GREEDY | {"max_new_tokens": 2, "top_logprobs_num": 2, "token_ids_logprob": [9]}
    [overlapped] = engine.generate(PROMPTS[1], **options)
    [on_host] = engine.generate(PROMPTS[1], **options, logit_bias={0: 0.0})
    assert overlapped.logprobs == on_host.logprobs


def test_a_stop_token_ends_a_reply_whose_next_step_is_under_way(engine, replies):
    [reply] = engine.generate(PROMPTS[0], **GREEDY | {"ignore_eos": False}, stop_token_ids=[replies[0][1]])
    assert (reply.token_ids, reply.finish_reason, reply.cached_tokens) == (replies[0][:2], "stop", 29)


def test_server_info_names_the_device_and_its_numerics(engine):
    info = engine.get_server_info()
    assert info["device"] == "cuda" and info["numerics"].startswith(f"cuda-1-{info['isa']}-")


def test_a_profile_shows_torchs_activity_and_that_steps_overlap(engine, tmp_path):
    engine.generate([1], max_new_tokens=1, presence_penalty=1)  # so that no turn to draft is due
    engine.start_profile(tmp_path, activities=["GPU"])
    engine.generate([1], **GREEDY | {"max_new_tokens": 2})
    torchs, ours = engine.stop_profile()
    assert any(event.get("name") == "aten::copy_" for event in trace(torchs))
    # The last only waits for the one before.
    assert [event["args"]["sequences"] for event in trace(ours) if event["ph"] == "X"] == [1, 1, 0]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_profile_shows_kernels_and_device_memory(engine, tmp_path):
    engine.start_profile(tmp_path, activities=["GPU", "MEM"])
    engine.generate([1], **GREEDY)
    paths = engine.stop_profile()
    assert any(event.get("cat") == "kernel" for path in paths if "-torch" in path for event in trace(path))
    assert pickle.loads(next(tmp_path.glob("*-memory.pickle")).read_bytes())["segments"]
    engine.start_profile(tmp_path, activities=["CUDA_PROFILER"], profile_id="range")
    engine.generate([1], **GREEDY)
    assert len(engine.stop_profile()) == 1


def test_weights_are_released_and_replaced(engine, reference, replies):
    def first_token():
        return engine.generate(PROMPTS[1], max_new_tokens=1, temperature=0)[0].token_ids[0]

    engine.release_memory_occupation()
    engine.resume_memory_occupation()
    assert first_token() == replies[1][0]
    engine.update_weights_from_tensor({"lm_head.weight": reference.lm_head.weight.roll(1, 0)})
    assert first_token() == (replies[1][0] + 1) % VOCAB
    engine.pause_generation()  # so that the pool makes room
    engine.update_weights_from_tensor({"lm_head.weight": reference.lm_head.weight})
    engine.continue_generation()
    assert first_token() == replies[1][0]


def test_the_pool_fills_the_static_share_of_memory(folder, reference, monkeypatch):
    monkeypatch.setattr(type(open_gpu(1)), "memory", lambda self: (900 << 20, 1000 << 20))
    config = EngineConfig(model_path=str(folder), device="cuda", mem_fraction_static=0.25)
    model = load_model(config, lambda done, total: None)
    used_by_others, kept_for_steps = 100 << 20, 128 << 20
    used = used_by_others + kept_for_steps + model.weight_bytes + model.page_count * model.page_bytes
    assert 0 <= (250 << 20) - used < model.page_bytes


@pytest.mark.parametrize("algorithm", ["STANDALONE", "EAGLE"])
def test_drafts_from_a_model_change_no_token(folder, reference, replies, algorithm, tmp_path):
    settings = {"speculative_algorithm": algorithm, "speculative_draft_model_path": str(folder)}
    if algorithm == "EAGLE":
        settings = TorchHead(reference, algorithm).save(tmp_path) | {"speculative_eagle_topk": 2}
    config = EngineConfig(
        model_path=str(folder), device="cuda", max_total_tokens=512, speculative_num_steps=2, **settings
    )
    model = load_model(config, lambda done, total: None)
    speculator = Speculator(load_drafter(config, model))
    reply = Harness(model.runner, VOCAB, model.page_count, speculator=speculator).run(PROMPTS[1], 4)
    assert reply.tokens == replies[1][:4] and reply.drafts.drafted > 0
