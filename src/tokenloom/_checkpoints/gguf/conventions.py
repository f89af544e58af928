"""What an architecture's entry is made of, and the names and keys that most of them share with Llama."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, NoReturn

import msgspec

from tokenloom._checkpoints.gguf.model import GgufModel
from tokenloom._protocol.errors import StartupError

Settings = dict[str, Any]

Count = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]
Size = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
Positive = Annotated[float, msgspec.Meta(gt=0, lt=1e30)]

_Factor = Annotated[float, msgspec.Meta(ge=0, lt=1e30)]

QKV = ("attn_q", "attn_k", "attn_v", "attn_qkv")
ATTENTION = (*QKV, "attn_output")
MLP = ("ffn_gate", "ffn_up", "ffn_down")
POOLING_MODES = {1: "mean", 2: "cls", 3: "lasttoken"}
ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")


class Keys:
    """The metadata under the architecture's name."""

    def __init__(self, model: GgufModel) -> None:
        self.model = model
        self._prefix = model.get("general.architecture", str)

    def __call__(self, key: str, kind: Any = Count, *default: Any) -> Any:
        return self.model.get(f"{self._prefix}.{key}", kind, *default)

    def has_tensor(self, name: str) -> bool:
        return name in self.model.tensors

    def has_bias(self, *stems: str) -> bool:
        endings = tuple(f".{stem}.bias" for stem in stems)
        return any(name.endswith(endings) for name in self.model.tensors)

    @property
    def layer_count(self) -> int:
        """Without the multi-token head's, which are stored as further blocks."""
        count: int = self("block_count", Annotated[int, msgspec.Meta(gt=0, le=10_000)])
        heads: int = self("nextn_predict_layers", Annotated[int, msgspec.Meta(ge=0, lt=count)], 0)
        return count - heads

    def by_layer(self, key: str, kind: Any, *default: Any) -> list[Any]:
        """A key that holds a value for each layer, or one for all."""
        found = self(key, kind | list[kind], *default)
        if not isinstance(found, list):
            return [found] * self.layer_count
        if len(found) < self.layer_count:
            self.model.damaged(f"its {self._prefix}.{key} does not have an entry for each layer")
        return found[: self.layer_count]

    def kv_heads(self) -> int:
        """A layer without attention has none."""
        heads: int = self("attention.head_count")
        return max(self.by_layer("attention.head_count_kv", Size, heads)) or heads

    def refuse(self, what: str) -> NoReturn:
        raise StartupError(f"{self.model.path} {what}, which is not supported.")


@dataclass(frozen=True)
class Architecture:
    """`names` has transformers' name for each of GGUF's, which begin `blk.` in a layer.

    An ending such as `.weight` is carried over, unless GGUF's name is listed with it. `{expert}` unstacks a
    tensor, and `{half}` splits each expert's into its gate and its up. `{qkv}` splits one in three.
    """

    model_type: str
    names: Mapping[str, str]
    settings: Callable[[Keys], Settings]
    pairs_rope: bool = False  # the rows of Q and K are reordered, so that the rope turns neighbours
    shifts_norms: bool = False  # 1 is added to each norm's weights, but for a DeltaNet's
    biased: tuple[str, ...] | None = (*ATTENTION, *MLP, "cls.output")  # None: all but the output weights

    def takes_bias(self, stem: str) -> bool:
        return stem != "output" if self.biased is None else stem in self.biased


def layer_names(prefix: str, **names: str) -> dict[str, str]:
    return {f"blk.{theirs}": f"{prefix}.{{layer}}.{ours}" for theirs, ours in names.items()}


def llama_layer(**names: str) -> dict[str, str]:
    return layer_names("model.layers", **names)


LLAMA = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
} | llama_layer(
    attn_norm="input_layernorm",
    attn_q="self_attn.q_proj",
    attn_k="self_attn.k_proj",
    attn_v="self_attn.v_proj",
    attn_qkv="self_attn.{qkv}_proj",
    attn_output="self_attn.o_proj",
    ffn_norm="post_attention_layernorm",
    ffn_gate="mlp.gate_proj",
    ffn_up="mlp.up_proj",
    ffn_down="mlp.down_proj",
)
HEAD_NORMS = llama_layer(attn_q_norm="self_attn.q_norm", attn_k_norm="self_attn.k_norm")
LATER_NORMS = llama_layer(
    ffn_norm="pre_feedforward_layernorm",
    post_attention_norm="post_attention_layernorm",
    post_ffw_norm="post_feedforward_layernorm",
)
EXPERTS = llama_layer(
    ffn_gate_inp="mlp.gate",
    ffn_gate_exps="mlp.experts.{expert}.gate_proj",
    ffn_up_exps="mlp.experts.{expert}.up_proj",
    ffn_down_exps="mlp.experts.{expert}.down_proj",
)


def llama_settings(keys: Keys) -> Settings:
    heads = keys("attention.head_count")
    dim = keys("attention.key_length", Count, max(keys("embedding_length") // heads, 1))
    return {
        "num_key_value_heads": keys.kv_heads(),
        "head_dim": dim,
        "rms_norm_eps": keys("attention.layer_norm_rms_epsilon", Positive),
        "attention_bias": keys.has_bias(*ATTENTION),
        "mlp_bias": keys.has_bias(*MLP),
        "is_causal": keys("attention.causal", bool, True),
        "partial_rotary_factor": keys("rope.dimension_count", Count, dim) / dim,
        "rope_theta": keys("rope.freq_base", Positive, 10000.0),
        "rope_scaling": _rope_scaling(keys),
    }


def _rope_scaling(keys: Keys) -> Settings | None:
    factor = keys("rope.scaling.factor", _Factor, keys("rope.scale_linear", _Factor, 0.0))
    kind = keys("rope.scaling.type", str, "linear") if factor else "none"
    original = keys("rope.scaling.original_context_length", Count, keys("context_length"))
    # Llama 3's scaling is stored as a divisor for each frequency, which is what longrope has too.
    if name := next(filter(keys.has_tensor, ROPE_TENSORS), None):
        if kind not in ("none", "longrope"):
            raise StartupError(
                f"{keys.model.path} has both {name} and {kind!r} scaling, which is not supported."
            )
        return {
            "rope_type": "longrope",
            "short_factor": keys.model.factors(name),
            "attention_factor": keys("rope.scaling.attn_factor", Positive, 1.0),
            "original_max_position_embeddings": keys("context_length") if "freqs" in name else original,
        }
    if keys("rope.scaling.attn_factor", float, 1.0) != 1:
        keys.refuse("has a rope.scaling.attn_factor without a tensor of rope factors")
    if kind == "none":
        return None
    scaling = {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        if 0 <= keys("rope.scaling.yarn_ext_factor", float, 1.0) != 1:  # a negative one stands for none
            keys.refuse("has a rope.scaling.yarn_ext_factor other than 1")
        scaling["original_max_position_embeddings"] = original
        scaling["beta_fast"] = keys("rope.scaling.yarn_beta_fast", Positive, 32.0)
        scaling["beta_slow"] = keys("rope.scaling.yarn_beta_slow", Positive, 1.0)
        # The converter writes either of two settings here. One dampens YaRN's own gain, which is above 1,
        # and the other replaces it.
        gain = keys("rope.scaling.yarn_attn_factor", Positive, 1.0)
        scaling["attention_factor" if gain > 1 else "attn_factor"] = gain
    return scaling


def window_of(keys: Keys) -> int | None:
    return keys("attention.sliding_window", Size, 0) or None


def row_count(model: GgufModel, name: str) -> int:
    """A matrix of one row is stored as a vector."""
    shape = model.shape(name)
    return shape[0] if len(shape) > 1 else 1
