"""Adapters against peft, and those that must be refused."""

import shutil

import pytest
import torch

from tests.models.adapters import save_adapter
from tests.models.checker import assert_logits_explained, divergence_of
from tests.models.test_families import save
from tests.models.tiny import TOKENS, edit_config, edit_tensors, load, logits_of
from tokenloom._models import lora_patterns
from tokenloom._models.lora import read_adapter
from tokenloom._protocol.errors import RequestError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

PROMPT = TOKENS[:150]
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


def deltas_of(runner, folder, max_rank=None):
    config, weights = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    return read_adapter(config.read_text(), weights.read_bytes(), runner.adapter_targets(), max_rank)


def check_adapted(model, adapter, reference, quantization=None):
    runner = load(model, threads=1, quantization=quantization)
    runner.add_adapter(1, deltas_of(runner, adapter))
    adapted, plain = (logits_of(runner, PROMPT, adapter=number) for number in (1, 0))
    assert_logits_explained(adapted, reference, PROMPT, quantization or "bf16")
    assert divergence_of(plain, reference, PROMPT) > 3 * divergence_of(adapted, reference, PROMPT)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    save(folder, "llama")
    save_adapter(folder, folder / "adapter")
    return folder


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("llama", {"use_rslora": True, "r": 33}),
        ("llama", {"target_modules": ["v_proj", "up_proj"], "layers_to_transform": [1], "r": 1}),
        (
            "llama",
            {"rank_pattern": {"k_proj": 7, r"1\.mlp\..*": 2}, "alpha_pattern": {r"^model\.layers\.0.*": 2}},
        ),
        ("qwen2", {}),
        # Its only mixture comes last, so a near tie between experts cannot spread to later tokens.
        ("qwen3_moe, partly dense", {"target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"]}),
        ("gemma3", {}),
        ("phi3", {}),
        ("gpt2", {"fan_in_fan_out": True}),
    ],
)
def test_matches_peft(tmp_path, family, options):
    save(tmp_path, family)
    reference = save_adapter(tmp_path, tmp_path / "adapter", **options)
    check_adapted(tmp_path, tmp_path / "adapter", reference)


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_on_a_quantized_base(llama, tmp_path, quantization):
    reference = save_adapter(llama, tmp_path, lora_alpha=12)
    check_adapted(llama, tmp_path, reference, quantization)


def test_an_adapter_saved_in_bfloat16_from_the_bare_model(llama, tmp_path):
    reference = save_adapter(llama, tmp_path)
    edit_tensors(
        tmp_path / "adapter_model.safetensors",
        lambda found: {
            name.replace(".model.layers", ".layers"): value.bfloat16() for name, value in found.items()
        },
    )
    check_adapted(llama, tmp_path, reference)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"bias": "all"}, "bias 'all'"),
        ({"lora_bias": True}, "lora_bias"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights 'pissa'"),
        ({"trainable_token_indices": [1]}, "trainable_token_indices"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens"),
        ({"target_modules": ["lm_head"]}, "lm_head"),
        ({"r": 9}, "rank 9, above --max-lora-rank 8"),
    ],
)
def test_what_peft_can_do_and_we_cannot_is_refused_by_name(llama, tmp_path, options, cause):
    save_adapter(llama, tmp_path, **options)
    with pytest.raises(RequestError, match=cause):
        deltas_of(load(llama), tmp_path, max_rank=8)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        ({"peft_type": "IA3"}, "IA3"),
        ({"r": 5}, "at rank 5 this model needs"),
        ({"r": "big"}, r"\$\.r"),
        ({"lora_alpha": 1e300}, "infinity"),
        ({"rank_pattern": {"(": 2}}, "bad pattern"),
        (
            lambda found: found | {f"{QUERY}.lora_A.weight": torch.ones(4, 64)},
            r"q_proj have the shapes \(4, 64\)",
        ),
        (lambda found: found | {f"{QUERY}.lora_A.weight": torch.ones(4, 128) * torch.nan}, "NaN"),
        (lambda found: found | {f"{QUERY}.lora_A.weight": torch.ones(4, 128).long()}, "I64"),
        (lambda found: found | {f"{QUERY}.lora_A.weight": torch.ones(0, 128)}, "unusable shape"),
        (lambda found: {name: value for name, value in found.items() if "lora_A" in name}, "only one"),
        (lambda found: {name.replace(".1.", ".2."): value for name, value in found.items()}, r"layers\.2"),
        (lambda found: {}, "no tensors"),
        (-1, "truncated"),
        (20, "truncated"),
    ],
)
def test_a_damaged_or_foreign_adapter_is_refused(llama, tmp_path, damage, cause):
    folder = shutil.copytree(llama / "adapter", tmp_path / "adapter")
    weights = folder / "adapter_model.safetensors"
    if isinstance(damage, dict):
        edit_config(folder, file="adapter_config.json", **damage)
    elif isinstance(damage, int):
        weights.write_bytes(weights.read_bytes()[:damage])
    else:
        edit_tensors(weights, damage)
    with pytest.raises(RequestError, match=cause):
        deltas_of(load(llama), folder)


def test_a_pattern_that_would_backtrack_for_ever_is_refused(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(lora_patterns, "_MOST_SECONDS", 0.05)
    folder = shutil.copytree(llama / "adapter", tmp_path / "adapter")
    edit_config(folder, file="adapter_config.json", alpha_pattern={"((.*)*)*!": 2})
    with pytest.raises(RequestError, match=r"bad pattern '.*!': matching takes more than"):
        deltas_of(load(llama), folder)


@pytest.mark.filterwarnings("error::FutureWarning")
def test_the_first_pattern_wins_and_an_odd_one_matches_without_a_warning():
    modules, patterns = ["a.q_proj", "a.k_proj", "a.qk_proj"], {"[[q]_proj": 1, "._proj": 2}
    assert lora_patterns.values_by_module(modules, patterns) == {"a.q_proj": 1, "a.k_proj": 2}
