import json
import random

import pytest
import torch

from tests.models.tiny import load, logits_of, save_llama
from tokenloom._backends.cpu import machine
from tokenloom._protocol.errors import StartupError


@pytest.fixture
def folder(tmp_path):
    save_llama(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"architectures": ["MambaForCausalLM"]}, "MambaForCausalLM"),
        ({"hidden_act": "mish"}, "hidden_act"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"intermediate_size": 64}, "gate_proj.weight has shape"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2"),
        ({"num_key_value_heads": 3}, "impossible heads"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic"),
        ({"rope_scaling": {"rope_type": "default", "mrope_section": [4, 6, 6]}}, "mrope_section"),
        ({"is_causal": False}, "is_causal"),
        ({"hidden_act": "\ud800"}, "config.json is not valid"),
        ({"max_position_embeddings": float("inf")}, "config.json is not supported"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quant_method 'hqq'"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused_by_name(folder, changes, cause):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(StartupError, match=cause):
        load(folder)


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_a_truncated_file_is_named(folder, kept):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(StartupError, match=r"model\.safetensors is truncated"):
        load(folder)


def test_a_missing_shard_is_named(tmp_path):
    save_llama(tmp_path, dtype=torch.float32, shard_size="300KB")
    shard = sorted(tmp_path.glob("model-*"))[1]
    shard.unlink()
    with pytest.raises(StartupError, match=shard.name):
        load(tmp_path)


def test_a_damaged_header_is_refused_or_harmless(folder):
    path = folder / "model.safetensors"
    clean, rng, refused = path.read_bytes(), random.Random(0), 0
    for _ in range(200):
        damaged = bytearray(clean)
        damaged[rng.randrange(8 + int.from_bytes(clean[:8], "little"))] = rng.choice(b'0189-",]}\xff')
        path.write_bytes(damaged)
        try:
            assert logits_of(load(folder), [1, 2]).shape == (2, 301)
        except StartupError:
            refused += 1
    assert refused > 150


def test_too_little_memory(folder, monkeypatch):
    with pytest.raises(StartupError, match="Not enough memory: --max-total-tokens"):
        load(folder, max_total_tokens=10**12)
    monkeypatch.setattr(machine, "available_bytes", lambda: 1 << 20)
    with pytest.raises(StartupError, match="Not enough memory: the model needs"):
        load(folder)


def test_a_context_beyond_the_model_is_refused(folder):
    with pytest.raises(StartupError, match=r"2048.*1024"):
        load(folder, context_length=2048)
