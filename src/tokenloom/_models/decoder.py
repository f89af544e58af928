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
    Embed,
    Expert,
    Linear,
    Norm,
    Normalize,
    Op,
    Projection,
    Rope,
    Rotate,
    StoreKv,
    gated,
    split,
)
from tokenloom._models.model import Count, Model, Settings, activation_named, refuse_bidirectional
from tokenloom._models.rope import RopeSettings, read_rope
from tokenloom._protocol.errors import StartupError

_EMBEDDINGS = "embed_tokens.weight"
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
        prefix: str | None = None,  # of the body's tensors, if they are neither under `model` nor bare
        rope_of: Callable[[Settings], RopeSettings] = read_rope,
        partial_rope: bool = False,
        norm_offset: int = 0,  # what is added to the stored weights of every norm
        activation_option: str = "hidden_act",
    ) -> None:
        self.settings = settings = _DEFAULTS | settings
        refuse_bidirectional(settings)
        self.config = config = msgspec.convert(settings, _Config)
        if prefix is None:
            prefix = "" if _EMBEDDINGS in checkpoint and f"model.{_EMBEDDINGS}" not in checkpoint else "model"
        self.tensors = checkpoint.under(prefix)
        self._checkpoint, self._embeddings_name = checkpoint, f"{prefix}.{_EMBEDDINGS}".lstrip(".")
        self._norm_offset, self._activation_option = norm_offset, activation_option

        self.queries = queries = config.num_attention_heads
        self.keys = keys = config.num_key_value_heads or queries
        self.dim = dim = config.head_dim or config.hidden_size // queries
        if queries % keys or dim % 2 or not 0 < dim <= 1024:
            raise StartupError(
                f"config.json has impossible heads: {queries} over {keys} KV heads, of size {dim}."
            )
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
        if len(config.layer_types) != count:
            raise StartupError("layer_types in config.json must have an entry for each layer.")
        return [config.sliding_window if kind == "sliding_attention" else None for kind in config.layer_types]

    def stack(self, apply: "Callable[[Layer, Op], Op]", embedding_scale: float = 1.0) -> Model:
        """The embeddings, then each layer as `apply` describes it, then the final norm."""
        config, rope = self.config, self._rope_settings
        embed = Embed(
            self.tensors.tensor(_EMBEDDINGS, config.vocab_size, config.hidden_size), embedding_scale
        )
        states: list[Op] = [embed]
        for index in range(config.num_hidden_layers):
            states.append(apply(Layer(self, f"layers.{index}", index), states[-1]))
        reason = f"not supported with longrope, whose factors change after {rope.positions} positions"
        return Model(
            self.settings,
            embed,
            states,
            self.norm("norm"),
            self._checkpoint,
            self._embeddings_name,
            longest_context_reason=reason if rope.rope_type == "longrope" else "",
        )


class Layer:
    """The blocks of one layer. Each takes the names of its tensors below the layer's own."""

    def __init__(self, decoder: Decoder, name: str, index: int) -> None:
        self.index = index
        self.tensors = decoder.tensors.under(name)
        self._decoder, self._config, self._name = decoder, decoder.config, name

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
    ) -> Op:
        queries, keys, values = self.qkv(x)
        if normalizes_heads:
            queries = self.normalize("self_attn.q_norm", queries, self._decoder.dim)
            keys = self.normalize("self_attn.k_norm", keys, self._decoder.dim)
        return self.out(self.attend(queries, keys, values, rope, window, scale))

    def qkv(self, x: Op, biased: bool | None = None, joined_as: str = "") -> list[Op]:
        """`biased` overrides attention_bias. `joined_as` names one matrix that holds all three."""
        decoder, biased = self._decoder, self._config.attention_bias if biased is None else biased
        widths = [count * decoder.dim for count in (decoder.queries, decoder.keys, decoder.keys)]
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
    ) -> Op:
        dim = self._decoder.dim
        if rope:
            queries, keys = Rotate(queries, dim, rope), Rotate(keys, dim, rope)
        return Attend(queries, StoreKv(keys, values, dim), scale, window)

    def out(self, x: Op, biased: bool | None = None) -> Op:
        biased = self._config.attention_bias if biased is None else biased
        projection = self.tensors.projection("self_attn.o_proj", self._config.hidden_size, x.width, biased)
        return Linear("out", x, [projection])

    def mlp(self, x: Op, gate_and_up: Sequence[Projection] = ()) -> Op:
        inner, biased = self._config.intermediate_size, self._config.mlp_bias
        gate, up = gate_and_up or [
            self.tensors.projection(f"mlp.{name}_proj", inner, x.width, biased) for name in ("gate", "up")
        ]
        down = self.tensors.projection("mlp.down_proj", x.width, inner, biased)
        return Linear("down", gated("gate/up", x, gate, up, self._decoder.activation), [down])

    def experts(self, name: str, count: int, inner: int) -> list[Expert]:
        """They are stored one by one, or stacked with each gate above its up."""
        stored, hidden = self.tensors.under(name), self._config.hidden_size
        if "gate_up_proj" in stored:
            joined = stored.tensor("gate_up_proj", count, 2 * inner, hidden)
            down = stored.tensor("down_proj", count, hidden, inner)
            weights = [
                (rows(joined[i], 0, inner), rows(joined[i], inner, inner), down[i]) for i in range(count)
            ]
        else:
            weights = [
                (
                    stored.tensor(f"{i}.gate_proj.weight", inner, hidden),
                    stored.tensor(f"{i}.up_proj.weight", inner, hidden),
                    stored.tensor(f"{i}.down_proj.weight", hidden, inner),
                )
                for i in range(count)
            ]
        return [Expert(*map(Projection, parts)) for parts in weights]
