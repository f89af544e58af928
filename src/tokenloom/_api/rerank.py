"""Reranking, in SGLang's shape and in Cohere's."""

import asyncio
import os
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

import msgspec

from tokenloom._api.openai.models import choose_model
from tokenloom._api.pooling_options import InputInfo, InputUsage, PoolingOptions
from tokenloom._api.service import POST, Route, Service, check_batch_size
from tokenloom._frontend.frontend import Frontend
from tokenloom._frontend.pooling.scoring import relevance
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.generation import Delta

_Count = Annotated[int, msgspec.Meta(ge=1)]


class RerankRequest(PoolingOptions, kw_only=True):
    query: str
    documents: list[str | dict[str, Any]]
    rank_fields: Annotated[list[str], msgspec.Meta(max_length=64)] | None = None  # of an object
    top_n: _Count | None = None
    top_k: _Count | None = None  # the routers' name for it
    max_tokens_per_doc: _Count | None = None
    return_documents: bool = True
    instruct: str | None = None  # for a reranker that is asked in a prompt
    instruction: str | None = None  # vLLM's name for it

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **PoolingOptions.unsupported,
        "max_chunks_per_doc": (1,),
    }


class CohereRerankRequest(RerankRequest, kw_only=True):
    return_documents: bool = False
    truncate: bool = True


class RankedDocument(msgspec.Struct, omit_defaults=True):
    score: float
    index: int
    meta_info: InputInfo
    document: str | None = None


class CohereResult(msgspec.Struct, omit_defaults=True):
    index: int
    relevance_score: float
    document: dict[str, Any] | None = None


class CohereRanking(msgspec.Struct):
    id: str
    model: str
    results: list[CohereResult]
    usage: InputUsage
    meta: dict[str, dict[str, int]]
    system_fingerprint: str


async def rerank(service: Service, request: RerankRequest) -> list[RankedDocument] | CohereRanking:
    if service.frontend.config.rerank_format == "cohere":
        if request.truncate is msgspec.UNSET:
            request.truncate = True
        return await cohere_rerank(service, request)
    _, texts, scored = await _score(service.frontend, request)
    return [
        RankedDocument(
            scored[index][0],
            index,
            InputInfo.of(scored[index][1]),
            texts[index] if request.return_documents else None,
        )
        for index in _best(scored, request)
    ]


async def cohere_rerank(service: Service, request: RerankRequest) -> CohereRanking:
    model, texts, scored = await _score(service.frontend, request)
    results = [CohereResult(index, scored[index][0]) for index in _best(scored, request)]
    for result in results if request.return_documents else ():
        given = request.documents[result.index]
        result.document = {"text": texts[result.index]} | (given if isinstance(given, dict) else {})
    usage = InputUsage.of([result for _, result in scored])
    meta = {"tokens": {"input_tokens": usage.total_tokens}}
    return CohereRanking(
        f"rerank-{os.urandom(16).hex()}", model, results, usage, meta, scored[0][1].fingerprint
    )


async def _score(
    frontend: Frontend, request: RerankRequest
) -> tuple[str, list[str], list[tuple[float, Delta]]]:
    if request.model == "unknown":  # what a router writes when its client named none
        request.model = None
    model = choose_model(frontend, request)
    check_batch_size(len(request.documents), "documents")
    fields = list(dict.fromkeys(request.rank_fields or ["text"]))
    read = texts = [_text(document, fields, index) for index, document in enumerate(request.documents)]
    if request.max_tokens_per_doc is not None:
        read = [await _start(frontend, text, request.max_tokens_per_doc) for text in texts]
    call = request.to_call(frontend, read, "classify")
    instruct = request.instruct or request.instruction
    return model, texts, await relevance(frontend, request.query, read, call, instruct)


def _best(scored: list[tuple[float, Delta]], request: RerankRequest) -> list[int]:
    return sorted(range(len(scored)), key=lambda index: -scored[index][0])[: request.top_n][: request.top_k]


def _text(document: str | dict[str, Any], fields: list[str], index: int) -> str:
    if isinstance(document, str):
        return document
    for name in fields:
        if not isinstance(document.get(name), str):
            message = f"documents[{index}] has no text under {name!r}; rank_fields names the keys to read."
            raise RequestError(message, param="documents")
    return "\n".join(f"{name}: {document[name]}" if len(fields) > 1 else document[name] for name in fields)


async def _start(frontend: Frontend, text: str, tokens: int) -> str:
    ids = await frontend.encode(text, add_special_tokens=False)
    await asyncio.sleep(0)  # a long batch must not stall the streams
    if len(ids) <= tokens:
        return text
    return await frontend.decode(ids[:tokens], skip_special_tokens=False)


ROUTES = (
    Route(("/v1/rerank",), ("POST", "PUT"), rerank, RerankRequest, "Rank documents", task="rerank"),
    Route(
        ("/rerank", "/v2/rerank"),
        POST,
        cohere_rerank,
        CohereRerankRequest,
        "Rank documents, as Cohere does",
        task="rerank",
    ),
)
