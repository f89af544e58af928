"""What a model that turns each input into one vector says about itself, and what it is asked for."""

from typing import Literal

import msgspec

Task = Literal["embed", "classify"]


class Pooling(msgspec.Struct, frozen=True, omit_defaults=True):
    """Asks for one vector, made from the prompt's positions `start` to `stop`, in place of a reply."""

    start: int
    stop: int
    second_segment: int | None = None  # the position at which the second text of a pair begins
    dimensions: int | None = None  # keep only so many, before normalising


class PoolerInfo(msgspec.Struct, frozen=True, kw_only=True):
    task: Task
    size: int  # of the whole vector: a classifier's has a logit for each label
    reads: Literal["first", "last", "all"]  # of the positions
    skipped_last_token: int | None = None  # a decoder's classifier reads the last token that is not this
    default_dimensions: int | None = None
    lower_case: bool = False
    prompts: dict[str, str] = {}  # texts to put before an input, by name
    default_prompt: str = ""
    pools_prompt: bool = True
    labels: list[str] = []
    probabilities: Literal["softmax", "sigmoid", "identity"] = "softmax"  # from a classifier's logits
    relevance: Literal["sigmoid", "identity"] = "sigmoid"  # from a cross-encoder's logit
