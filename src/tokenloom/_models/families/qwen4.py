"""Qwen4: Qwen3.5's blocks between several gated streams, with sparse attention and a table of n-grams."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Annotated, Literal

import msgspec
import numpy as np

from tokenloom._checkpoints.checkpoint import Checkpoint
from tokenloom._checkpoints.disk_table import DiskTable
from tokenloom._graph.ops import (
    Activate,
    Add,
    Concatenate,
    Convolve,
    Linear,
    LookupNgrams,
    Multiply,
    MultiplyRuns,
    Norm,
    Normalize,
    Op,
    Scale,
    Select,
    Similarity,
    TokenIds,
    split,
)
from tokenloom._models.decoder import Layer
from tokenloom._models.families.qwen3_5 import Blocks
from tokenloom._models.model import Count, Model, Settings, text_settings
from tokenloom._protocol.errors import StartupError

_DEFAULTS = {"num_key_value_heads": 2, "partial_rotary_factor": 1.0}
_EXPERT_DEFAULTS = {"num_experts": 512, "num_experts_per_tok": 10, "indexer_n_heads": 4}
_READ_HERE = ("layer_types", "output_gate_type")  # where Qwen3.5 allows other values
_HASH_CONSTANTS = ("layer_multipliers", "ngram_heads_vocab_sizes", "ngram_heads_offsets")

_Few = Annotated[int, msgspec.Meta(ge=2, le=8)]
_Heads = Annotated[int, msgspec.Meta(gt=0, le=1024)]
_Integer = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class _Config(msgspec.Struct):
    vocab_size: Annotated[int, msgspec.Meta(le=2**24)]  # ids pass through float32
    # "full_attention" is what published configs call the layers with an indexer.
    layer_types: list[Literal["linear_attention", "indexed_attention", "full_attention"]] | None = None
    output_gate_type: Literal["sigmoid", "silu"] | None = None
    hc_count: Annotated[int, msgspec.Meta(ge=2, le=64)] = 4
    hc_lowrank: Count = 320
    indexer_n_heads: _Heads = 16
    indexer_kv_heads: Literal[1] = 1
    indexer_head_dim: _Heads = 256
    indexer_budget: Annotated[int, msgspec.Meta(gt=0, lt=2**31)] = 2048
    indexer_compress_ratio: Literal[1, 2, 4, 8, 16, 32] = 4  # so that no block straddles two pages
    ple_layer_ids: list[Count] | None = None  # counted from 1
    ple_embed_dim: Count | None = None
    ple_conv_kernel_size: _Few = 4
    ngram_size: _Few = 3
    heads_per_ngram: _Heads = 8
    # A GGUF file has these among its metadata.
    ngram_boundary_id: _Integer | None = None
    ngram_constants: dict[str, list[_Integer]] = {}


def describe(settings: Settings, checkpoint: Checkpoint) -> Model:
    return _Stack(settings, {}, checkpoint, has_experts=False).model()


def describe_moe(settings: Settings, checkpoint: Checkpoint) -> Model:
    return _Stack(settings, _EXPERT_DEFAULTS, checkpoint, has_experts=True).model()


class _Stack:
    def __init__(
        self, given: Settings, defaults: Settings, checkpoint: Checkpoint, has_experts: bool
    ) -> None:
        settings = _DEFAULTS | defaults | text_settings(given)
        inherited = {name: value for name, value in settings.items() if name not in _READ_HERE}
        self._blocks = blocks = Blocks(inherited, checkpoint, has_experts)
        self._decoder, self._has_experts = blocks.decoder, has_experts
        self._hidden = blocks.decoder.config.hidden_size
        self._config = config = msgspec.convert(blocks.decoder.settings | settings, _Config)
        blocks.delta_gate = config.output_gate_type or blocks.decoder.activation
        # The n-grams end at the text model's own token, whatever ends a reply.
        self._ends = (given.get("text_config") or given).get("eos_token_id")
        if config.indexer_budget % config.indexer_compress_ratio:
            raise StartupError("indexer_budget in config.json must be a multiple of indexer_compress_ratio.")
        if 2 * len(blocks.decoder.rope.frequencies) > config.indexer_head_dim:
            raise StartupError("indexer_head_dim in config.json is less than what the rope turns.")

    def model(self) -> Model:
        config, decoder, count = self._config, self._decoder, self._decoder.config.num_hidden_layers
        attends = self._blocks.attending(config.layer_types)
        with_ngrams = config.ple_layer_ids or [] if self._has_experts else []
        if max(with_ngrams, default=0) > count:
            raise StartupError(f"ple_layer_ids in config.json go beyond the model's {count} layers.")

        embed = decoder.embed()
        streams: Sequence[Op] = [embed] * config.hc_count
        states: list[Op] = []
        for index in range(count):
            states.append(Concatenate(tuple(streams)))
            layer = Layer(decoder, name := f"layers.{index}", index)
            if index + 1 in with_ngrams:
                streams = self._with_ngrams(f"{name}.ple", streams)
            mixer = self._attention if attends[index] else self._blocks.delta_net
            streams = self._around(f"{name}.attn_hyper_connection", streams, partial(mixer, layer))
            streams = self._around(f"{name}.mlp_hyper_connection", streams, partial(self._blocks.mlp, layer))
        states.append(self._mixed("hyper_connection_mixer", streams, is_last=True)[0])
        return replace(decoder.model(embed, states, None), takes_embeds=not with_ngrams)

    def _around(self, name: str, streams: Sequence[Op], block: Callable[[Op], Op]) -> list[Op]:
        """The block reads a mix of the streams, and each of them gains its own share of the result."""
        x, scores = self._mixed(name, streams)
        result, shares = block(x), split(Scale(Activate(scores, "sigmoid"), 2), [1] * len(streams))
        return [
            Add(stream, MultiplyRuns(result, share)) for stream, share in zip(streams, shares, strict=True)
        ]

    def _mixed(self, name: str, streams: Sequence[Op], is_last: bool = False) -> list[Op]:
        """The mix and, unless it is the last, a score for each stream."""
        stored, count, rank = self._decoder.tensors.under(name), len(streams), self._config.hc_lowrank
        x = Concatenate(tuple(self._normalized(f"{name}.hc_norm", streams)))
        sizes = {"input_mix_weight_down": rank} | ({} if is_last else {"block_inject_weight": count})
        parts = [stored.projection(part, size, x.width, False) for part, size in sizes.items()]
        narrow, *scores = (
            Scale(each, 1 / count) for each in split(Linear("streams", x, parts), [*sizes.values()])
        )
        up = stored.projection("input_mix_weight_up", x.width, rank, False)
        gated = Multiply(x, Activate(Linear("streams", Activate(narrow, "silu"), [up]), "sigmoid"))
        return [Scale(reduce(Add, split(gated, [self._hidden] * count)), 1 / count), *scores]

    def _normalized(self, name: str, streams: Sequence[Op]) -> list[Op]:
        whole = self._decoder.norm(name, len(streams) * self._hidden)
        weights = np.split(whole.weight, len(streams))
        return [Normalize(x, Norm(own, whole.epsilon)) for x, own in zip(streams, weights, strict=True)]

    def _attention(self, layer: Layer, x: Op) -> Op:
        config, stored = self._config, layer.tensors.under("self_attn.indexer")
        dim, block = config.indexer_head_dim, config.indexer_compress_ratio
        widths = [config.indexer_n_heads * dim, dim]
        is_apart = "index_q_proj.weight" in stored  # as in a GGUF file
        sizes = {"q": widths[0], "k": dim} if is_apart else {"qk": sum(widths)}
        parts = [
            stored.projection(f"index_{name}_proj", size, x.width, False) for name, size in sizes.items()
        ]
        queries, keys = split(Linear("indexer", x, parts), widths)
        means = Convolve(keys, np.full((dim, block), 1 / block, np.float32))
        layer.selection = Select(
            layer.normalize("self_attn.indexer.q_layernorm", queries, dim),
            layer.normalize("self_attn.indexer.k_layernorm", means),
            self._decoder.rope,
            block,
            config.indexer_budget // block,
        )
        return self._blocks.attention(layer, x)

    def _with_ngrams(self, name: str, streams: Sequence[Op]) -> list[Op]:
        """Each stream gains the n-grams' value, as far as it resembles their key."""
        config, stored, count = self._config, self._decoder.tensors.under(name), len(streams)
        x = self._ngrams(stored.under("ple_embedding"))
        parts = [
            stored.projection(f"{part}_proj", size * self._hidden, x.width, False)
            for part, size in (("key", count), ("value", 1))
        ]
        *keys, value = split(Linear("n-grams", x, parts), [self._hidden] * (count + 1))
        pairs = self._normalized(f"{name}.norm_key", keys), self._normalized(f"{name}.norm_query", streams)
        gated = [MultiplyRuns(value, Activate(each, "sigmoid")) for each in map(Similarity, *pairs)]

        # The taps are `ngram_size` tokens apart.
        shape = count * self._hidden, 1, config.ple_conv_kernel_size
        taps = np.zeros((shape[0], (shape[-1] - 1) * config.ngram_size + 1), np.float32)
        taps[:, :: config.ngram_size] = stored.floats("conv1d.weight", *shape)[:, 0]
        local = map(Convolve, self._normalized(f"{name}.norm_conv", gated), np.split(taps, count))
        return [
            Add(Add(stream, own), Activate(nearby, "silu"))
            for stream, own, nearby in zip(streams, gated, local, strict=True)
        ]

    def _ngrams(self, stored: Checkpoint) -> Op:
        config, length = self._config, self._config.ngram_size
        heads, width = (length - 1) * config.heads_per_ngram, config.ple_embed_dim or self._hidden
        if width % heads:
            raise StartupError(
                f"ple_embed_dim in config.json must be a multiple of the {heads} n-gram heads."
            )
        multipliers, sizes, offsets = constants = [
            config.ngram_constants.get(name) or stored.integers(name, count).tolist()
            for name, count in zip(_HASH_CONSTANTS, (length, heads, heads), strict=True)
        ]
        count = sum(name.startswith("ngram_embedding.shard_") for name in stored)
        names = [f"ngram_embedding.shard_{index}.weight" for index in range(count)]
        whole = "ngram_embedding.weight"
        holder = self._decoder.tensors if whole in self._decoder.tensors else stored  # the first, in GGUF
        table = DiskTable(holder, names or [whole], width // heads, f"{whole}_scale")
        if [*map(len, constants)] != [length, heads, heads] or not all(
            0 <= first < first + size <= table.shape[0] for first, size in zip(offsets, sizes, strict=True)
        ):
            raise StartupError(f"The n-gram heads do not fit their table of {table.shape[0]:,} rows.")
        boundary = self._boundary()
        # A convolution that only delays its columns keeps the latest ids in the sequence's state.
        recent = Convolve(TokenIds(length, boundary), np.eye(length, dtype=np.float32)[::-1])
        return LookupNgrams(recent, table, boundary, multipliers, sizes, offsets)

    def _boundary(self) -> int:
        ends = self._ends if self._config.ngram_boundary_id is None else self._config.ngram_boundary_id
        first = ends[0] if ends and isinstance(ends, list) else ends
        if not isinstance(first, int) or not 0 <= first < self._config.vocab_size:
            raise StartupError("ple_layer_ids in config.json need an eos_token_id within the vocabulary.")
        return first
