"""/v1/embeddings and, in SGLang's shapes, /v1/classify, /v1/rerank and /v1/score."""

import os
import time
from base64 import b64encode
from typing import Annotated, Literal

import msgspec

from tokenloom._api.bodies import Routed
from tokenloom._api.openai.models import choose_model
from tokenloom._api.openai.outcome import Metadata
from tokenloom._api.pooling_options import InputInfo, Inputs, InputUsage, PoolingOptions, split_batch
from tokenloom._api.service import POST, Route, Service, check_batch_size
from tokenloom._frontend.pooling.scoring import LabelQuery, label_scores, probabilities, relevance
from tokenloom._frontend.pooling.vectors import floats, pool, require_pooler


class EmbeddingRequest(PoolingOptions, kw_only=True):
    input: Inputs
    model: str | None = None
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None


class Embedding(msgspec.Struct):
    index: int
    embedding: list[float] | str  # base64 of little-endian float32
    object: Literal["embedding"] = "embedding"


class EmbeddingList(msgspec.Struct, kw_only=True):
    object: Literal["list"] = "list"
    data: list[Embedding]
    model: str
    usage: InputUsage
    metadata: Metadata


async def embeddings(service: Service, request: EmbeddingRequest) -> EmbeddingList:
    frontend = service.frontend
    model = choose_model(frontend, request)
    inputs, _ = split_batch(request.input, "input")
    results = await pool(frontend, request.to_call(inputs, "embed", request.dimensions))
    as_text = request.encoding_format == "base64"
    data = [
        Embedding(index, b64encode(result.embedding or b"").decode() if as_text else floats(result))
        for index, result in enumerate(results)
    ]
    metadata = Metadata(results[0].weight_version)
    return EmbeddingList(data=data, model=model, usage=InputUsage.of(results), metadata=metadata)


_Count = Annotated[int, msgspec.Meta(ge=1)]


class ClassifyRequest(PoolingOptions, kw_only=True):
    input: Inputs
    model: str | None = None


class Classification(msgspec.Struct):
    index: int
    label: str
    probs: list[float]
    num_classes: int


class ClassificationList(msgspec.Struct, kw_only=True):
    id: str
    object: Literal["list"] = "list"
    created: int
    model: str
    data: list[Classification]
    metadata: Metadata
    usage: InputUsage


class RerankRequest(PoolingOptions, kw_only=True):
    query: str
    documents: list[str]
    model: str | None = None
    top_n: _Count | None = None
    top_k: _Count | None = None  # the routers' name for it
    return_documents: bool = True
    instruct: str | None = None  # for a reranker that is asked in a prompt


class RankedDocument(msgspec.Struct, omit_defaults=True):
    score: float
    index: int
    meta_info: InputInfo
    document: str | None = None


class ScoreRequest(Routed, kw_only=True):
    query: str | list[int]
    items: Inputs
    label_token_ids: list[int]
    apply_softmax: bool = False
    item_first: bool = False
    temperature: float = 1.0
    model: str | None = None
    priority: int = 0
    lora_path: str | None = None


class Scores(msgspec.Struct, kw_only=True):
    object: Literal["scoring"] = "scoring"
    scores: list[list[float]]  # by item, then by label
    metadata: Metadata
    model: str
    usage: InputUsage


async def classify(service: Service, request: ClassifyRequest) -> ClassificationList:
    frontend = service.frontend
    model = choose_model(frontend, request)
    labels = require_pooler(frontend, "classify").labels
    results = await pool(frontend, request.to_call(split_batch(request.input, "input")[0], "classify"))
    rows = [probabilities(frontend, result) for result in results]
    return ClassificationList(
        id=f"classify-{os.urandom(16).hex()}",
        created=int(time.time()),
        model=model,
        data=[
            Classification(index, labels[row.index(max(row))], row, len(row))
            for index, row in enumerate(rows)
        ],
        usage=InputUsage.of(results),
        metadata=Metadata(results[0].weight_version),
    )


async def rerank(service: Service, request: RerankRequest) -> list[RankedDocument]:
    if request.model != "unknown":  # what a router writes when its client named none
        choose_model(service.frontend, request)
    documents = request.documents
    check_batch_size(len(documents), "documents")
    scored = await relevance(
        service.frontend, request.query, documents, request.to_call(documents, "classify"), request.instruct
    )
    ranked = [
        RankedDocument(
            score, index, InputInfo.of(result), documents[index] if request.return_documents else None
        )
        for index, (score, result) in enumerate(scored)
    ]
    ranked.sort(key=lambda entry: -entry.score)
    return ranked[: request.top_n][: request.top_k]


async def score(service: Service, request: ScoreRequest) -> Scores:
    model = choose_model(service.frontend, request)
    query = LabelQuery(
        query=request.query,
        items=split_batch(request.items, "items")[0],
        label_token_ids=request.label_token_ids,
        apply_softmax=request.apply_softmax,
        item_first=request.item_first,
        temperature=request.temperature,
        priority=request.priority,
        lora_path=request.lora_path,
        routed_dp_rank=request.replica,
    )
    scored = await label_scores(service.frontend, query)
    return Scores(
        scores=[scores for scores, _ in scored],
        metadata=Metadata(scored[0][1].weight_version),
        model=model,
        usage=InputUsage.of([result for _, result in scored]),
    )


ROUTES = (
    Route(("/v1/embeddings",), POST, embeddings, EmbeddingRequest, "Embed texts"),
    Route(("/v1/classify",), POST, classify, ClassifyRequest, "Get class probabilities"),
    Route(("/v1/rerank",), ("POST", "PUT"), rerank, RerankRequest, "Rank documents"),
    Route(("/v1/score",), POST, score, ScoreRequest, "Get label tokens' probabilities"),
)
