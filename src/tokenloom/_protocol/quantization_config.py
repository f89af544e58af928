"""Reads the `quantization_config` of a checkpoint that comes quantized, and refuses what cannot be served.

It yields the codings that the checkpoint may use. Which layer has which, or none, shows in the tensors
themselves, so no list of targets or ignored layers is ever matched against a name.
"""

from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from tokenloom._protocol.errors import StartupError

WHOLE = 2**62
"""As a number of inputs or outputs that share a scale: all of them."""

_Size = Annotated[int, msgspec.Meta(gt=0)]


class Coding(NamedTuple):
    kind: Literal["int", "fp8", "mxfp4"]
    bits: int
    group: int  # inputs that share a scale
    outputs: int = 1  # that share a scale
    has_zeros: bool = False

    def __str__(self) -> str:
        outputs, group = ("all" if count == WHOLE else count for count in (self.outputs, self.group))
        name = f"int{self.bits}" if self.kind == "int" else self.kind
        return f"{name} with a scale for {outputs} by {group}"


class Scheme(NamedTuple):
    layout: Literal["gptq", "gptq_v2", "awq", "rows"]  # `rows` has a stored row for each output
    codings: tuple[Coding, ...]
    also_quantizes: tuple[str, ...] = ()  # what is not a weight, and so is rounded as in any other model


def quantization_config(settings: dict[str, Any]) -> Any:
    text = settings.get("text_config")
    nested = text.get("quantization_config") if isinstance(text, dict) else None
    return settings.get("quantization_config") or settings.get("compression_config") or nested


def read_scheme(config: Any, default_method: str | None = None) -> Scheme:
    try:
        method = (msgspec.convert(config, _Method).quant_method or default_method or "").lower()
        if method not in _READERS:
            raise _refusal(f"quant_method {method!r}", f"tokenloom reads {', '.join(_READERS)}")
        scheme = _READERS[method](config)
    except msgspec.ValidationError as error:
        raise StartupError(f"The quantization_config is not valid: {error}.") from None
    for coding in scheme.codings:
        if coding.kind == "int" and coding.bits not in (2, 4, 8):  # tools disagree on how to pack the rest
            raise _refusal(f"{coding.bits}-bit weights", "they may have 2, 4 or 8 bits")
        if coding.group != WHOLE and (coding.group < 1 or coding.group % 16):
            raise _refusal(f"groups of {coding.group}", "a group is a multiple of 16 inputs, or a whole row")
    return scheme


def _refusal(what: str, remedy: str = "load the original, with --quantization if need be") -> StartupError:
    return StartupError(f"A quantization_config with {what} is not supported; {remedy}.")


def _refuse_options(config: dict[str, Any], *names: str) -> None:
    for name in names:
        if config.get(name):
            raise _refusal(name)


class _Method(msgspec.Struct):
    quant_method: str | None = None


class _Override(msgspec.Struct):
    bits: int | None = None
    group_size: int | None = None
    data_type: str | None = None
    act_bits: int | None = None


class _Packed(_Override):
    """GPTQ's, AWQ's and AutoRound's."""

    w_bit: int = 4  # AWQ's first names
    q_group_size: int = 128
    checkpoint_format: str | None = None
    format: str | None = None
    version: str | None = None  # AWQ's layout, but a release of the other tools
    backend: str | None = None
    packing_format: str | None = None
    pack_dtype: str = "int32"
    dynamic: dict[str, _Override | bool] | None = None
    extra_config: dict[str, _Override] | None = None


def _packed_scheme(config: dict[str, Any], layout: Literal["gptq", "gptq_v2", "awq"]) -> Scheme:
    _refuse_options(config, "is_marlin_format", "adapter", "rotation", "rotation_config", "hadamard_config")
    packed = msgspec.convert(config, _Packed)
    if packed.pack_dtype != "int32":
        raise _refusal(f"pack_dtype {packed.pack_dtype!r}")
    usual = packed.w_bit if packed.bits is None else packed.bits, packed.group_size or packed.q_group_size
    layers = [packed, *(packed.dynamic or {}).values(), *(packed.extra_config or {}).values()]
    codings, also = [], set()
    for layer in layers:
        if isinstance(layer, bool) or (layer.bits or 0) >= 16:
            continue
        if layer.data_type and layer.data_type not in ("int", "int_sym", "int_asym"):
            raise _refusal(f"data_type {layer.data_type!r}")
        bits, group = layer.bits or usual[0], layer.group_size or usual[1]
        if layout == "awq" and bits != 4:
            raise _refusal(f"{bits}-bit AWQ", "AWQ has 4 bits")
        codings.append(Coding("int", bits, WHOLE if group == -1 else group, has_zeros=True))
        if (layer.act_bits or 16) < 16:
            also.add("activations")
    return Scheme(layout, tuple(dict.fromkeys(codings)), tuple(also))


def _gptq(config: dict[str, Any]) -> Scheme:
    packed = msgspec.convert(config, _Packed)
    layout = (packed.checkpoint_format or packed.format or "gptq").lower()
    if layout not in ("gptq", "gptq_v2"):
        raise _refusal(f"checkpoint_format {layout!r}")
    return _packed_scheme(config, "gptq" if layout == "gptq" else "gptq_v2")


def _awq(config: dict[str, Any]) -> Scheme:
    packed = msgspec.convert(config, _Packed)
    layout = (packed.checkpoint_format or packed.format or packed.version or "gemm").lower()
    if layout != "gemm" or packed.backend == "llm-awq":
        name = packed.backend if layout == "gemm" else layout
        raise _refusal(f"AWQ's layout {name!r}", "only gemm is read")
    return _packed_scheme(config, "awq")


def _auto_round(config: dict[str, Any]) -> Scheme:
    packing = msgspec.convert(config, _Packed).packing_format or "auto_round:auto_gptq"
    if packing == "auto_round:auto_gptq":
        return _packed_scheme(config, "gptq")
    if packing == "auto_round:auto_awq":
        return _packed_scheme(config, "awq")
    if packing in ("auto_round", "auto_round:gptqmodel"):
        return _packed_scheme(config, "gptq_v2")
    raise _refusal(f"packing_format {packing!r}")


class _Fp8(msgspec.Struct):
    weight_block_size: tuple[_Size, _Size] | None = None
    fmt: str = "e4m3"
    expert_dtype: str = "fp8"


def _fp8(config: dict[str, Any]) -> Scheme:
    fp8 = msgspec.convert(config, _Fp8)
    if (fp8.fmt, fp8.expert_dtype) != ("e4m3", "fp8"):
        raise _refusal(f"fmt {fp8.fmt!r} and expert_dtype {fp8.expert_dtype!r}", "FP8 is read as e4m3")
    outputs, group = fp8.weight_block_size or (128, 128)
    codings = Coding("fp8", 8, group, outputs), Coding("fp8", 8, WHOLE), Coding("fp8", 8, WHOLE, WHOLE)
    cache = ("keys and values",) if config.get("kv_cache_scheme") else ()
    return Scheme("rows", codings, ("activations", *cache))


class _Weights(msgspec.Struct):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[_Size, _Size] | None = None


class _Group(msgspec.Struct):
    weights: _Weights | None = None
    input_activations: Any = None
    output_activations: Any = None
    format: str | None = None


class _Transform(msgspec.Struct):
    location: str


class _TransformGroup(msgspec.Struct):
    apply: list[_Transform] = []


class _Transforms(msgspec.Struct):
    config_groups: dict[str, _TransformGroup] = {}


class _Sparsity(msgspec.Struct):
    format: str = "dense"


class _Compressed(msgspec.Struct):
    config_groups: dict[str, _Group] = {}
    format: str = "dense"
    kv_cache_scheme: Any = None
    sparsity_config: _Sparsity | None = None
    transform_config: _Transforms | None = None


_COMPRESSED_FORMATS = ("pack", "int", "float", "naive", "mxfp4-pack", "mxfp8")


def _compressed_tensors(config: dict[str, Any]) -> Scheme:
    _refuse_options(config, "moe_sparsity_config")
    compressed = msgspec.convert(config, _Compressed)
    if compressed.sparsity_config and compressed.sparsity_config.format != "dense":
        raise _refusal(f"the sparse format {compressed.sparsity_config.format!r}")
    for transforms in (compressed.transform_config or _Transforms()).config_groups.values():
        for transform in transforms.apply:
            if transform.location not in ("weight_input", "weight_output"):  # which are in the weights
                raise _refusal(f"a transform at {transform.location!r}")
    groups = compressed.config_groups.values()
    also = {
        "activations": any(group.input_activations or group.output_activations for group in groups),
        "keys and values": compressed.kv_cache_scheme,
    }
    return Scheme("rows", tuple(_compressed_codings(compressed)), tuple(filter(also.get, also)))


def _compressed_codings(compressed: _Compressed) -> Iterator[Coding]:
    for group in compressed.config_groups.values():
        if (weights := group.weights) is None:
            continue
        stored = group.format or compressed.format
        if stored not in [f"{name}-quantized" for name in _COMPRESSED_FORMATS]:
            raise _refusal(f"the format {stored!r}")
        size = WHOLE if weights.group_size in (None, -1) else weights.group_size or 0
        strategy = weights.strategy or {None: "tensor", -1: "channel"}.get(weights.group_size, "group")
        shares = {"tensor": (WHOLE, WHOLE), "channel": (1, WHOLE), "group": (1, size)}
        share = weights.block_structure if strategy == "block" else shares.get(strategy)
        if share is None:
            raise _refusal(f"the strategy {strategy!r}")
        outputs, inputs = share
        match weights:
            case _Weights(type="int"):
                yield Coding("int", weights.num_bits, inputs, outputs, not weights.symmetric)
            case _Weights(type="float", num_bits=8, symmetric=True):
                yield Coding("fp8", 8, inputs, outputs)
            case _Weights(type="float", num_bits=4, symmetric=True) if share == (1, 32):
                yield Coding("mxfp4", 4, 32)
            case _:
                kind = f"{'' if weights.symmetric else 'asymmetric '}{weights.num_bits}-bit {weights.type}"
                raise _refusal(f"{kind} weights")


_READERS: dict[str, Callable[[dict[str, Any]], Scheme]] = {
    "gptq": _gptq,
    "awq": _awq,
    "auto-round": _auto_round,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "mxfp4": lambda config: Scheme("rows", (Coding("mxfp4", 4, 32),)),
}
