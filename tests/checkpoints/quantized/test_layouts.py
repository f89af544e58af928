"""Every layout gives its exact values, and every damaged one a clear sentence."""

import json

import pytest
import torch

from tests.checkpoints.quantized.oracle import check_served, check_values
from tests.checkpoints.quantized.packers import CASES, quantize
from tests.models.checker import check_same_bits
from tests.models.tiny import edit_config, edit_tensors, load, save_llama
from tokenloom._protocol.errors import StartupError

DOWN = "model.layers.1.mlp.down_proj"


def save(folder, case, inner=224):
    """Its inner width is no multiple of 64, so that the last of such groups is short."""
    save_llama(folder, intermediate_size=inner)
    return quantize(folder, case)


@pytest.mark.parametrize("case", CASES)
def test_the_values_are_exact(tmp_path, case):
    assert len(check_values(tmp_path, save(tmp_path, case, inner=1120))) == 14


@pytest.mark.parametrize("case", CASES)
def test_it_is_served_with_the_same_bits_on_every_path(tmp_path, case):
    check_served(tmp_path, save(tmp_path, case), "f32" if "fp8" in case else "blocks")
    check_same_bits(tmp_path)


@pytest.mark.parametrize(
    ("case", "file", "config", "weights"),
    [
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 32}, "model"),
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 32}, "gptq_model-4bit-32g"),
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 32, "model_file_base_name": "w4"}, "w4"),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}, "model"),
    ],
)
def test_the_first_tools_kept_the_config_in_a_file_of_its_own(tmp_path, case, file, config, weights):
    plain = save(tmp_path, case)
    edit_config(tmp_path, "quantization_config")
    (tmp_path / file).write_text(json.dumps(config))
    (tmp_path / "model.safetensors").rename(tmp_path / f"{weights}.safetensors")
    assert len(check_values(tmp_path, plain)) == 14


def spoiled(value):
    def edit(tensor):
        tensor.view(-1)[-1] = value
        return tensor

    return edit


@pytest.mark.parametrize(
    ("case", "part", "edit", "cause"),
    [
        ("gptq", "qweight", lambda t: t[1:], r"qweight has shape \(27, 128\), but .* \(28, 128\)"),
        ("gptq", "qweight", torch.Tensor.float, "qweight is 'F32', but should be I32"),
        ("gptq", "qzeros", lambda t: t[:, 1:], "qzeros has shape"),
        ("gptq", "qzeros", None, "no tensor .*qzeros"),
        ("gptq", "scales", torch.Tensor.t, "scales has shape"),
        ("gptq", "scales", spoiled(torch.nan), "not finite"),
        ("gptq", "g_idx", lambda t: t[1:], "g_idx has shape"),
        ("gptq", "g_idx", spoiled(7), "g_idx is damaged: .* from 0 to 6"),
        ("gptq desc_act", "g_idx", spoiled(-1), "g_idx is damaged"),
        ("gptq desc_act", "g_idx", torch.zeros_like, "g_idx is damaged"),
        ("awq", "qweight", torch.Tensor.t, "qweight has shape"),
        ("awq", "scales", spoiled(torch.inf), "not finite"),
        ("compressed actorder", "weight_zero_point", None, "no tensor .*weight_zero_point"),
        ("compressed actorder", "weight_zero_point", lambda t: t + 8, "weight_zero_point is damaged"),
        ("compressed actorder", "weight_scale", lambda t: t[:, :0], "weight_scale has shape"),
        ("compressed actorder", "weight_packed", torch.Tensor.byte, "weight_packed is 'U8'"),
        ("fp8 blocks", "weight", lambda t: t.to(torch.float8_e5m2), "weight is 'F8_E5M2'"),
        ("fp8 blocks", "weight", torch.Tensor.bfloat16, "weight is 'BF16'"),
        ("fp8 blocks", "weight", spoiled(torch.nan), "not finite"),
        ("fp8 blocks", "weight_scale_inv", None, "no tensor .*weight_scale"),
        ("fp8 blocks", "weight_scale_inv", lambda t: t[1:], "weight_scale_inv has shape"),
        ("fp8 exponents", "weight_scale_inv", spoiled(torch.nan), "not finite"),
        ("mxfp4", "weight_scales", spoiled(255), "not finite"),
        ("mxfp4", "weight_blocks", lambda t: t[1:], "weight_blocks has shape"),
    ],
)
def test_a_damaged_tensor_is_named(tmp_path, case, part, edit, cause):
    def damage(tensors):
        tensor = tensors.pop(f"{DOWN}.{part}")
        return tensors | ({f"{DOWN}.{part}": edit(tensor).contiguous()} if edit else {})

    save(tmp_path, case)
    edit_tensors(tmp_path / "model.safetensors", damage)
    with pytest.raises(StartupError, match=cause) as refusal:
        load(tmp_path, threads=1)
    assert DOWN in str(refusal.value)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"bits": 8}, "qweight has shape"),
        ({"group_size": 128}, "scales has shape"),
        ({"dynamic": {"+:.*": {"group_size": 96}}}, "fits int4 .* by 64 and int4 .* by 96 alike"),
    ],
)
def test_tensors_must_fit_exactly_one_declared_coding(tmp_path, changes, cause):
    save(tmp_path, "gptq desc_act")
    edit_config(tmp_path, quantization_config=CASES["gptq desc_act"][1] | changes)
    with pytest.raises(StartupError, match=cause):
        load(tmp_path)


def test_an_activation_that_awq_has_scaled_is_refused(tmp_path):
    save(tmp_path, "awq")
    scales = {"model.layers.0.mlp.act.scales": torch.ones(224)}
    edit_tensors(tmp_path / "model.safetensors", lambda tensors: tensors | scales)
    with pytest.raises(StartupError, match=r"scaled activation, .*act\.scales"):
        load(tmp_path)
