"""Qwen3.5's own head as a drafter. A wrong head changes no token, so its logits are checked too."""

import shutil

import numpy as np
import pytest
import torch

from tests.checkpoints.gguf.files import write
from tests.checkpoints.gguf.recent_files import contents
from tests.checkpoints.gguf.test_architectures import assert_close
from tests.cluster import helpers as cluster
from tests.executor.drafting.layouts import assert_same_drafts_on_every_layout
from tests.executor.drafting.multi_token_heads import TorchHead, head_logits
from tests.executor.drafting.test_eagle import CHAIN, TREE, Session, Target, paths
from tests.models import recent
from tests.models.checker import assert_logits_explained
from tests.models.tiny import TOKENS, edit_config, edit_tensors
from tests.support import PROJECT
from tokenloom import StartupError
from tokenloom._protocol.worker import LogprobOptions

NEXTN = {"speculative_algorithm": "NEXTN"}
ARCHITECTURES = {"qwen3_5": "qwen35", "qwen3_5_moe": "qwen35moe"}
HOT = {"temperature": 8.0, "logprobs": LogprobOptions(top=2)}  # so that even a random head often agrees

each_family = pytest.mark.parametrize("family", ARCHITECTURES)


@pytest.fixture(scope="module")
def targets(tmp_path_factory):
    """Each one's `model` is the reference for its head."""
    folders = {family: tmp_path_factory.mktemp("target") for family in ARCHITECTURES}
    return {
        family: Target(str(folder), TorchHead(recent.save(folder, family)).add_to(folder))
        for family, folder in folders.items()
    }


@pytest.fixture
def folder(targets, tmp_path):
    return shutil.copytree(targets["qwen3_5"].folder, tmp_path / "copy")


def logits(path, **settings):
    return head_logits(Target(str(path), None).load(**NEXTN | settings)[1], TOKENS[:64])


@each_family
@pytest.mark.parametrize(("passes", "quantization"), [(1, None), (2, None), (2, "int8")])
def test_logits_match_the_reference(targets, family, passes, quantization, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    target, tokens = targets[family], TOKENS[:200]
    target.model.passes = passes
    found = head_logits(target.load(**NEXTN, quantization=quantization)[1], tokens, passes)
    # In int8 the model itself has a few tokens on an edge, so the worst token says nothing of the head.
    assert_logits_explained(found, target.model, tokens, quantization or "bf16", trained=bool(quantization))


def test_a_draft_holds_the_references_best_guesses(targets):
    target = targets["qwen3_5"]
    session = Session(target, **NEXTN, **CHAIN)
    reply = session.harness.run(TOKENS[:30], 8)
    drafts = session.drafts_of(reply)
    assert len(drafts[33, 3].tokens) == 3
    for (length, _), draft in drafts.items():
        for path, token in paths(draft):
            expected = target.model.logits((TOKENS[:30] + reply.tokens)[:length], path)
            assert expected[token] > expected.max() - 0.1 * expected.std()


@each_family
def test_a_gguf_file_has_the_same_head_within_it_or_beside_it(family, tmp_path):
    every_expert = {"num_experts_per_tok": 6} if "moe" in family else {}  # so that no tie is tipped
    TorchHead(recent.save(tmp_path, family, torch.float32, **every_expert)).add_to(tmp_path, torch.float32)
    metadata, tensors = contents(tmp_path, architecture := ARCHITECTURES[family])
    assert_close(found := logits(write(tmp_path / "both.gguf", metadata, tensors)), logits(tmp_path))

    own = {name: tensors.pop(name) for name in list(tensors) if name.startswith("blk.3.")}
    head = write(tmp_path / "head.gguf", metadata, own)
    counts = {f"{architecture}.block_count": 3, f"{architecture}.nextn_predict_layers": None}
    bare = write(tmp_path / "bare.gguf", metadata | counts, tensors)
    assert np.array_equal(logits(bare, speculative_draft_model_path=str(head)), found)
    with pytest.raises(StartupError, match=r"NEXTN needs a multi-token head, and .* has no mtp\.fc"):
        logits(bare)


def test_a_short_output_has_the_first_tokens_logits(folder):
    assert np.array_equal(logits(folder, speculative_draft_vocab_size=100), logits(folder)[:, :100])


def test_every_spelling_and_layout_gives_the_same_head(folder):
    expected = logits(folder)
    for settings in {"speculative_algorithm": "MTP"}, {"speculative_algorithm": "EAGLE"}:
        assert np.array_equal(logits(folder, **settings), expected)
    assert np.array_equal(logits(folder, speculative_draft_model_path=str(folder)), expected)
    edit_tensors(
        folder / "model.safetensors",
        lambda tensors: {name.replace("model.", "model.language_model."): x for name, x in tensors.items()},
    )
    assert np.array_equal(logits(folder), expected)


@each_family
@pytest.mark.parametrize("shape", [CHAIN, TREE], ids=["chain", "tree"])
def test_drafts_and_replies_do_not_depend_on_scheduling(targets, family, shape):
    target, prompt = targets[family], TOKENS[:70]
    expected = Session(target).harness.run(prompt, 90, **HOT)
    cold = Session(target, **NEXTN, **shape)
    reply = cold.harness.run(prompt, 90, **HOT)
    drafts = cold.drafts_of(reply)
    assert reply == expected
    assert 15 < reply.drafts.accepted < reply.drafts.drafted

    chunked = Session(target, **NEXTN, **shape, chunked_prefill_size=16)
    for hit in 0, 69:
        reply = chunked.harness.run(prompt, 90, **HOT)
        assert (reply, reply.cached_tokens, chunked.drafts_of(reply)) == (expected, hit, drafts)

    # The snapshot at a reply's end follows drafts that were rejected.
    turn = prompt + expected.tokens + TOKENS[100:110]
    resumed, fresh = chunked, Session(target, **NEXTN, **shape)
    replies = [session.harness.run(turn, 20, **HOT) for session in (resumed, fresh)]
    assert [reply.cached_tokens for reply in replies] == [159, 0]
    assert replies[0] == replies[1]
    assert resumed.drafts_of(replies[0]) == fresh.drafts_of(replies[1])


@each_family
def test_samples_in_a_small_pool_are_retracted_and_keep_their_bits(targets, family):
    def run(**settings):
        harness = Session(targets[family], **settings).harness
        replies = [harness.submit(TOKENS[:40], 150, sample_index=index, **HOT) for index in range(6)]
        harness.drain()
        return replies

    replies = run(**NEXTN, **TREE, max_total_tokens=192)
    assert replies == run()
    assert any(reply.retractions for reply in replies) and any(reply.cached_tokens for reply in replies)
    assert 50 < sum(each.drafts.accepted for each in replies) < sum(each.drafts.drafted for each in replies)


def test_an_engine_drafts_with_it_and_outlives_its_worker(folder, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(PROJECT), prepend=":")
    prompts = [cluster.as_prompt(case) for case in cluster.VARIED]
    with cluster.open_engine(folder, tokenizer_path=tiny_model, speculative_algorithm="NONE") as plain:
        expected = plain.generate(prompts)
    with cluster.open_engine(folder, tokenizer_path=tiny_model, **NEXTN) as engine:
        *replies, _ = engine.generate([*prompts, cluster.trapped(tmp_path / "log", at=30)])
        assert cluster.strikes(tmp_path / "log") == 1
        assert cluster.bits(replies) == cluster.bits(expected)
        assert sum(reply.drafts.drafted for reply in replies if reply.drafts) > 0


def test_it_drafts_the_same_on_shards_after_a_split_and_from_a_disk(
    folder, tiny_model, tmp_path, monkeypatch
):
    assert_same_drafts_on_every_layout(folder, tmp_path, monkeypatch, tokenizer_path=tiny_model, **NEXTN)


def test_a_model_without_a_usable_head_is_refused(folder, tiny_model):
    with pytest.raises(StartupError, match=r"EAGLE needs speculative_draft_model_path or .* 'llama'"):
        logits(tiny_model, speculative_algorithm="EAGLE")
    with pytest.raises(StartupError, match="speculative_algorithm does not apply to an embedding model"):
        logits(folder, is_embedding=True)
    edit_config(folder, mtp_use_dedicated_embeddings=True)
    with pytest.raises(StartupError, match="mtp_use_dedicated_embeddings"):
        logits(folder)
    second = {"mtp.layers.1.input_layernorm.weight": torch.zeros(128)}
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors | second)
    with pytest.raises(StartupError, match="several layers"):
        logits(folder)
