"""The scheduler and the executor on a real model: the same bits every way, and the right ones."""

import json
import random

import jsonschema
import numpy as np
import pytest
from tokenizers import Tokenizer

from tests.executor.harness import Harness
from tokenloom._executor.sampling.grammar_compiler import GrammarCompiler
from tokenloom._models.loader import load_model
from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.worker import Finish, Grammar, LogprobOptions

STORY = (
    "The ferry left the harbour at dawn with nine passengers, a crate of hens and the island's post. "
    "By noon the fog had closed in, and the pilot slowed the engine to listen for the bell on the reef. "
    "Nobody spoke. A boy at the rail counted the seconds between the waves, as his aunt had taught him, "
    "and was the first to notice that they had begun to come from the wrong side of the boat. "
    "He told the pilot, who looked at the compass, frowned, and turned the wheel hard to the north."
)
SAMPLED = {"temperature": 0.8, "top_p": 0.95, "seed": 7, "logprobs": LogprobOptions(top=2)}
SCORED = {"logprobs": LogprobOptions(0, top=2)}


def load(model_dir, threads):
    config = EngineConfig(model_path=str(model_dir), threads=threads, max_total_tokens=8192)
    return load_model(config, lambda done, total: None)


def fresh(model, page_count=None, **options):
    """An empty cache over the model's pages, which still hold whatever earlier tests left there."""
    return Harness(model.runner, model.vocab_size, page_count or model.page_count, **options)


@pytest.fixture(scope="module")
def model(model_dir):
    return load(model_dir, threads=2)


@pytest.fixture(scope="module")
def tokenizer(model_dir):
    return Tokenizer.from_file(str(model_dir / "tokenizer.json"))


@pytest.fixture(scope="module")
def story(tokenizer):
    return tokenizer.encode(STORY).ids


@pytest.fixture(scope="module")
def alone(model, story):
    return fresh(model).run(story, 24, **SAMPLED)


@pytest.fixture(scope="module")
def scored(model, story):
    return fresh(model).run(story, 0, hidden_states="all", **SCORED)


@pytest.fixture(scope="module")
def reference(model_dir):
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(model_dir, dtype=torch.float32).requires_grad_(False)


@pytest.mark.parametrize("neighbours", [3, 31])
def test_same_bits_among_others(model, story, alone, neighbours):
    """Some neighbours share part of the prompt, and so its pages."""
    rng, harness = random.Random(0), fresh(model)
    for index in range(neighbours):
        prompt = story[: rng.choice([0, 32, 70, 100])] + rng.choices(range(1000), k=rng.randint(1, 12))
        harness.submit(prompt, rng.randint(1, 30), temperature=1.0, seed=index)
    assert harness.run(story, 24, **SAMPLED) == alone


@pytest.mark.parametrize("chunk_size", [1, 7, 64, -1])
def test_same_bits_at_any_chunk_size(model, story, alone, scored, chunk_size):
    harness = fresh(model, chunked_prefill_size=chunk_size, disable_radix_cache=True)
    for token in range(3):
        harness.submit([100 + token], 12)
    rescored = harness.submit(story, 0, hidden_states="all", **SCORED)
    assert harness.run(story, 24, **SAMPLED) == alone
    assert rescored == scored


@pytest.mark.parametrize("cached", [31, 32, 33, 1000])
def test_same_bits_from_the_cache(model, story, alone, cached):
    harness = fresh(model)
    harness.run([*story[:cached], 5, 6, 7], 0)
    reply = harness.run(story, 24, **SAMPLED)
    assert reply == alone
    assert reply.cached_tokens == min(cached, len(story) - 1)


@pytest.mark.parametrize("start", [0, 31, 32, 33])
def test_a_cached_prompt_is_scored_in_full(model, story, scored, start):
    harness = fresh(model)
    harness.run(story[:50], 0)
    reply = harness.run(story[:50], 0, logprobs=LogprobOptions(start, top=2))
    assert reply.prompt_logprobs[1:] == scored.prompt_logprobs[start + 1 : 50]
    assert reply.cached_tokens == start


def test_same_bits_after_retraction(model, story, alone):
    harness = fresh(model, page_count=6)
    harness.submit(list(range(100, 130)), 80)
    reply = harness.submit(story, 24, **SAMPLED)
    harness.drain()
    assert reply.retractions
    assert reply == alone


@pytest.mark.parametrize("threads", [1, 3])
def test_same_bits_on_any_number_of_threads(model_dir, story, alone, threads):
    assert fresh(load(model_dir, threads)).run(story, 24, **SAMPLED) == alone


def test_scoring_gives_the_logprobs_of_generating(model, story, alone):
    reply = fresh(model).run(story + alone.tokens, 0, logprobs=LogprobOptions(len(story) - 1, top=2))
    assert reply.prompt_logprobs[1:] == alone.logprobs


def test_samples_of_one_seed_differ_and_repeat(model, story):
    def samples(harness):
        replies = [harness.submit(story[:6], 12, temperature=1.0, seed=7, sample_index=i) for i in range(4)]
        harness.drain()
        return [tuple(reply.tokens) for reply in replies]

    harness = fresh(model)
    first = samples(harness)
    assert len(set(first)) == 4
    assert samples(harness) == first


def test_logprobs_and_states_agree_with_transformers(story, scored, reference):
    import torch

    expected = reference(torch.tensor([story]), output_hidden_states=True)
    logprobs = expected.logits[0].log_softmax(-1)[range(len(story) - 1), story[1:]].numpy()
    errors = np.abs([entry.logprob for entry in scored.prompt_logprobs[1:]] - logprobs)
    assert errors.mean() < 0.05
    states = np.frombuffer(scored.hidden_states, np.float32).reshape(len(story), -1)
    expected_states = expected.hidden_states[-1][0].numpy()
    assert np.linalg.norm(states - expected_states) < 0.03 * np.linalg.norm(expected_states)


def test_the_embeddings_of_a_prompt_give_its_reply(model, story, alone, reference):
    embeds = reference.get_input_embeddings().weight[story].numpy().tobytes()
    harness = fresh(model, chunked_prefill_size=50)
    assert harness.run([0] * len(story), 24, input_embeds=embeds, **SAMPLED) == alone


def test_extreme_embeddings_leave_nothing_in_the_pages_that_harms_the_next_request(model, story, alone):
    harness = fresh(model, disable_radix_cache=True)
    embeds = np.full((160, model.hidden_size), 3e38, np.float32).tobytes()
    assert harness.run([0] * 160, 2, input_embeds=embeds).finish is not None
    assert harness.run(story, 24, **SAMPLED) == alone


def test_no_new_tokens(model):
    harness = fresh(model)
    replies = [harness.submit([9] * length, 0, **options) for length in (1, 3) for options in ({}, SCORED)]
    harness.drain()
    assert all((reply.tokens, reply.finish) == ([], Finish("length")) for reply in replies)
    assert [len(reply.prompt_logprobs or []) for reply in replies] == [0, 1, 0, 3]


def test_a_grammar_holds_against_the_prompt_and_spares_its_neighbours(model, model_dir, tokenizer):
    schema = {"properties": {"ok": {"type": "boolean"}}, "required": ["ok"], "additionalProperties": False}
    grammar = Grammar("json_schema", json.dumps({"type": "object", **schema}))
    prompt = tokenizer.encode('{"ok":"maybe"}\n' * 6).ids
    harness = fresh(model, compiler=GrammarCompiler(str(model_dir), model.vocab_size, model.eos_token_ids))
    bound = [harness.submit(prompt, 20, grammar=grammar, temperature=t / 4, seed=t) for t in range(8)]
    free = [harness.submit(prompt, 10) for _ in range(8)]
    harness.drain()
    for reply in bound:
        jsonschema.validate(json.loads(tokenizer.decode(reply.tokens)), schema)
    assert free == [fresh(model).run(prompt, 10)] * 8
