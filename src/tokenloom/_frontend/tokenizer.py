"""The tokenizer, which workers use too."""

from tokenloom._checkpoints.tokenizer import Tokenizer as Tokenizer
