"""The blocks of decoders whose settings and tensors are named as Llama's are."""

from collections.abc import Callable, Sequence
from typing import Annotated, Literal

import msgspec

from tokenloom._checkpoints.checkpoint import Checkpoint
from tokenloom._checkpoints.weights import rows
from tokenloom._graph.ops import (
    Activation,
    Add,
    Attend,
    Convolve,
    Embed,
    Expert,
    Linear,
    Norm,
    Normalize,
    Op,
    Projection,
    Rope,
    Rotate,
    Route,
    Select,
    StoreKv,
    gated,
    split,
)
from tokenloom._models.model import Count, Model, Settings, activation_named, by_layer, refuse_bidirectional
from tokenloom._models.rope import RopeSettings, read_rope
from tokenloom._protocol.errors import StartupError

_EMBEDDINGS = "embed_tokens.weight"
_BODIES = ("model", "", "model.language_model", "language_model")  # where the layers may be
_MLP = ("gate_proj", "up_proj", "down_proj")
_DEFAULTS = {"hidden_act": "silu", "max_position_embeddings": 2048, "tie_word_embeddings": False}


class _Config(msgspec.Struct):
    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Annotated[int, msgspec.Meta(gt=0, le=10_000)]  # lists by layer precede any tensor
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    rms_norm_eps: float = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False


class _Windows(msgspec.Struct):
    sliding_window: Count | None = None
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None


class Decoder:
    """One checkpoint's sizes and tensors. `settings` has its family's defaults where they are not Llama's."""

    def __init__(
        self,
        settings: Settings,
        checkpoint: Checkpoint,
        *,
        prefix: str | None = None,  # of the body's tensors, if they are in none of the usual places
        rope_of: Callable[[Settings], RopeSettings] = read_rope,
        partial_rope: bool = False,
        norm_offset: int = 0,  # what is added to the stored weights of every norm
        activation_option: str = "hidden_act",
        is_causal: bool = True,
    ) -> None:
        self.settings = settings = _DEFAULTS | settings
        if is_causal:
            refuse_bidirectional(settings)
        self.is_causal = is_causal
        self.config = config = msgspec.convert(settings, _Config)
        if prefix is None:
            if f"language_model.model.{_EMBEDDINGS}" in checkpoint:  # beside a tower, with its own lm_head
                checkpoint = checkpoint.under("language_model")
            prefix = next((body for body in _BODIES if _EMBEDDINGS in checkpoint.under(body)), "model")
        self.tensors = checkpoint.under(prefix)
        self._checkpoint, self._embeddings_name = checkpoint, f"{prefix}.{_EMBEDDINGS}".lstrip(".")
        self._norm_offset, self._activation_option = norm_offset, activation_option

        self.queries = queries = config.num_attention_heads
        self.keys = config.num_key_value_heads or queries
        self.dim = dim = config.head_dim or config.hidden_size // queries
        _check_heads(queries, self.keys, dim)
        self._rope_settings = rope = rope_of(settings)
        if rope.partial_rotary_factor != 1 and not partial_rope:
            raise StartupError("partial_rotary_factor in config.json is not supported for this family.")
        self.rope = rope.rope(dim)
        settings["max_position_embeddings"] = rope.positions

    @property
    def activation(self) -> Activation:
        return activation_named(self.settings[self._activation_option], self._activation_option)

    def norm(self, name: str, width: int | None = None) -> Norm:
        weight = self.tensors.vector(f"{name}.weight", width or self.config.hidden_size)
        return Norm(weight + self._norm_offset if self._norm_offset else weight, self.config.rms_norm_eps)

    def windows(self, slides: Callable[[int], bool] = lambda index: True) -> list[int | None]:
        """Each layer's. `slides` tells which layers have one, for a config without `layer_types`."""
        config, count = msgspec.convert(self.settings, _Windows), self.config.num_hidden_layers
        if config.layer_types is None:
            return [config.sliding_window if slides(index) else None for index in range(count)]
        kinds = by_layer(config.layer_types, count)
        return [config.sliding_window if kind == "sliding_attention" else None for kind in kinds]

    def embed(self, scale: float = 1.0) -> Embed:
        return Embed(self.tensors.tensor(_EMBEDDINGS, self.config.vocab_size, self.config.hidden_size), scale)

    def stack(
        self, apply: "Callable[[Layer, Op], Op]", embed: Embed | None = None, final_norm: str = "norm"
    ) -> Model:
        """The embeddings, then each layer as `apply` describes it, then the final norm."""
        embed = embed or self.embed()
        states: list[Op] = [embed]
        for index in range(self.config.num_hidden_layers):
            states.append(apply(Layer(self, f"layers.{index}", index), states[-1]))
        return self.model(embed, states, self.norm(final_norm))

    def model(self, embed: Embed, states: Sequence[Op], final_norm: Norm | None) -> Model:
        rope = self._rope_settings
        reason = f"not supported with longrope, whose factors change after {rope.positions} positions"
        return Model(
            self.settings,
            embed,
            states,
            final_norm,
            self._checkpoint,
            self._embeddings_name,
            longest_context_reason=reason if rope.rope_type == "longrope" else "",
            is_causal=self.is_causal,
        )


class Layer:
    """The blocks of one layer. Each takes the names of its tensors below the layer's own."""

    def __init__(self, decoder: Decoder, name: str, index: int) -> None:
        self.index = index
        self.tensors = decoder.tensors.under(name)
        self._decoder, self._config, self._name = decoder, decoder.config, name
        self.keys, self.dim = decoder.keys, decoder.dim
        self.selection: Select | None = None  # of the keys that its attention sees

    def use_heads(self, keys: int, dim: int) -> None:
        """For a layer whose KV heads are not those of the rest."""
        _check_heads(self._decoder.queries, keys, dim)
        self.keys, self.dim = keys, dim

    def linear(self, label: str, name: str, x: Op, outputs: int, biased: bool = False) -> Op:
        return Linear(label, x, [self.tensors.projection(name, outputs, x.width, biased)])

    def pre_norm(self, x: Op, attention: Callable[[Op], Op], mlp: Callable[[Op], Op]) -> Op:
        """The usual layer: each block reads the normalised stream, and is added onto it."""
        x = Add(x, attention(self.normalize("input_layernorm", x)))
        return Add(x, mlp(self.normalize("post_attention_layernorm", x)))

    def normalize(self, name: str, x: Op, width: int | None = None) -> Op:
        """A `width` below that of `x` is for a norm of each head."""
        return Normalize(x, self._decoder.norm(f"{self._name}.{name}", width or x.width))

    def attention(
        self,
        x: Op,
        rope: Rope | None,
        window: int | None = None,
        scale: float | None = None,
        normalizes_heads: bool = False,
        mutual: bool = False,
    ) -> Op:
        queries, keys, values = self.qkv(x)
        if normalizes_heads:
            queries = self.normalize("self_attn.q_norm", queries, self.dim)
            keys = self.normalize("self_attn.k_norm", keys, self.dim)
        return self.out(self.attend(queries, keys, values, rope, window, scale, mutual))

    def qkv(self, x: Op, biased: bool | None = None, joined_as: str = "") -> list[Op]:
        """`biased` overrides attention_bias. `joined_as` names one matrix that holds all three."""
        decoder, biased = self._decoder, self._config.attention_bias if biased is None else biased
        widths = [count * self.dim for count in (decoder.queries, self.keys, self.keys)]
        named = (
            {joined_as: sum(widths)}
            if joined_as
            else dict(zip(("q_proj", "k_proj", "v_proj"), widths, strict=True))
        )
        parts = [
            self.tensors.projection(f"self_attn.{name}", size, x.width, biased)
            for name, size in named.items()
        ]
        return split(Linear("qkv", x, parts), widths)

    def attend(
        self,
        queries: Op,
        keys: Op,
        values: Op,
        rope: Rope | None,
        window: int | None = None,
        scale: float | None = None,
        mutual: bool = False,
    ) -> Attend:
        dim = self.dim
        if rope:
            queries, keys = Rotate(queries, dim, rope), Rotate(keys, dim, rope)
        kv, is_causal = StoreKv(keys, values, dim), self._decoder.is_causal
        return Attend(queries, kv, scale, window, is_causal, mutual=mutual, selection=self.selection)

    def out(self, x: Op, biased: bool | None = None) -> Op:
        biased = self._config.attention_bias if biased is None else biased
        projection = self.tensors.projection("self_attn.o_proj", self._config.hidden_size, x.width, biased)
        return Linear("out", x, [projection])

    def convolve(self, name: str, x: Op, taps: int, biased: bool = False) -> Op:
        weights = self.tensors.floats(f"{name}.weight", x.width, 1, taps).reshape(x.width, taps)
        return Convolve(x, weights, self.tensors.vector(f"{name}.bias", x.width) if biased else None)

    def mlp(
        self,
        x: Op,
        gate_and_up: Sequence[Projection] = (),
        *,
        name: str = "mlp",
        inner: int | None = None,
        parts: Sequence[str] = _MLP,  # the names of the gate, up and down
    ) -> Op:
        inner, biased = inner or self._config.intermediate_size, self._config.mlp_bias
        stored = self.tensors.under(name)
        gate, up = gate_and_up or [stored.projection(part, inner, x.width, biased) for part in parts[:2]]
        down = stored.projection(parts[-1], x.width, inner, biased)
        return Linear("down", gated("gate/up", x, gate, up, self._decoder.activation), [down])

    def route(
        self, name: str, x: Op, count: int, chosen: int, renormalize: bool = True, biased: bool = False
    ) -> Route:
        if chosen > count:
            raise StartupError(
                f"num_experts_per_tok is {chosen} in config.json, but there are {count} experts."
            )
        return Route(x, self.tensors.projection(name, count, x.width, biased), chosen, renormalize)

    def experts(self, name: str, count: int, inner: int, parts: Sequence[str] = _MLP) -> list[Expert]:
        """They are stored one by one, or stacked with each gate above its up."""
        stored, hidden = self.tensors.under(name), self._config.hidden_size
        if "gate_up_proj" in stored:
            return self.stacked_experts(f"{name}.gate_up_proj", f"{name}.down_proj", count, inner)
        shapes = dict(zip(parts, [(inner, hidden), (inner, hidden), (hidden, inner)], strict=True))
        return [
            Expert(*(Projection(stored.tensor(f"{i}.{part}.weight", *shapes[part])) for part in parts))
            for i in range(count)
        ]

    def stacked_experts(self, gate_and_up: str, down: str, count: int, inner: int) -> list[Expert]:
        joined = self.tensors.tensor(gate_and_up, count, 2 * inner, self._config.hidden_size)
        downs = self.tensors.tensor(down, count, self._config.hidden_size, inner)
        weights = [(rows(joined[i], 0, inner), rows(joined[i], inner, inner), downs[i]) for i in range(count)]
        return [Expert(*map(Projection, parts)) for parts in weights]


def _check_heads(queries: int, keys: int, dim: int) -> None:
    if queries % keys or dim % 2 or not 0 < dim <= 1024:
        raise StartupError(
            f"config.json has impossible heads: {queries} over {keys} KV heads, of size {dim}."
        )
