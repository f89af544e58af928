"""Texts, tiny checkpoints and comparisons that the encoder tests share."""

import numpy as np
import torch
from transformers import AutoConfig, AutoTokenizer

from tests.support import download_model

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

TEXTS = [
    "cat",
    "",
    "A wonderful film, warm and very funny.",
    "The plot was DULL and the acting was worse.",
    "Crème brûlée in 東京 costs ¥900 🙂\tand\nnever [SEP] less.",
    "Berlin has about 3.7 million inhabitants, which makes it the largest city in Germany. " * 2,
]
LONG = " ".join(f"Room {number} looks onto the harbour." for number in range(120))


def cosines(ours, theirs):
    ours, theirs = np.asarray(ours, np.float64), np.asarray(theirs, np.float64)
    assert ours.shape == theirs.shape
    return (ours * theirs).sum(-1) / np.linalg.norm(ours, axis=-1) / np.linalg.norm(theirs, axis=-1)


def assert_same_vectors(ours, theirs):
    assert cosines(ours, theirs).min() >= 0.9999
    np.testing.assert_allclose(np.linalg.norm(ours, axis=-1), np.linalg.norm(theirs, axis=-1), rtol=5e-3)


def save_tiny(folder, auto_class, model_type, **overrides):
    """With BERT's tokenizer. The weights are large enough for a wrong position or norm to show."""
    settings = {
        "vocab_size": 30522,
        "max_position_embeddings": 130,
        "initializer_range": 0.1,
        "pad_token_id": 0,
    }
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes["hidden_dim" if model_type == "distilbert" else "intermediate_size"] = 96
    torch.manual_seed(0)
    model = auto_class.from_config(AutoConfig.for_model(model_type, **settings | sizes | overrides))
    for parameter in model.requires_grad_(False).eval().parameters():
        if parameter.dim() == 1:
            parameter += torch.randn_like(parameter) * 0.2
    model.save_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(download_model(MINILM))
    tokenizer.save_pretrained(folder)
    return model, tokenizer


def states_of(model, ids):
    return model.base_model(torch.tensor([ids])).last_hidden_state[0].numpy()


def unit(vector):
    return vector / np.linalg.norm(vector)
