"""GPT-2: learned positions, layer norms, an ungated MLP, and matrices stored with a row for each input."""

import math

import msgspec

from tokenloom._checkpoints.checkpoint import Checkpoint
from tokenloom._graph.ops import Activate, Add, Attend, Embed, Linear, Lookup, Normalize, Op, StoreKv, split
from tokenloom._models.model import (
    Count,
    Model,
    Settings,
    activation_named,
    layer_norm,
    refuse_bidirectional,
    refuse_options,
)
from tokenloom._protocol.errors import StartupError

_DEFAULTS = {"activation_function": "gelu_new", "tie_word_embeddings": True}
_OWN_NAMES = {
    "vocab_size": "vocab_size",
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}


class _Config(msgspec.Struct):
    vocab_size: Count = 50257
    n_positions: Count = 1024
    n_embd: Count = 768
    n_layer: Count = 12
    n_head: Count = 12
    n_inner: Count | None = None
    layer_norm_epsilon: float = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False


def describe(settings: Settings, checkpoint: Checkpoint) -> Model:
    refuse_options(settings, "add_cross_attention")
    refuse_bidirectional(settings)
    renamed = {own: settings[common] for common, own in _OWN_NAMES.items() if common in settings}
    config = msgspec.convert(settings | renamed, _Config)
    settings = _DEFAULTS | settings | {common: getattr(config, own) for common, own in _OWN_NAMES.items()}
    hidden, inner = config.n_embd, config.n_inner or 4 * config.n_embd
    dim, rest = divmod(hidden, config.n_head)
    if rest or dim > 1024:
        raise StartupError(f"config.json has impossible heads: {config.n_head} in {hidden}.")
    activation = activation_named(settings["activation_function"], "activation_function")
    prefix = (
        "" if "wte.weight" in checkpoint and "transformer.wte.weight" not in checkpoint else "transformer"
    )
    tensors = checkpoint.under(prefix)

    def linear(label: str, name: str, x: Op, outputs: int) -> Op:
        return Linear(label, x, [tensors.projection(name, outputs, x.width, biased=True, inputs_first=True)])

    def normalize(name: str, x: Op) -> Op:
        return Normalize(x, layer_norm(tensors, name, hidden, config.layer_norm_epsilon))

    embed = Embed(tensors.tensor("wte.weight", config.vocab_size, hidden))
    states: list[Op] = [
        Add(embed, Lookup(tensors.tensor("wpe.weight", config.n_positions, hidden), "position"))
    ]
    for index in range(config.n_layer):
        layer, x = f"h.{index}", states[-1]
        scale = 1 / math.sqrt(dim) if config.scale_attn_weights else 1.0
        scale /= index + 1 if config.scale_attn_by_inverse_layer_idx else 1
        qkv = linear("qkv", f"{layer}.attn.c_attn", normalize(f"{layer}.ln_1", x), 3 * hidden)
        queries, keys, values = split(qkv, [hidden] * 3)
        attended = Attend(queries, StoreKv(keys, values, dim), scale)
        x = Add(x, linear("out", f"{layer}.attn.c_proj", attended, hidden))
        widened = Activate(
            linear("up", f"{layer}.mlp.c_fc", normalize(f"{layer}.ln_2", x), inner), activation
        )
        states.append(Add(x, linear("down", f"{layer}.mlp.c_proj", widened, hidden)))
    final_norm = layer_norm(tensors, "ln_f", hidden, config.layer_norm_epsilon)
    return Model(settings, embed, states, final_norm, checkpoint, f"{prefix}.wte.weight".lstrip("."))
