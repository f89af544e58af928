"""Checkpoints that the compressed-tensors package writes, against its own decompression."""

import pytest
import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import save_file

from tests.checkpoints.quantized.oracle import check_served, check_values
from tests.models.tiny import save_llama
from tokenloom._graph.weights import Grouped

IGNORED = ["lm_head", "re:.*1.self_attn.k_proj"]


def group(targets=("Linear",), **weights):
    return {"targets": list(targets), "weights": weights}


def preset(name):
    return preset_name_to_scheme(name, ["Linear"])


SCHEMES = {
    **{name: [preset(name)] for name in ("W4A16", "W4A16_ASYM", "W8A16", "W2A16", "W8A8", "W4A8")},
    **{name: [preset(name)] for name in ("FP8", "FP8_DYNAMIC", "FP8_BLOCK", "MXFP4A16", "MXFP8")},
    "zeros by channel": [group(num_bits=8, strategy="channel", symmetric=False)],
    "zeros by tensor": [group(num_bits=4, strategy="tensor", symmetric=False)],
    "integer blocks": [group(num_bits=8, strategy="block", block_structure=[32, 64])],
    "bytes with zeros": [
        group(num_bits=8, strategy="channel", symmetric=False)
        | {"input_activations": {"strategy": "token", "dynamic": True}}
    ],
    "mixed": [
        group(["re:.*(q|o|gate)_proj"], num_bits=4, group_size=32, symmetric=False),
        group(["re:.*(k|up)_proj"], num_bits=8, group_size=64),
        group(["re:.*(v|down)_proj"], type="float", strategy="channel"),
    ],
}


def write(model, folder, groups):
    """Rounds to the nearest, as llm-compressor does without data. Returns the decompressed model's folder."""
    names = {name for name, _ in model.named_parameters()}
    config = QuantizationConfig(
        config_groups={f"group_{i}": each for i, each in enumerate(groups)}, ignore=IGNORED
    )
    apply_quantization_config(model, config)
    for module in model.modules():
        if scheme := getattr(module, "quantization_scheme", None):
            rows, columns = (*module.weight_scale.shape, 1)[:2]
            blocks = module.weight.view(rows, len(module.weight) // rows, columns, -1)
            scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), scheme.weights)
            module.weight_scale.data.copy_(scales.view_as(module.weight_scale))
            if hasattr(module, "weight_zero_point"):
                module.weight_zero_point.data.copy_(zeros.view_as(module.weight_zero_point))
    model.config.save_pretrained(plain := folder / "plain")
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    tensors = {name: tensor.contiguous() for name, tensor in model.state_dict().items() if name in names}
    save_file(tensors, plain / "model.safetensors", {"format": "pt"})
    return plain


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_values_are_those_that_it_decompresses(tmp_path, scheme):
    model = save_llama(tmp_path, intermediate_size=256).to(torch.bfloat16)
    dtypes = check_values(tmp_path, write(model, tmp_path, SCHEMES[scheme]))
    assert len(dtypes) == 13


def test_a_mixed_model_is_served_as_it_decompresses(tmp_path):
    plain = write(save_llama(tmp_path, intermediate_size=256), tmp_path, SCHEMES["mixed"])
    assert check_values(tmp_path, plain)["model.layers.0.mlp.up_proj.weight"] == Grouped(8, 64, "f32")
    check_served(tmp_path, plain)
