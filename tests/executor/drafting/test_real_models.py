"""Each drafter against no speculation on a real model, and the settings that are refused."""

import json

import pytest
from msgspec.structs import replace
from tokenizers import Tokenizer

from tests.executor.harness import Harness
from tests.support import copy_model, download_model
from tokenloom._executor.drafting import factory
from tokenloom._executor.drafting.speculator import Speculator
from tokenloom._executor.sampling.grammar_compiler import GrammarCompiler
from tokenloom._models.loader import load_model
from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.errors import StartupError
from tokenloom._protocol.worker import Grammar, LogprobOptions

END = 2
PERSON = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "year_of_first_visit": {"type": "integer", "maximum": 2030}},
    "required": ["ok", "year_of_first_visit"],
    "additionalProperties": False,
}
VERSE = "The fox ran over the hill, and the dog ran after it. " * 3
JSON = {"grammar": Grammar("json_schema", json.dumps(PERSON)), "stop_token_ids": [END]}
CASES = [
    (VERSE, {"hidden_states": "all"}),
    (VERSE, {"temperature": 0.8, "top_p": 0.9, "seed": 5}),
    (VERSE, {"temperature": 0.8, "top_p": 0.9, "seed": 5, "sample_index": 1}),
    (VERSE, {"repetition_penalty": 1.05, "frequency_penalty": 0.2}),
    (VERSE, {"stop_token_ids": [28], "min_new_tokens": 9}),  # a comma
    ('{"ok":"maybe"} ' * 6, JSON),
    ('{"ok":"maybe"} ' * 6, {**JSON, "temperature": 1.0, "seed": 1}),
    ('{"ok":"maybe"} ' * 6, {**JSON, "temperature": 1.0, "top_k": 5}),
]


@pytest.fixture(scope="module")
def config(model_dir):
    return EngineConfig(model_path=str(model_dir), max_total_tokens=2048)


@pytest.fixture(scope="module")
def model(config):
    return load_model(config, lambda done, total: None)


@pytest.fixture(scope="module")
def run_cases(model, model_dir):
    tokenizer = Tokenizer.from_file(str(model_dir / "tokenizer.json"))
    compiler = GrammarCompiler(str(model_dir), model.vocab_size, [END])

    def run(drafter):
        # With a clock that stands still, the prices are the first guesses on every machine.
        speculator = drafter and Speculator(drafter, lambda: 0.0)
        sizes = model.vocab_size, model.page_count
        harness = Harness(model.runner, *sizes, compiler, speculator=speculator, max_running_requests=3)
        replies = [
            harness.submit(tokenizer.encode(text).ids, 30, logprobs=LogprobOptions(top=2), **options)
            for text, options in CASES
        ]
        harness.drain()
        return replies

    return run


@pytest.fixture(scope="module")
def plain(run_cases):
    return run_cases(None)


@pytest.mark.parametrize("algorithm", ["NGRAM", "STANDALONE"])
def test_replies_keep_their_bits(config, model, run_cases, plain, algorithm):
    draft = config.model_path if algorithm == "STANDALONE" else None
    config = replace(config, speculative_algorithm=algorithm, speculative_draft_model_path=draft)
    factory.check_speculation(config)
    replies = run_cases(factory.load_drafter(config, model))
    assert replies == plain
    assert all(reply.drafts is None for reply in plain)
    assert replies[0].drafts.accept_length > 1.5
    assert all(reply.drafts.accepted for reply in replies)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"algorithm": "NONE", "num_steps": 3}, "speculative_num_steps does not apply"),
        ({"draft_model_path": "x"}, "speculative_draft_model_path does not apply"),
        ({"draft_model_quantization": "int4"}, "speculative_draft_model_quantization does not apply"),
        ({"algorithm": "STANDALONE", "eagle_topk": 2}, "speculative_eagle_topk does not apply"),
        ({"algorithm": "STANDALONE"}, "needs speculative_draft_model_path"),
        ({"algorithm": "EAGLE3"}, "needs speculative_draft_model_path"),
        ({"draft_vocab_size": 100}, "speculative_draft_vocab_size does not apply"),
        ({"algorithm": "NEXTN", "draft_vocab_size": 0}, "speculative_draft_vocab_size must be"),
        ({"num_steps": 0}, "speculative_num_steps must be"),
        ({"num_draft_tokens": 300}, "speculative_num_draft_tokens must be"),
    ],
)
def test_a_bad_setting_is_refused_by_name(config, settings, named):
    with pytest.raises(StartupError, match=named):
        factory.check_speculation(replace(config, **{f"speculative_{k}": v for k, v in settings.items()}))


def test_another_vocabulary_is_refused_without_its_tokenizer(config, model_dir, tmp_path):
    draft = copy_model(model_dir, tmp_path, {"config.json": b'{"vocab_size": 32000}', "tokenizer.json": None})
    with pytest.raises(StartupError, match=r"vocab_size of 32000.*has no tokenizer.json"):
        factory.check_speculation(
            replace(config, speculative_algorithm="STANDALONE", speculative_draft_model_path=str(draft))
        )


def test_a_model_with_another_tokenizer_and_a_short_output_drafts(config, model, run_cases, plain):
    settings = {"speculative_algorithm": "STANDALONE", "speculative_draft_vocab_size": 20000}
    draft = str(download_model("openai-community/gpt2"))
    config = replace(config, speculative_draft_model_path=draft, **settings)
    factory.check_speculation(config)
    drafter = factory.load_drafter(config, model)
    drafter.weighs_own_drafts, drafter.max_depth = True, 3  # so that n-grams do not stand in for it
    replies = run_cases(drafter)
    assert replies == plain
    assert replies[0].drafts.accept_length > 1.5
    assert drafter._runner.logits(0, 1).shape == (1, 20000)


def test_both_pools_must_fit_in_memory(config, model, monkeypatch):
    monkeypatch.setattr(factory, "available_bytes", lambda _: model.page_count * model.page_bytes)
    settings = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": config.model_path}
    with pytest.raises(StartupError, match="lower --max-total-tokens"):
        factory.load_drafter(replace(config, **settings), model)
