"""`Engine`'s calls that give arrays of numbers instead of text."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypedDict

import msgspec

from tokenloom._engine.arguments import convert
from tokenloom._frontend.frontend import Frontend
from tokenloom._frontend.pooling.inputs import Input
from tokenloom._frontend.pooling.scoring import LabelQuery, label_scores, probabilities, relevance
from tokenloom._frontend.pooling.vectors import PoolingCall, floats, pool, require_pooler
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.generation import batch_rids
from tokenloom._protocol.pooling import Task

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    Array = NDArray[np.float32]

Text = str | Sequence[int]
Texts = Text | Sequence[Text]
Work = Callable[[], Awaitable["Array"]]
"""Runs on the frontend's thread. The arguments have been checked and copied on the caller's."""


class InputOptions(TypedDict, total=False):
    truncate: bool
    prompt_name: str | None
    rid: str | None
    priority: int
    lora_path: str | None
    routed_dp_rank: int | None


class ScoreOptions(TypedDict, total=False):
    apply_softmax: bool
    item_first: bool
    temperature: float
    priority: int
    lora_path: str | None
    routed_dp_rank: int | None


class _Options(msgspec.Struct, forbid_unknown_fields=True):
    truncate: bool = False
    prompt_name: str | None = None
    rid: str | None = None
    priority: int = 0
    lora_path: str | None = None
    routed_dp_rank: int | None = None


def embed(frontend: Frontend, texts: Texts, dimensions: int | None, options: Mapping[str, Any]) -> Work:
    call = _call(_batch(texts), "embed", options)
    call.dimensions = None if dimensions is None else convert(dimensions, int)
    return partial(_embed, frontend, call)


def classify(frontend: Frontend, texts: Texts, logits: bool, options: Mapping[str, Any]) -> Work:
    call = _call(_batch(texts), "classify", options)

    async def work() -> "Array":
        read = floats if logits else partial(probabilities, frontend)
        rows = [read(result) for result in await pool(frontend, call)]
        return _array(rows).reshape(-1, require_pooler(frontend, "classify").size)

    return work


def rerank(frontend: Frontend, query: str, documents: Sequence[str], options: Mapping[str, Any]) -> Work:
    query, texts = convert(query, str), convert(documents, list[str])
    call = _call(texts, "classify", options)

    async def work() -> "Array":
        return _array([score for score, _ in await relevance(frontend, query, texts, call)])

    return work


def score(
    frontend: Frontend, query: Text, items: Texts, labels: Sequence[int], options: Mapping[str, Any]
) -> Work:
    fields = {"query": _text(query), "items": _batch(items), "label_token_ids": convert(labels, list[int])}
    given = convert({**options, **fields}, LabelQuery)

    async def work() -> "Array":
        return _array([scores for scores, _ in await label_scores(frontend, given)])

    return work


async def _embed(frontend: Frontend, call: PoolingCall) -> "Array":
    import numpy as np

    results, info = await pool(frontend, call), require_pooler(frontend, "embed")
    data = bytearray().join([result.embedding or b"" for result in results])
    width = call.dimensions or info.default_dimensions or info.size
    return np.frombuffer(data, "<f4").astype(np.float32, copy=False).reshape(-1, width)


def _array(values: Sequence[object]) -> "Array":
    import numpy as np

    return np.array(values, np.float32)


def _call(inputs: Sequence[Input], task: Task, options: Mapping[str, Any]) -> PoolingCall:
    given = convert(options, _Options)
    return PoolingCall(
        inputs=list(inputs),
        task=task,
        truncate=given.truncate,
        prompt_name=given.prompt_name,
        rids=None if given.rid is None else batch_rids(given.rid, len(inputs)),
        priority=given.priority,
        lora_path=given.lora_path,
        routed_dp_rank=given.routed_dp_rank,
    )


def _batch(texts: Any) -> list[str | list[int]]:
    given = texts.tolist() if hasattr(texts, "tolist") else texts
    if not isinstance(given, str | list | tuple):
        raise RequestError(f"Inputs are text, token ids or a list of either, not {type(given).__name__}.")
    is_one = isinstance(given, str) or (given and not hasattr(given[0], "__len__"))
    return [_text(given)] if is_one else [_text(one) for one in given]


def _text(given: object) -> str | list[int]:
    return str(given) if isinstance(given, str) else convert(given, list[int])
