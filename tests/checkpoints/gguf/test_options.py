"""What a file may hold beyond its family's usual tensors and keys works, is refused, or is logged."""

from types import SimpleNamespace

import numpy as np
import pytest

from tests.checkpoints.gguf.files import contents, write
from tests.checkpoints.gguf.test_architectures import FAMILIES, logits, save
from tests.models.tiny import load
from tokenloom._frontend.requests.defaults import read_defaults
from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.errors import StartupError

YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 2.0}


@pytest.fixture(scope="module")
def qwen2(tmp_path_factory):
    return contents(save(tmp_path_factory.mktemp("original"), "qwen2"), "qwen2")


@pytest.mark.parametrize("family", ["llama with biases", "qwen3"])
def test_fused_queries_keys_and_values_are_taken_apart(tmp_path, family):
    folder = save(tmp_path / "original", family)
    metadata, tensors = contents(folder, FAMILIES[family][0])
    for name in [name for name in tensors if ".attn_q." in name]:
        parts = [tensors.pop(name.replace("attn_q", f"attn_{part}")) for part in "qkv"]
        tensors[name.replace("attn_q", "attn_qkv")] = np.concatenate(parts)
    assert np.array_equal(logits(write(tmp_path / "model.gguf", metadata, tensors)), logits(folder))


@pytest.mark.parametrize("name", ["output.bias", "blk.1.attn_output.bias", "blk.0.attn_norm.bias"])
def test_a_bias_that_the_family_would_drop_is_refused(tmp_path, qwen2, name):
    metadata, tensors = qwen2
    with pytest.raises(StartupError, match=f"has the tensor '{name}'"):
        load(write(tmp_path / "model.gguf", metadata, tensors | {name: np.ones(128, np.float32)}))


@pytest.mark.parametrize(
    "keys", [{"rope.scaling.attn_factor": 1.5}, YARN | {"rope.scaling.yarn_ext_factor": 0.5}]
)
def test_a_rope_option_that_is_not_implemented_is_refused(tmp_path, qwen2, keys):
    metadata, tensors = qwen2
    added = {f"qwen2.{key}": value for key, value in keys.items()}
    with pytest.raises(StartupError, match=list(keys)[-1]):
        load(write(tmp_path / "model.gguf", metadata | added, tensors))


def test_sampling_defaults_are_taken_as_llama_cpp_means_them_or_else_logged(tmp_path, qwen2, caplog):
    metadata, tensors = qwen2
    added = {"general.sampling.temp": -1.0, "general.sampling.top_k": -5, "general.sampling.mirostat": 2}
    path = write(tmp_path / "model.gguf", metadata | added | {"tokenizer.ggml.suppress_tokens": [7]}, tensors)
    sampling = read_defaults(EngineConfig(model_path=str(path)), SimpleNamespace(config={})).sampling
    assert (sampling.temperature, sampling.top_k) == (0, -1)
    assert "not applied: suppress_tokens [7], mirostat 2." in caplog.text


def test_a_file_is_refused_as_an_eagle_head(tmp_path, qwen2):
    path = write(tmp_path / "model.gguf", *qwen2)
    with pytest.raises(StartupError, match="is a GGUF file, which is not supported"):
        load(path, speculative_algorithm="EAGLE3", speculative_draft_model_path=str(path))
