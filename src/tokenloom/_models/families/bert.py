"""BERT, RoBERTa, XLM-R and DistilBERT, which differ in names and in little else."""

from tokenloom._checkpoints.checkpoint import Checkpoint
from tokenloom._models.encoder import Encoder, LayerNames
from tokenloom._models.model import Model, Settings

_DISTILBERT_NAMES = LayerNames(
    "transformer.layer",
    ("attention.q_lin", "attention.k_lin", "attention.v_lin"),
    "attention.out_lin",
    "sa_layer_norm",
    "ffn.lin1",
    "ffn.lin2",
    "output_layer_norm",
)
_DISTILBERT_SETTINGS = {
    "dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "activation": "hidden_act",
}


def describe_bert(settings: Settings, checkpoint: Checkpoint) -> Model:
    return Encoder(settings, checkpoint, "bert").stack(
        LayerNames(), ("bert.pooler.dense", "tanh", "classifier")
    )


def describe_roberta(settings: Settings, checkpoint: Checkpoint) -> Model:
    encoder = Encoder(settings, checkpoint, "roberta")
    first_position = (encoder.config.pad_token_id or 0) + 1  # positions start after the padding token's id
    return encoder.stack(LayerNames(), ("classifier.dense", "tanh", "classifier.out_proj"), first_position)


def describe_distilbert(settings: Settings, checkpoint: Checkpoint) -> Model:
    renamed = {_DISTILBERT_SETTINGS.get(name, name): value for name, value in settings.items()}
    settings = {"num_hidden_layers": 6} | renamed | {"type_vocab_size": 0, "layer_norm_eps": 1e-12}
    encoder = Encoder(settings, checkpoint, "distilbert")
    return encoder.stack(_DISTILBERT_NAMES, ("pre_classifier", "relu", "classifier"))
