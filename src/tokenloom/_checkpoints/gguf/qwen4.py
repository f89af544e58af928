"""What llama.cpp's converter does to Qwen4 with experts."""

from tokenloom._checkpoints.gguf.conventions import (
    Architecture,
    Count,
    Keys,
    Settings,
    Size,
    llama_layer,
)
from tokenloom._checkpoints.gguf.decoders import DECODERS

_QWEN35 = DECODERS["qwen35moe"]
_MIXER = {"norm": "hc_norm", "down": "input_mix_weight_down", "up": "input_mix_weight_up"}
_PUBLISHED_RATIO = 4
_TABLE = "per_layer_token_embd"
_NAMES = (
    {
        theirs: ours
        for theirs, ours in _QWEN35.names.items()
        if not ours.endswith(("layernorm", "model.norm")) and not ours.startswith("mtp.")
    }
    | {f"output_hc_{theirs}": f"model.hyper_connection_mixer.{ours}" for theirs, ours in _MIXER.items()}
    | llama_layer(
        ple_key="ple.key_proj",
        ple_value="ple.value_proj",
        **{f"ple_{name}": f"ple.{name}" for name in ("norm_key", "norm_query", "norm_conv", "conv1d")},
        **{f"indexer.{name}_proj": f"self_attn.indexer.index_{name}_proj" for name in "qk"},
        **{f"indexer.{name}_norm": f"self_attn.indexer.{name}_layernorm" for name in "qk"},
        **{
            f"hc_{block}_{theirs}": f"{own}_hyper_connection.{ours}"
            for block, own in (("attn", "attn"), ("ffn", "mlp"))
            for theirs, ours in (_MIXER | {"inject": "block_inject_weight"}).items()
        },
    )
    | {_TABLE: "model.ngram_embedding"}  # the file does not name it for its layer
)


def _settings(keys: Keys) -> Settings:
    settings = _QWEN35.settings(keys)
    by_layer = zip(keys.by_layer("attention.compress_ratios", Size, 0), settings["layer_types"], strict=True)
    ratios = {ratio for ratio, kind in by_layer if kind != "linear_attention"}
    if len(ratios) > 1:
        keys.refuse("has attention.compress_ratios that differ between its layers of attention")
    return (
        settings
        | _ngrams(keys)
        | {
            "output_gate_type": "sigmoid",  # the file does not say, and llama.cpp assumes it too
            "hc_count": keys("hyper_connection.count"),
            "hc_lowrank": keys("hyper_connection.low_rank"),
            "indexer_n_heads": keys("attention.indexer.head_count"),
            "indexer_head_dim": keys("attention.indexer.key_length"),
            "indexer_budget": keys("attention.indexer.top_k"),
            # The converter writes zeros when it runs with a transformers that renames the layer types.
            "indexer_compress_ratio": max(ratios, default=0) or _PUBLISHED_RATIO,
        }
    )


def _ngrams(keys: Keys) -> Settings:
    layers = keys("ple.layers", list[Size], [])
    if len(layers) != keys.has_tensor(f"{_TABLE}.weight"):
        keys.refuse(f"has {len(layers)} ple.layers, and not one for each {_TABLE}")
    if not layers:
        return {}
    length, heads = keys("ple.ngram_size"), keys("ple.heads_per_ngram")
    return {
        "ple_layer_ids": [layers[0] + 1],
        "ple_embed_dim": (length - 1) * heads * keys.model.shape(f"{_TABLE}.weight")[-1],
        "ple_conv_kernel_size": keys("ple.conv_kernel"),
        "ngram_size": length,
        "heads_per_ngram": heads,
        "ngram_boundary_id": keys("ple.eos_token_id", Size),
        "ngram_constants": {
            "layer_multipliers": keys("ple.layer_multipliers", list[int]),
            "ngram_heads_vocab_sizes": keys("ple.head_vocab_sizes", list[Count]),
            "ngram_heads_offsets": keys("ple.head_offsets", list[Size]),
        },
    }


QWEN4 = {
    "qwen4exp": Architecture("qwen4_exp_text", _NAMES, _settings, shifts_norms=True, biased=_QWEN35.biased)
}
