"""Families, adapters, shards and updates work on a quantized checkpoint as on any other."""

import mmap
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoConfig, AutoModel

from tests.backends.oracle import states
from tests.checkpoints.quantized.oracle import check_served, check_values
from tests.checkpoints.quantized.packers import quantize
from tests.models.adapters import save_adapter
from tests.models.checker import assert_logits_explained
from tests.models.test_families import FAMILIES, save
from tests.models.test_lora import deltas_of
from tests.models.tiny import TOKENS, edit_config, edit_tensors, load, logits_of, save_llama, save_model
from tests.worker.tensor.test_sharding import SHARED_BYTES, open_shard
from tokenloom import Engine, TokenloomError
from tokenloom._backends.runner import Span

PROMPT = TOKENS[:70]


@pytest.mark.parametrize(
    ("family", "case"),
    [
        ("phi3", "gptq desc_act"),
        ("phi3", "fp8 blocks"),
        ("qwen3_moe", "gptq desc_act"),
        ("gpt2", "gptq"),
        ("qwen2", "awq"),
    ],
)
def test_a_family(tmp_path, family, case):
    save(tmp_path, family)
    plain = quantize(tmp_path, case, inputs_first=family == "gpt2")
    check_served(tmp_path, plain, "f32" if "fp8" in case else "blocks")


@pytest.mark.parametrize("case", ["mxfp4", "fp8 blocks"])
def test_stacked_experts(tmp_path, case):
    model_type, settings = FAMILIES["qwen3_moe"]
    model = save_model(tmp_path / "apart", model_type, **settings | {"moe_intermediate_size": 64})
    model.save_pretrained(folder := tmp_path / "stacked", save_original_format=False)
    plain = quantize(folder, case, matrices=r"experts\.")
    assert len(check_values(folder, plain)) == 4
    check_served(folder, plain, "f32" if "fp8" in case else "blocks")


def test_embeddings_and_a_head(tmp_path):
    save_llama(tmp_path)
    plain = quantize(tmp_path, "compressed 8 bits actorder", matrices="embed_tokens|lm_head|k_proj|up_proj")
    assert len(check_values(tmp_path, plain)) == 6
    check_served(tmp_path, plain)


def test_a_quantized_head_is_used_though_the_config_ties_it(tmp_path):
    save_llama(tmp_path)
    plain = quantize(tmp_path, "gptq", matrices="lm_head|_proj")
    edit_config(tmp_path, tie_word_embeddings=True)
    check_served(tmp_path, plain)


def test_an_encoder(tmp_path):
    settings = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 96}
    AutoModel.from_config(AutoConfig.for_model("bert", vocab_size=301, **settings)).save_pretrained(tmp_path)
    plain = quantize(tmp_path, "fp8 blocks")
    assert len(check_values(tmp_path, plain)) == 13
    found, wanted = (states(load(folder, threads=1), Span(PROMPT, 0, [])) for folder in (tmp_path, plain))
    assert found.tobytes() == wanted.tobytes()


def test_an_adapter_matches_peft(tmp_path):
    save(tmp_path, "phi3")
    reference = save_adapter(quantize(tmp_path, "gptq desc_act"), tmp_path / "adapter")
    runner = load(tmp_path, threads=1)
    runner.add_adapter(1, deltas_of(runner, tmp_path / "adapter"))
    assert_logits_explained(logits_of(runner, TOKENS[:200], adapter=1), reference, TOKENS[:200], "blocks")


@pytest.mark.parametrize(
    ("family", "case"), [("phi3", "gptq desc_act"), ("qwen3_moe", "awq"), ("llama", "fp8 blocks")]
)
def test_shards_give_the_logits_of_one(tmp_path, family, case):
    save(tmp_path, family)
    quantize(tmp_path, case)
    memory = mmap.mmap(-1, SHARED_BYTES)
    backends, runners = zip(*(open_shard(tmp_path, shard, 2, memory) for shard in range(2)), strict=True)
    groups = backends[0].cache_groups()
    with ThreadPoolExecutor(2) as threads:
        found, _ = threads.map(lambda runner: logits_of(runner, PROMPT, groups=groups), runners)
    assert found.tobytes() == logits_of(load(tmp_path, threads=1), PROMPT).tobytes()


def test_an_engine_sleeps_and_is_updated_from_disk_but_not_from_floats(tmp_path, model_dir):
    first, second, damaged = (tmp_path / name for name in ("first", "second", "damaged"))
    for folder, case in (first, "gptq desc_act"), (second, "awq"):
        save_llama(folder, vocab_size=49152)
        shutil.copy(model_dir / "tokenizer.json", folder)
        quantize(folder, case)
    name = "model.layers.0.mlp.up_proj"
    edit_tensors(
        shutil.copytree(second, damaged) / "model.safetensors",
        lambda found: found | {f"{name}.scales": found[f"{name}.scales"] * torch.nan},
    )

    def reply():
        return engine.generate("One, two,", max_new_tokens=8, temperature=0)[0].text

    with Engine(first, threads=1, max_total_tokens=256) as engine:
        before = reply()
        engine.release_memory_occupation()
        engine.resume_memory_occupation()
        with pytest.raises(TokenloomError, match=f"{name}.weight cannot be sent to a quantized model"):
            engine.update_weights_from_tensor({f"{name}.weight": torch.ones(200, 128)})
        with pytest.raises(TokenloomError, match=f"{name}.* not finite"):
            engine.update_weights_from_disk(damaged)
        assert reply() == before
        engine.update_weights_from_disk(second)
        assert reply() != before
        engine.update_weights_from_disk(first)
        assert reply() == before
