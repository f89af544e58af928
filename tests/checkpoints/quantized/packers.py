"""Quantizes a saved checkpoint in the layouts that no tool at hand writes, a code at a time."""

import re
import shutil
from functools import partial

import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import FP4_VALUES

from tests.models.tiny import edit_config

MATRICES = r"(_proj|c_attn|c_fc|query|key|value|dense)(\.weight)?$"


def words(codes, bits):
    """Packs along the last axis, lowest bits first."""
    codes = torch.nn.functional.pad(codes.long(), (0, -codes.shape[-1] % (32 // bits)))
    return (codes.unflatten(-1, (-1, 32 // bits)) << torch.arange(0, 32, bits)).sum(-1).int()


def rounded(weight, bits, group, shuffled):
    """Codes, zeros, scales, each input's group, and the values that they stand for."""
    width, top = weight.shape[1], 2**bits - 1
    indices = (torch.randperm(width) if shuffled else torch.arange(width)) // (width if group < 0 else group)
    parts = [weight[:, indices == index] for index in range(indices.max() + 1)]
    low, high = (torch.stack([end(part, 1) for part in parts], 1) for end in (torch.amin, torch.amax))
    low[::37], high[1::37] = 0, 0  # so that some zeros are at either end of their range
    scales = ((high - low) / top).half()
    zeros = (-low / scales).round().clamp(0, top)
    codes = (weight / scales[:, indices] + zeros[:, indices]).round().clamp(0, top)
    return codes, zeros, scales, indices.int(), (codes - zeros[:, indices]) * scales[:, indices]


def gptq(weight, bits=4, group=32, shuffled=False, less_one=True):
    codes, zeros, scales, indices, values = rounded(weight, bits, group, shuffled)
    zeros = words(zeros.T, bits) - less_one * words(torch.ones(32 // bits), bits)  # as GPTQModel does
    return {"qweight": words(codes, bits).T, "qzeros": zeros, "scales": scales.T, "g_idx": indices}, values


def awq(weight, group=32):
    codes, zeros, scales, _, values = rounded(weight, 4, group, False)
    codes, zeros = (each.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]] for each in (codes, zeros))
    return {
        "qweight": words(codes.flatten(1), 4),
        "qzeros": words(zeros.flatten(1), 4),
        "scales": scales.T,
    }, values


def reordered_compressed(weight, bits=4):
    """compressed-tensors' `actorder="group"`, with the unpacked zeros of its early releases."""
    codes, zeros, scales, indices, values = rounded(weight, bits, 32, True)
    return {
        "weight_packed": words(codes, bits),
        "weight_scale": scales,
        "weight_zero_point": (zeros - 2 ** (bits - 1)).char(),
        "weight_g_idx": indices,
    }, values


def fp8(weight, block=(48, 64), name="weight_scale_inv", exponents=False, squeezed=False):
    rows, columns = (torch.arange(size) // step for size, step in zip(weight.shape[-2:], block, strict=True))
    scales = (1 + torch.rand(*weight.shape[:-2], rows[-1] + 1, columns[-1] + 1)) * weight.abs().max() / 448
    scales = scales.log2().ceil().exp2() if exponents else scales
    spread = scales[..., rows, :][..., columns]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    stored = scales.to(torch.float8_e8m0fnu) if exponents else scales
    return {"weight": codes, name: stored.squeeze() if squeezed else stored}, codes.float() * spread


def mxfp4(weight):
    blocks, table = weight.unflatten(-1, (-1, 32)), torch.tensor(FP4_VALUES)
    exponents = (blocks.abs().amax(-1, keepdim=True) / 6).log2().ceil()
    codes = ((blocks / exponents.exp2())[..., None] - table).abs().argmin(-1)
    pairs = (codes[..., ::2] | codes[..., 1::2] << 4).byte()
    tensors = {"weight_blocks": pairs, "weight_scales": (exponents[..., 0] + 127).byte()}
    return tensors, (table[codes] * exponents.exp2()).flatten(-2)


def _gptq_case(config=None, **options):
    settings = {
        "quant_method": "gptq",
        "bits": options.get("bits", 4),
        "group_size": options.get("group", 32),
    }
    return partial(gptq, **options), settings | {"desc_act": options.get("shuffled", False)} | (config or {})


def _compressed_case(bits):
    weights = {
        "num_bits": bits,
        "symmetric": False,
        "strategy": "group",
        "group_size": 32,
        "actorder": "group",
    }
    config = {"format": "pack-quantized", "config_groups": {"a": {"targets": ["Linear"], "weights": weights}}}
    return partial(reordered_compressed, bits=bits), config | {"quant_method": "compressed-tensors"}


_FP8 = {"quant_method": "fp8"}
CASES = {
    "gptq": _gptq_case(),
    "gptq by row": _gptq_case(group=-1),
    "gptq v2": _gptq_case({"checkpoint_format": "gptq_v2"}, group=16, less_one=False),
    "gptq desc_act": _gptq_case(group=64, shuffled=True),
    "gptq 8 bits desc_act": _gptq_case(bits=8, shuffled=True),
    "gptq 2 bits desc_act": _gptq_case(bits=2, shuffled=True),
    "awq": (awq, {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}),
    "compressed actorder": _compressed_case(4),
    "compressed 8 bits actorder": _compressed_case(8),
    "fp8 blocks": (fp8, _FP8 | {"weight_block_size": [48, 64]}),
    "fp8 exponents": (partial(fp8, exponents=True), _FP8 | {"weight_block_size": [48, 64]}),
    "fp8 rows": (partial(fp8, block=(1, 9999), name="weight_scale"), {"quant_method": "fbgemm_fp8"}),
    "fp8 tensors": (partial(fp8, block=(9999, 9999), name="weight_scale", squeezed=True), _FP8),
    "mxfp4": (mxfp4, {"quant_method": "mxfp4"}),
}


def quantize(folder, case, matrices=MATRICES, inputs_first=False, seed=0):
    """Quantizes in place. Returns a folder in it, with the float32 model that the codes stand for."""
    (pack, config), plain = CASES[case], shutil.copytree(folder, folder / "plain")
    stored, exact = {}, {}
    torch.manual_seed(seed)
    for name, weight in load_file(folder / "model.safetensors").items():
        if not re.search(matrices, name):
            exact[name] = weight.float()
            stored[name] = exact[name] if "fp8" in case else weight  # so that all products are float32
            continue
        tensors, values = pack(weight.float().T if inputs_first else weight.float())
        exact[name] = (values.T if inputs_first else values).contiguous()
        for part, tensor in tensors.items():
            ending = part if name.endswith("weight") else part.removeprefix("weight")  # stacked experts
            stored[name.removesuffix("weight") + ending] = tensor.contiguous()
    for target, tensors in (folder, stored), (plain, exact):
        save_file(tensors, target / "model.safetensors", {"format": "pt"})
    edit_config(folder, quantization_config=config)
    return plain
