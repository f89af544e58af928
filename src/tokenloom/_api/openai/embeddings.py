"""/v1/embeddings and, in SGLang's shapes, /v1/classify and /v1/score."""

import os
import time
from base64 import b64encode
from typing import Literal

import msgspec

from tokenloom._api.bodies import Routed
from tokenloom._api.dialects import OPENAI
from tokenloom._api.openai.models import choose_model
from tokenloom._api.openai.outcome import Metadata
from tokenloom._api.pooling_options import Inputs, InputUsage, PoolingOptions, split_batch
from tokenloom._api.service import POST, Route, Service
from tokenloom._frontend.offload import offload_if_costly
from tokenloom._frontend.pooling.scoring import LabelQuery, label_scores, probabilities
from tokenloom._frontend.pooling.vectors import floats, pool, require_pooler
from tokenloom._frontend.replies.long_lists import lazily
from tokenloom._protocol.errors import RequestError

_QUERY, _DOCUMENT = ("query", "search_query"), ("document", "passage", "corpus", "search_document")


class EmbeddingRequest(PoolingOptions, kw_only=True):
    input: Inputs
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    input_type: str | None = None  # chooses the prompt for queries or documents, if the model has one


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
    system_fingerprint: str


async def embeddings(service: Service, request: EmbeddingRequest) -> EmbeddingList:
    frontend = service.frontend
    model = choose_model(frontend, request)
    inputs, _ = await offload_if_costly(lambda: split_batch(request.input, "input"))
    call = request.to_call(frontend, inputs, "embed", request.dimensions)
    prompts = require_pooler(frontend, "embed").prompts
    if isinstance(inputs[0], list):
        await offload_if_costly(lambda: _check_vocabulary(inputs, frontend.info.vocab_size))
    elif (kind := request.input_type) and call.prompt_name is None:
        names = (kind, *(_QUERY if kind in _QUERY else _DOCUMENT if kind in _DOCUMENT else ()))
        call.prompt_name = next((name for name in names if prompts.get(name)), None)
    results = await pool(frontend, call)

    def embedding(index: int) -> Embedding:
        if request.encoding_format == "base64":
            return Embedding(index, b64encode(results[index].embedding or b"").decode())
        return Embedding(index, floats(results[index]))

    return EmbeddingList(
        data=lazily(range(len(results)), embedding, len(results[0].embedding or b"") // 4),
        model=model,
        usage=InputUsage.of(results),
        metadata=Metadata(results[0].weight_version),
        system_fingerprint=results[0].fingerprint,
    )


def _check_vocabulary(inputs: list[str | list[int]], size: int) -> None:
    for ids in inputs:
        if isinstance(ids, list) and (highest := max(ids, default=0)) >= size:
            raise RequestError(
                f"Token id {highest} in input is outside the vocabulary of {size} tokens, so these may be "
                "another tokenizer's ids. Send text: give LangChain's OpenAIEmbeddings "
                "check_embedding_ctx_length=False.",
                param="input",
            )


class ClassifyRequest(PoolingOptions, kw_only=True):
    input: Inputs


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
    system_fingerprint: str
    usage: InputUsage


class ScoreRequest(Routed, kw_only=True):
    query: str | list[int]
    items: Inputs
    label_token_ids: list[int]
    apply_softmax: bool = False
    item_first: bool = False
    temperature: float = 1.0
    priority: int = 0
    lora_path: str | None = None


class Scores(msgspec.Struct, kw_only=True):
    object: Literal["scoring"] = "scoring"
    scores: list[list[float]]  # by item, then by label
    metadata: Metadata
    system_fingerprint: str
    model: str
    usage: InputUsage


async def classify(service: Service, request: ClassifyRequest) -> ClassificationList:
    frontend = service.frontend
    model = choose_model(frontend, request)
    labels = require_pooler(frontend, "classify").labels
    inputs, _ = await offload_if_costly(lambda: split_batch(request.input, "input"))
    results = await pool(frontend, request.to_call(frontend, inputs, "classify"))

    def classification(index: int) -> Classification:
        row = probabilities(frontend, results[index])
        return Classification(index, labels[row.index(max(row))], row, len(row))

    return ClassificationList(
        id=f"classify-{os.urandom(16).hex()}",
        created=int(time.time()),
        model=model,
        data=lazily(range(len(results)), classification, len(labels)),
        usage=InputUsage.of(results),
        metadata=Metadata(results[0].weight_version),
        system_fingerprint=results[0].fingerprint,
    )


async def score(service: Service, request: ScoreRequest) -> Scores:
    model = choose_model(service.frontend, request)
    items, _ = await offload_if_costly(lambda: split_batch(request.items, "items"))
    query = LabelQuery(
        query=request.query,
        items=items,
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
        scores=lazily(scored, lambda one: one[0], len(request.label_token_ids)),
        metadata=Metadata(scored[0][1].weight_version),
        system_fingerprint=scored[0][1].fingerprint,
        model=model,
        usage=InputUsage.of([result for _, result in scored]),
    )


ROUTES = (
    Route(
        ("/v1/embeddings",), POST, embeddings, EmbeddingRequest, "Embed texts", dialect=OPENAI, task="embed"
    ),
    Route(("/v1/classify",), POST, classify, ClassifyRequest, "Get class probabilities", task="classify"),
    Route(("/v1/score",), POST, score, ScoreRequest, "Get label tokens' probabilities"),
)
