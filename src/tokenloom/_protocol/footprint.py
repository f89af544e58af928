"""What a model's headers tell: its kind, and the memory that serving it takes."""

from typing import Literal

ModelTask = Literal["generate", "embed", "classify", "rerank"]
