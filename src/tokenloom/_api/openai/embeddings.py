"""/v1/embeddings."""

from base64 import b64encode
from typing import Literal

import msgspec

from tokenloom._api.openai.models import choose_model
from tokenloom._api.openai.outcome import Metadata
from tokenloom._api.pooling import Inputs, InputUsage, PoolingOptions, unfold
from tokenloom._api.service import Service
from tokenloom._frontend.pooling.vectors import floats, pool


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
    inputs, _ = unfold(request.input, "input")
    results = await pool(frontend, request.to_call(inputs, "embed", request.dimensions))
    as_text = request.encoding_format == "base64"
    data = [
        Embedding(index, b64encode(result.embedding or b"").decode() if as_text else floats(result))
        for index, result in enumerate(results)
    ]
    metadata = Metadata(results[0].weight_version)
    return EmbeddingList(data=data, model=model, usage=InputUsage.of(results), metadata=metadata)
