import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenloom._protocol.errors import StartupError
from tokenloom._protocol.model_types import check_servable
from tokenloom._protocol.quantization_config import read_scheme

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
AWQ = GPTQ | {"quant_method": "awq"}
AUTO_ROUND = GPTQ | {"quant_method": "auto-round"}


def compressed(format="pack-quantized", **weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 128} | weights}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"group_0": group}}


def transformed(location):
    return compressed() | {"transform_config": {"config_groups": {"u": {"apply": [{"location": location}]}}}}


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "quant_method 'bitsandbytes'"),
        ({"bits": 4, "group_size": 64}, "quant_method ''"),
        ("gptq", "is not valid"),
        (GPTQ | {"bits": "four"}, r"\$\.bits"),
        (GPTQ | {"bits": 3}, "3-bit weights"),
        (GPTQ | {"group_size": 24}, "groups of 24"),
        (GPTQ | {"group_size": -16}, "groups of -16"),
        (GPTQ | {"dynamic": {"+:.*mlp.*": {"bits": 5}}}, "5-bit weights"),
        (GPTQ | {"checkpoint_format": "marlin"}, "'marlin'"),
        (GPTQ | {"is_marlin_format": True}, "is_marlin_format"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype 'int16'"),
        (GPTQ | {"adapter": {"name": "lora"}}, "adapter"),
        (AWQ | {"version": "GEMV"}, "'gemv'"),
        (AWQ | {"backend": "llm-awq"}, "'llm-awq'"),
        (AWQ | {"bits": 8}, "8-bit AWQ"),
        (AUTO_ROUND | {"packing_format": "mlx"}, "packing_format 'mlx'"),
        (AUTO_ROUND | {"data_type": "nv_fp"}, "data_type 'nv_fp'"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "'e5m2'"),
        ({"quant_method": "fp8", "weight_block_size": [0, 128]}, "weight_block_size"),
        (compressed("nvfp4-pack-quantized"), "'nvfp4-pack-quantized'"),
        (compressed("marlin-24"), "'marlin-24'"),
        (compressed("dense"), "'dense'"),
        (compressed(strategy="tensor_group"), "'tensor_group'"),
        (compressed(type="float", num_bits=8, symmetric=False), "asymmetric 8-bit float"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "'sparse-24-bitmask'"),
        (transformed("input"), "transform at 'input'"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(config, cause):
    for place in {"quantization_config": config}, {"text_config": {"quantization_config": config}}:
        with pytest.raises(StartupError, match=cause):
            check_servable({"model_type": "llama"} | place)


def test_what_changes_nothing_in_the_weights_is_no_reason_to_refuse():
    usual = read_scheme(compressed())
    assert read_scheme(transformed("weight_input")) == usual
    assert read_scheme(compressed() | {"sparsity_config": {}, "transform_config": {}}) == usual
    assert read_scheme(compressed() | {"kv_cache_scheme": {"num_bits": 8}}).also_quantizes == (
        "keys and values",
    )
    assert read_scheme(GPTQ | {"dynamic": {"-:.*": {}, "head": False}, "version": "0.7"}) == read_scheme(GPTQ)


KEYS = st.sampled_from(
    ["bits", "group_size", "format", "dynamic", "config_groups", "weights", "strategy", "weight_block_size"]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.sampled_from(["block", "group", "pack-quantized"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)


@settings(derandomize=True, deadline=None)
@given(st.sampled_from([GPTQ, AWQ, AUTO_ROUND, compressed(), {"quant_method": "fp8"}]), KEYS, VALUES)
def test_a_damaged_config_is_refused_or_gives_usable_codings(config, key, value):
    try:
        scheme = read_scheme(config | {key: value})
    except StartupError:
        return
    assert all(coding.group > 0 and coding.outputs > 0 and 32 % coding.bits == 0 for coding in scheme.codings)
