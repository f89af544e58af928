"""The families of `recent.py`. Every window is far shorter than the prompts."""

import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModel, AutoModelForImageTextToText
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.frontend.pooling.samples import assert_same_vectors, states_of
from tests.frontend.pooling.test_recent_models import IDS, MODERNBERT, save_encoder, states
from tests.models.checker import assert_logits_explained, check_family, check_logits, check_same_bits
from tests.models.recent import FAMILIES, FULL, MROPE, SLIDING, YARN, save
from tests.models.tiny import TOKENS, edit_config, edit_tensors, load, logits_of, reference_of
from tokenloom._models.lora import read_adapter
from tokenloom._protocol.errors import StartupError


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Gives a copy of a family's checkpoint, which is written only once."""
    folders = {}

    def copy(family):
        if family not in folders:
            save(folders.setdefault(family, tmp_path_factory.mktemp("saved")), family)
        return shutil.copytree(folders[family], tmp_path_factory.mktemp("copy") / "model")

    return copy


def bits(folder):
    return logits_of(load(folder, threads=1), TOKENS[:70]).tobytes()


@pytest.mark.parametrize("family", FAMILIES)
def test_matches_transformers_with_the_same_bits_on_every_path(saved, family):
    check_family(saved(family))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        (
            "qwen3_5",
            {"rope_parameters": MROPE | YARN, "linear_num_value_heads": 2, "linear_conv_kernel_dim": 3},
        ),
        ("qwen4", {"rope_parameters": MROPE | YARN, "indexer_compress_ratio": 1, "attention_bias": True}),
        (
            "qwen4_moe",
            {"model_type": "qwen4_exp_text", "ple_layer_ids": [1, 3], "ple_embed_dim": 60, "ngram_size": 4}
            | {"ple_conv_kernel_size": 2, "eos_token_id": [TOKENS[5], 2], "indexer_compress_ratio": 8},
        ),
        ("lfm2_moe", {"use_expert_bias": False, "norm_topk_prob": False, "routed_scaling_factor": 2.0}),
        ("lfm3", {"use_sandwich_norm": False, "use_attention_gate": False, "attention_bias": True}),
        ("granite 4", {"position_embedding_type": "nope", "num_local_experts": 4, "num_experts_per_tok": 2}),
    ],
)
def test_the_other_options(tmp_path, family, changes):
    check_logits(save(tmp_path, family, **changes), tmp_path, TOKENS[:300])


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        (
            "qwen4",
            {"layer_types": ["linear_attention", FULL], "num_attention_heads": 24, "num_key_value_heads": 4}
            | {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "hc_count": 4, "hc_lowrank": 320}
            | {"indexer_n_heads": 16, "indexer_head_dim": 256, "indexer_budget": 256},
        ),
        (
            "gemma4_unified",
            {"layer_types": [SLIDING, FULL], "num_attention_heads": 16, "num_key_value_heads": 8}
            | {"global_head_dim": 512},
        ),
    ],
)
def test_heads_of_the_published_sizes(tmp_path, family, sizes):
    check_logits(save(tmp_path, family, num_hidden_layers=2, head_dim=256, **sizes), tmp_path, TOKENS[:400])
    check_same_bits(tmp_path)


@pytest.mark.parametrize("value", [float("nan"), 100.0, 1e30])
def test_a_damaged_decay_rate_is_refused(saved, value):
    folder, damaged = saved("qwen3_5"), {"model.layers.2.linear_attn.A_log": torch.full((6,), value)}
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors | damaged)
    with pytest.raises(StartupError, match=r"\(A_log\) of layer 2"):
        load(folder)


@pytest.mark.parametrize(
    ("family", "dropped", "added"),
    [
        ("qwen3_5", ["layer_types"], {"full_attention_interval": 2}),
        ("qwen4_moe", [], {"layer_types": ["linear_attention", FULL, "linear_attention"]}),
        ("qwen4", ["layer_types"], {"full_attention_interval": 2}),
        (
            "gemma4 with experts",
            ["per_layer_config"],
            {"global_head_dim": 64, "num_global_key_value_heads": 1},
        ),
        ("gemma4 E", ["per_layer_config"], {"global_head_dim": 64, "num_global_key_value_heads": 1}),
        (
            "lfm2",
            ["layer_types", "rope_parameters", "tie_word_embeddings", "intermediate_size"],
            {"full_attn_idxs": [1], "block_ff_dim": 200, "tie_embedding": True},
        ),
        (
            "gpt_oss",
            ["rope_parameters", "layer_types"],
            {"rope_theta": 1e4, "rope_scaling": YARN | {"truncate": False}},
        ),
        ("granite 4", ["rope_parameters"], {"layer_types": ["attention"] * 2, "rope_scaling": None}),
    ],
)
def test_a_config_as_it_was_published_gives_the_same_model(saved, family, dropped, added):
    folder = saved(family)
    expected = bits(folder)
    edit_config(folder, *dropped, **added)
    assert bits(folder) == expected


@pytest.mark.parametrize(
    ("family", "model_type"),
    [
        ("qwen3_5", "qwen3_5"),
        ("qwen3_5_moe", "qwen3_5_moe"),
        ("qwen4", "qwen4"),
        ("qwen4_moe", "qwen4_moe"),
        ("gemma4 E", "gemma4"),
        ("gemma4_unified", "gemma4_unified"),
        ("lfm2", "lfm2_vl"),
        ("lfm3", "lfm3_vl"),
        ("ministral3", "mistral3"),
    ],
)
def test_the_text_side_of_a_multimodal_checkpoint(saved, tmp_path, family, model_type):
    """Its towers are never read, so they are left empty."""
    text = reference_of(folder := saved(family)).to(torch.bfloat16)
    tied = text.config.tie_word_embeddings
    config = AutoConfig.for_model(model_type, text_config=text.config.to_dict(), tie_word_embeddings=tied)
    with torch.device("meta"):
        whole = AutoModelForImageTextToText.from_config(config)
    whole.model.language_model, whole.lm_head = text.model, text.lm_head
    tensors = {name: torch.zeros(1) if each.is_meta else each for name, each in whole.state_dict().items()}
    whole.save_pretrained(tmp_path, state_dict=tensors | {"mtp.fc.weight": torch.zeros(1)})
    assert bits(tmp_path) == bits(folder)


def test_modernbert_takes_a_sliding_window_before_local_attention(tmp_path):
    save_encoder(tmp_path, AutoModel, "modernbert", **MODERNBERT)
    edit_config(tmp_path, sliding_window=3)
    reference = AutoModel.from_pretrained(tmp_path).requires_grad_(False)
    assert reference.config.local_attention == 6
    assert_same_vectors(states(tmp_path), states_of(reference, IDS))


def test_gpt_oss_in_mxfp4_is_the_model_that_transformers_unpacks(saved):
    folder, random = saved("gpt_oss"), torch.Generator().manual_seed(0)

    def pack(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            count, inputs, outputs = tensors.pop(name).shape
            shape = count, outputs, inputs // 32
            tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), generator=random, dtype=torch.uint8)
            tensors[f"{name}_scales"] = torch.randint(121, 124, shape, generator=random, dtype=torch.uint8)
        return tensors

    reference = reference_of(folder)
    edit_tensors(folder / "model.safetensors", pack)
    edit_config(folder, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]})
    packed = load_file(folder / "model.safetensors")
    for name, parameter in reference.named_parameters():
        if name.endswith("_proj"):
            parameter.copy_(convert_moe_packed_tensors(packed[f"{name}_blocks"], packed[f"{name}_scales"]))
    tokens = TOKENS[:300]
    assert_logits_explained(logits_of(load(folder, threads=1), tokens), reference, tokens, "int8")


def test_an_adapter_finds_the_queries_and_gates_that_take_turns(saved, tmp_path):
    folder, tokens = saved("qwen3_5"), TOKENS[:200]
    targets = ["q_proj", "in_proj_qkv", "in_proj_a", "out_proj"]
    torch.manual_seed(0)
    tuned = get_peft_model(reference_of(folder), LoraConfig(target_modules=targets, init_lora_weights=False))
    tuned.save_pretrained(tmp_path)
    runner = load(folder, threads=1)
    files = (
        (tmp_path / "adapter_config.json").read_text(),
        (tmp_path / "adapter_model.safetensors").read_bytes(),
    )
    runner.add_adapter(1, read_adapter(*files, runner.adapter_targets(), None))
    reference = tuned.requires_grad_(False).base_model.model
    assert_logits_explained(logits_of(runner, tokens, adapter=1), reference, tokens, "bf16")


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("qwen3_5", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("qwen3_5", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3_5", {"linear_num_key_heads": 4}, "linear_num_key_heads"),
        ("qwen3_5", {"layer_types": [FULL, SLIDING, FULL]}, "layer_types"),
        ("qwen4", {"indexer_compress_ratio": 3}, "indexer_compress_ratio"),
        ("qwen4", {"indexer_budget": 50}, "indexer_budget"),
        ("qwen4", {"indexer_kv_heads": 2}, "indexer_kv_heads"),
        ("qwen4", {"indexer_head_dim": 8}, "indexer_head_dim"),
        ("qwen4_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen4_moe", {"ple_layer_ids": [4]}, "ple_layer_ids"),
        ("qwen4_moe", {"ple_embed_dim": 126}, "ple_embed_dim"),
        ("qwen4_moe", {"eos_token_id": None}, "eos_token_id"),
        ("gemma4 E", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4 E", {"num_kv_shared_layers": 3}, "num_kv_shared_layers"),
        ("gemma4 E", {"per_layer_config": {"2": {"sliding_window": 9}}}, "sliding_window"),
        ("gemma4 E", {"rope_scaling": {"rope_type": "linear", "factor": 2}}, "rope_scaling"),
        ("gemma4 E", {"vocab_size_per_layer_input": 300}, "vocab_size_per_layer_input"),
        ("lfm2", {"is_causal": False}, "is_causal"),
        ("granite 4", {"layer_types": ["mamba", "attention"]}, "Mamba"),
        (
            "ministral3",
            {"model_type": "mistral3", "architectures": [], "text_config": {"model_type": "mistral4"}},
            "mistral4",
        ),
    ],
)
def test_an_option_that_is_not_implemented_is_refused_by_name(saved, family, changes, cause):
    edit_config(folder := saved(family), **changes)
    with pytest.raises(StartupError, match=cause):
        load(folder)
