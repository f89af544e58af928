import dataclasses
import shutil

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from tests.executor.drafting.eagle_heads import DRAFT_VOCAB, LAYOUTS, TARGET_LAYERS, VOCAB, TorchHead
from tests.executor.drafting.layouts import assert_same_drafts_on_every_layout
from tests.executor.harness import Harness
from tests.models import recent
from tests.models.tiny import PAGES, TOKENS, save_llama
from tokenloom import Engine, StartupError
from tokenloom._backends.cpu.weight_cache import WeightCache
from tokenloom._backends.runner import Span
from tokenloom._executor.drafting import factory
from tokenloom._executor.drafting.eagle import ROOT, GuessTree, load_eagle
from tokenloom._executor.drafting.interface import Draft, DraftRequest
from tokenloom._executor.drafting.speculator import Speculator
from tokenloom._models.loader import load_model
from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.worker import LogprobOptions

CHAIN = {"speculative_num_steps": 3}
TREE = {"speculative_num_steps": 3, "speculative_eagle_topk": 3, "speculative_num_draft_tokens": 16}
GREEDY = (0.0, -1, 1.0, 0.0, 0, 0)


@dataclasses.dataclass
class Target:
    folder: str
    model: torch.nn.Module

    def head(self, layout, **changes):
        algorithm, settings = LAYOUTS[layout]
        return TorchHead(self.model, algorithm, **settings | changes)

    def load(self, **settings):
        config = EngineConfig(model_path=self.folder, **{"max_total_tokens": 2048, "threads": 1} | settings)
        return config, load_model(config, lambda done, total: None)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("target")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield Target(str(folder), save_llama(folder, torch.float32, num_hidden_layers=TARGET_LAYERS))
    torch.set_num_threads(threads)


class Session:
    """Drafts as deep and as wide as the settings allow, whatever it costs, and keeps every draft."""

    def __init__(self, target, **settings):
        config, model = target.load(**settings)
        self.drafts = {}
        speculator = None
        if model.eagle_head:
            drafter = load_eagle(config, model)
            drafter.weighs_own_drafts = True
            self._propose, drafter.propose = drafter.propose, self._record
            speculator = Speculator(drafter, lambda: 0.0)
        self.harness = Harness(
            model.runner,
            VOCAB,
            model.page_count,
            speculator=speculator,
            groups=model.groups,
            chunked_prefill_size=config.chunked_prefill_size,
        )

    def _record(self, requests, borrow):
        drafts = self._propose([replace(request, least_chance=0) for request in requests], borrow)
        for request, draft in zip(requests, drafts, strict=True):
            self.drafts[request.id, len(request.tokens), request.depth] = draft
        return drafts

    def drafts_of(self, reply):
        return {key[1:]: draft for key, draft in self.drafts.items() if key[0] == reply.id}


def paths(draft):
    """The tokens that lead to each token of a draft."""
    leading = {ROOT: []}
    for index, parent in enumerate(draft.parents or range(-1, len(draft.tokens) - 1)):
        yield leading[parent], draft.tokens[index]
        leading[index] = [*leading[parent], draft.tokens[index]]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_logits_match_torch(target, layout, tmp_path):
    reference = target.head(layout)
    _, model = target.load(**reference.save(tmp_path))
    head, token_ids = model.eagle_head.runner, model.eagle_head.token_ids
    tokens, guesses = TOKENS[:41], TOKENS[41:43]
    model.runner.forward([Span(tokens[:-1], 0, PAGES)], [])
    span = Span(tokens[1:], 0, PAGES, supplied=model.runner.retained(PAGES, 0, 40))
    for depth in range(3):
        head.forward([span], [len(span.tokens) - 1])
        expected = reference.logits(tokens, guesses[:depth]).numpy()
        expected = expected if token_ids is None else expected[token_ids]
        assert np.linalg.norm(head.logits(0, 1)[0] - expected) < 0.06 * np.linalg.norm(expected)
        span = Span(guesses[depth : depth + 1], 40 + depth, PAGES, supplied=head.raw_states(0, 1))


@pytest.mark.parametrize("layout", ["EAGLE", "EAGLE3"])
@pytest.mark.parametrize("length", [2, 32, 33, 40])
def test_every_branch_of_a_tree_holds_the_best_guesses(target, layout, length, tmp_path):
    reference = target.head(layout)
    config, model = target.load(**reference.save(tmp_path), **TREE)
    tokens = TOKENS[:length]
    model.runner.forward([Span(tokens[:-1], 0, PAGES)], [])
    request = DraftRequest(0, tokens, PAGES, 3, GREEDY, 0.0, None)
    [draft] = load_eagle(config, model).propose([request], lambda count: [])
    assert len(draft.tokens) == 15
    assert max(len(path) for path, _ in paths(draft)) == 2
    siblings = {}
    for path, token in paths(draft):
        siblings.setdefault(tuple(path), []).append(token)
    for path, picked in siblings.items():
        logits = reference.logits(tokens, path)
        slack = 0.2 * logits[logits.isfinite()].std()
        assert torch.allclose(logits[picked], logits.topk(len(picked)).values, atol=slack)


@pytest.mark.parametrize("layout", ["EAGLE", "EAGLE3"])
@pytest.mark.parametrize("shape", [CHAIN, TREE], ids=["chain", "tree"])
def test_drafts_do_not_depend_on_scheduling(target, layout, shape, tmp_path):
    settings = target.head(layout).save(tmp_path) | shape
    prompt, options = TOKENS[:70], {"temperature": 4.0, "seed": 3}
    cold = Session(target, **settings)
    expected = cold.drafts_of(cold.harness.run(prompt, 90, **options))
    assert all(draft.tokens for draft in expected.values())

    for shared in (32, 45, 69):
        cached = Session(target, **settings)
        cached.harness.run([*prompt[:shared], *TOKENS[200:240]], 5)
        reply = cached.harness.run(prompt, 90, **options)
        assert reply.cached_tokens == shared
        assert cached.drafts_of(reply) == expected

    chunked = Session(target, **settings, chunked_prefill_size=16)
    assert chunked.drafts_of(chunked.harness.run(prompt, 90, **options)) == expected

    # Short of pages, a draft is cut down or left out. Its first guess is the same all the same.
    crowded = Session(target, **settings, max_total_tokens=8 * 32)
    crowded.harness.submit(TOKENS[100:200], 150)
    reply = crowded.harness.run(prompt, 90, **options)
    assert reply.retractions
    drafts = crowded.drafts_of(reply)
    comparable = [key for key in drafts.keys() & expected.keys() if drafts[key].tokens]
    assert max(comparable)[0] > 150
    assert all(drafts[key].tokens[0] == expected[key].tokens[0] for key in comparable)
    assert all(drafts[key] == expected[key] for key in comparable if key[0] > 150)


@pytest.mark.parametrize("layout", ["EAGLE", "EAGLE3"])
@pytest.mark.parametrize("shape", [CHAIN, TREE], ids=["chain", "tree"])
@pytest.mark.parametrize("quantization", [None, "int8"])
def test_replies_equal_those_without_speculation(target, layout, shape, quantization, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def run(session):
        # When it is hot, the shared randomness decides, and even a random head often agrees.
        replies = [
            session.harness.submit(prompt, 60, temperature=heat, seed=7, logprobs=LogprobOptions(top=2))
            for prompt, heat in zip(prompts, (0.0, 1.0, 8.0, 12.0), strict=True)
        ]
        session.harness.drain()
        return replies

    prompts = [TOKENS[:length] for length in (1, 31, 50, 64)]
    session = Session(target, quantization=quantization, **target.head(layout).save(tmp_path), **shape)
    replies = run(session)
    assert replies == run(Session(target, quantization=quantization))
    assert sum(reply.drafts.accepted for reply in replies) > 15

    later_guesses_accepted = 0
    for prompt, reply in zip(prompts, replies, strict=True):
        for (length, _), draft in session.drafts_of(reply).items():
            guesses = [token for path, token in paths(draft) if not path]
            later_guesses_accepted += reply.tokens[length - len(prompt)] in guesses[1:]
    assert bool(later_guesses_accepted) == (shape is TREE)


def test_a_tree_changes_nothing_for_a_target_with_a_window_and_a_state(target, tmp_path):
    def run(**settings):
        session = Session(hybrid, **settings)
        replies = [
            session.harness.submit(TOKENS[:length], 70, temperature=12.0, logprobs=LogprobOptions(top=2))
            for length in (1, 31, 64)
        ]
        session.harness.drain()
        return replies

    hybrid = Target(str(tmp_path / "target"), recent.save(tmp_path / "target", "lfm3"))
    replies = run(**target.head("EAGLE").save(tmp_path), **TREE)
    assert replies == run()
    assert 15 < sum(each.drafts.accepted for each in replies) < sum(each.drafts.drafted for each in replies)


def test_requests_that_share_a_prompt_may_outgrow_the_heads_pool(target, tmp_path):
    def run(session):
        session.harness.run(TOKENS[:200], 1)
        replies = [session.harness.submit(TOKENS[:200], 12, temperature=8.0, seed=seed) for seed in range(4)]
        session.harness.drain()
        return replies

    session = Session(target, max_total_tokens=16 * 32, **target.head("EAGLE").save(tmp_path), **TREE)
    assert run(session) == run(Session(target))
    assert {bool(draft.tokens) for draft in session.drafts.values()} == {True, False}
    assert all(draft.tokens for draft in session.drafts_of(session.harness.run(TOKENS[:400], 5)).values())


def test_a_tree_keeps_its_likeliest_tokens():
    tree = GuessTree(max_tokens=4, least_chance=0.1)
    tree.add_children(ROOT, [10, 11, 12], [0.5, 0.3, 0.05])
    assert tree.close_level(3) == [(0, 10, ROOT), (1, 11, ROOT)]
    tree.add_children(0, [20, 21], [0.4, 0.3])
    tree.add_children(1, [30], [0.9])
    assert tree.draft() == Draft([10, 11, 20, 30], [ROOT, ROOT, 0, 1])


@pytest.mark.parametrize(
    ("layout", "changes", "message"),
    [
        ("EAGLE", {"vocab_size": 300}, "vocab_size 300, but the model needs 301"),
        ("EAGLE", {"hidden_size": 64}, "hidden_size 64, but the model needs 128"),
        ("EAGLE", {"hidden_act": "mish"}, "hidden_act"),
        ("EAGLE3", {"target_hidden_size": 64}, "target_hidden_size 64"),
        ("EAGLE3", {"draft_vocab_size": DRAFT_VOCAB + 1}, "d2t"),
        ("EAGLE3", {"norm_before_residual": True}, "norm_before_residual"),
        ("EAGLE3", {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 2, 9]}}, "layer_ids"),
    ],
)
def test_a_head_for_another_model_is_refused(target, layout, changes, message, tmp_path):
    with pytest.raises(StartupError, match=message):
        target.load(**target.head(layout, **changes).save(tmp_path))


@pytest.mark.parametrize("layout", ["EAGLE", "EAGLE3"])
def test_each_missing_tensor_is_named(target, layout, tmp_path):
    for name in target.head(layout).weights.keys() - {"t2d", "fc.bias"}:
        head = target.head(layout)
        del head.weights[name]
        with pytest.raises(StartupError, match=f"no tensor {name}"):
            target.load(**head.save(tmp_path))


def test_damaged_and_misnamed_heads_are_refused(target, tmp_path):
    head = target.head("EAGLE3")
    with pytest.raises(StartupError, match="has the tensors of EAGLE3"):
        target.load(**head.save(tmp_path) | {"speculative_algorithm": "EAGLE"})
    head.weights["d2t"][-1] = VOCAB
    settings = head.save(tmp_path)
    with pytest.raises(StartupError, match="d2t"):
        target.load(**settings)
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(StartupError, match=r"never loaded.*weights_only"):
        target.load(**settings)


def test_an_engine_drafts_with_a_head(model_dir, target, tmp_path):
    options = {"max_new_tokens": 40, "temperature": 8.0, "top_k": -1, "top_p": 1.0, "seed": 1}
    options |= {"ignore_eos": True, "return_logprob": True}
    replies = []
    for settings in (target.head("EAGLE").save(tmp_path) | TREE, {"speculative_algorithm": "NONE"}):
        with Engine(target.folder, tokenizer_path=model_dir, threads=1, **settings) as engine:
            replies += engine.generate(TOKENS[:20], **options)
    assert replies[0].drafts.drafted
    assert (replies[0].token_ids, replies[0].logprobs) == (replies[1].token_ids, replies[1].logprobs)


def test_a_short_output_cuts_a_draft_vocabulary_too(target, tmp_path):
    session = Session(target, **target.head("EAGLE3").save(tmp_path), **TREE, speculative_draft_vocab_size=20)
    reply = session.harness.run(TOKENS[:30], 20)
    assert 3 <= len({token for draft in session.drafts_of(reply).values() for token in draft.tokens}) <= 20


@pytest.mark.parametrize("algorithm", ["EAGLE", "EAGLE3", "STANDALONE"])
def test_drafts_are_the_same_on_shards_after_a_split_and_from_a_disk(
    target, algorithm, tiny_model, tmp_path, monkeypatch
):
    if algorithm == "STANDALONE":
        settings = {"speculative_algorithm": algorithm, "speculative_draft_model_path": target.folder}
        settings["speculative_draft_model_quantization"] = "int4"
    else:
        settings = target.head(algorithm).save(tmp_path / "head") | TREE
    assert_same_drafts_on_every_layout(
        target.folder, tmp_path, monkeypatch, tokenizer_path=tiny_model, **settings
    )


def test_a_draft_model_owns_its_packed_weights_and_its_vocabulary_is_checked(target, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENLOOM_CACHE_DIR", str(tmp_path / "cache"))
    draft = str(shutil.copytree(target.folder, tmp_path / "draft"))
    config, model = target.load(speculative_algorithm="STANDALONE", speculative_draft_model_path=draft)
    factory.load_drafter(config, model)
    assert draft in WeightCache.from_environment().owners()
    monkeypatch.setattr(factory, "_vocab_size", lambda path: None)  # as if the config left it out
    with pytest.raises(StartupError, match="vocab_size of 301, and the target has 300"):
        factory.load_drafter(config, dataclasses.replace(model, vocab_size=300))
