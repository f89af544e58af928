"""What llama.cpp's converter does to each family of encoders."""

from typing import Literal

from tokenloom._checkpoints.gguf.conventions import (
    POOLING_MODES,
    Architecture,
    Count,
    Keys,
    Positive,
    Settings,
    layer_names,
    row_count,
)
from tokenloom._protocol.errors import StartupError

_ENCODER = {
    "token_embd": "embeddings.word_embeddings",
    "position_embd": "embeddings.position_embeddings",
    "token_types": "embeddings.token_type_embeddings",
    "token_embd_norm": "embeddings.LayerNorm",
    "cls.output": "classifier",
}
_BERT = {"cls": "bert.pooler.dense"} | layer_names(
    "encoder.layer",
    attn_q="attention.self.query",
    attn_k="attention.self.key",
    attn_v="attention.self.value",
    attn_output="attention.output.dense",
    attn_output_norm="attention.output.LayerNorm",
    ffn_up="intermediate.dense",
    ffn_down="output.dense",
    layer_output_norm="output.LayerNorm",
)
_DISTILBERT = {"cls": "pre_classifier"} | layer_names(
    "transformer.layer",
    attn_q="attention.q_lin",
    attn_k="attention.k_lin",
    attn_v="attention.v_lin",
    attn_output="attention.out_lin",
    attn_output_norm="sa_layer_norm",
    ffn_up="ffn.lin1",
    ffn_down="ffn.lin2",
    layer_output_norm="output_layer_norm",
)
_MODERNBERT = {
    "token_embd": "embeddings.tok_embeddings",
    "token_embd_norm": "embeddings.norm",
    "output_norm": "final_norm",
    "cls": "head.dense",
    "cls.norm": "head.norm",
    "cls.output": "classifier",
} | layer_names(
    "layers",
    attn_norm="attn_norm",
    attn_qkv="attn.Wqkv",
    attn_output="attn.Wo",
    ffn_norm="mlp_norm",
    ffn_up="mlp.Wi",
    ffn_down="mlp.Wo",
)
_NOMIC_BERT = {"token_embd_norm": "emb_ln"} | layer_names(
    "encoder.layers",
    attn_qkv="attn.Wqkv",
    attn_output="attn.out_proj",
    attn_output_norm="norm1",
    ffn_gate="mlp.fc12",
    ffn_up="mlp.fc11",
    ffn_down="mlp.fc2",
    layer_output_norm="norm2",
)


def _bert(keys: Keys) -> Settings:
    """RoBERTa and XLM-R are BERTs here: the converter drops the rows before their first position."""
    if keys.has_tensor("cls.output.weight") and not keys.has_tensor("cls.weight"):
        raise StartupError(
            f"{keys.model.path} is a BERT classifier whose pooler the converter left out, so its scores "
            "would be wrong; serve the original checkpoint."
        )
    has_types = keys.has_tensor("token_types.weight")
    return {
        "type_vocab_size": row_count(keys.model, "token_types.weight") if has_types else 0,
        "max_position_embeddings": row_count(keys.model, "position_embd.weight"),
        "layer_norm_eps": keys("attention.layer_norm_epsilon", Positive),
    }


def _modernbert(keys: Keys) -> Settings:
    # The converter takes the epsilon from whichever of two settings it finds, and gives each its own key.
    epsilon = keys("attention.layer_norm_rms_epsilon", Positive, None)
    pooling = keys("classifier.pooling_type", Literal[1, 2], 1)  # the mean, as llama.cpp assumes
    return {
        "norm_eps": epsilon or keys("attention.layer_norm_epsilon", Positive),
        "norm_bias": keys.has_tensor("output_norm.bias"),
        "attention_bias": keys.has_tensor("blk.0.attn_qkv.bias"),
        "mlp_bias": keys.has_tensor("blk.0.ffn_up.bias"),
        "classifier_bias": keys.has_tensor("cls.bias"),
        "classifier_pooling": POOLING_MODES[pooling],
        "hidden_activation": keys("hidden_activation", str, "gelu"),
        "local_attention": keys("attention.sliding_window"),
        "global_attn_every_n_layers": keys("attention.sliding_window_pattern", Count, 3),
        "global_rope_theta": keys("rope.freq_base", Positive, 160000.0),
        "local_rope_theta": keys("rope.freq_base_swa", Positive, 10000.0),
    }


def _nomic_bert(keys: Keys) -> Settings:
    return {
        "type_vocab_size": row_count(keys.model, "token_types.weight"),
        "layer_norm_eps": keys("attention.layer_norm_epsilon", Positive),
        "rope_theta": keys("rope.freq_base", Positive, 1000.0),
    }


ENCODERS = {
    "bert": Architecture("bert", _ENCODER | _BERT, _bert, biased=None),
    "modern-bert": Architecture("modernbert", _MODERNBERT, _modernbert, biased=None),
    "nomic-bert": Architecture(
        "nomic_bert",
        _ENCODER | _NOMIC_BERT,
        _nomic_bert,
        biased=("token_embd_norm", "attn_output_norm", "layer_output_norm"),
    ),
}
DISTILBERT = Architecture("distilbert", _ENCODER | _DISTILBERT, _bert, biased=None)
