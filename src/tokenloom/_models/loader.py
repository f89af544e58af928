"""From a checkpoint's folder to a model that can run, with a KV pool that fits the machine."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenloom._backends.registry import Backend, open_backend
from tokenloom._backends.runner import Runner
from tokenloom._files import read_json
from tokenloom._models import eagle, families
from tokenloom._models.checkpoint import Checkpoint
from tokenloom._models.pooled import LoadedPooler, PooledModel, gives_vectors, pooling_architecture
from tokenloom._models.vision import TakesImages, TileEncoder
from tokenloom._protocol.config import PAGE_TOKENS, EngineConfig, Quantization
from tokenloom._protocol.errors import StartupError
from tokenloom._protocol.images import Tiling

# The prefix cache grows until the pool is full, so by default it leaves most memory to other work.
_KV_SHARE_OF_FREE_MEMORY = 0.4
_WORKING_BYTES = 128 << 20


class _CommonConfig(msgspec.Struct):
    model_type: str
    vocab_size: int
    hidden_size: int
    max_position_embeddings: Annotated[int, msgspec.Meta(gt=1)] = 2048
    eos_token_id: int | list[int] | None = None


@dataclass(frozen=True)
class LoadedHead:
    """An EAGLE head. Its supplied rows are what the target retains, and then its own `raw_states`."""

    runner: Runner  # with as many pages as the target
    token_ids: NDArray[np.int64] | None  # the target's id for each of its logits, where they differ


@dataclass(frozen=True)
class LoadedModel:
    runner: Runner
    model_type: str
    architectures: list[str]
    vocab_size: int
    hidden_size: int
    context_length: int
    page_count: int
    page_bytes: int
    weight_bytes: int
    eos_token_ids: list[int]
    threads: int
    isa: str
    numerics: str
    eagle_head: LoadedHead | None = None
    pooler: LoadedPooler | None = None
    vision: TileEncoder | None = None

    @property
    def image_tiling(self) -> Tiling | None:
        return self.vision.tiling if self.vision else None


def load_model(
    config: EngineConfig,
    on_progress: Callable[[int, int], None],
    checkpoint: Checkpoint | None = None,
    page_count: int | None = None,
    memory_share: float = 1.0,
    opener: Callable[[EngineConfig], Backend] | None = None,
) -> LoadedModel:
    """Everything that can be refused is refused before the first matrix is read.

    A `page_count` is that of a model which this one replaces, and whose pool's memory it inherits.
    """
    folder = Path(config.model_path)
    settings = read_json(folder / "config.json")
    backend = (opener or open_backend)(config)
    head = eagle.Head.from_config(config)
    try:
        architecture = _architecture(config, settings)
        checkpoint = checkpoint or Checkpoint(folder)
        pooled = PooledModel(config, settings, checkpoint) if gives_vectors(config, settings) else None
        decoder = pooled or families.open_decoder(settings, checkpoint)
        common = msgspec.convert(decoder.settings, _CommonConfig)
        if isinstance(decoder, PooledModel):
            decoder.describe(backend)
        else:
            ends = decoder.describe(backend, head.tap(backend, decoder.settings) if head else None)
    except (msgspec.ValidationError, ArithmeticError) as error:
        raise StartupError(f"{folder / 'config.json'} is not supported: {error}.") from error
    backends = [backend]
    if head:
        backends.append(backend.companion(_draft_quantization(config)))
        head.describe(backends[1], backend, ends)
    vision = decoder.describe_vision(backend, folder) if isinstance(decoder, TakesImages) else None
    backends += vision.backends if vision else ()

    context_length = config.context_length or (
        pooled.context_length if pooled else common.max_position_embeddings
    )
    decoder.check_context(context_length)
    if page_count is None:
        page_count = _page_count(config, backends, context_length, memory_share)
    else:
        _spare_bytes(backends)
        for each in backends:
            each.saves_packed_weights = False  # a trainer's every step would push real models out
    try:
        runner = backend.load(page_count, on_progress)
        head_runner = backends[1].load(page_count, lambda done, total: None) if head else None
        pooler = pooled.load(backend) if pooled else None
        if vision:
            vision.load()
    except MemoryError as error:
        raise StartupError("Not enough memory: the system refused to map the weights and KV pool.") from error
    eos = common.eos_token_id
    return LoadedModel(
        runner=runner,
        model_type=common.model_type,
        architectures=[architecture],
        vocab_size=common.vocab_size,
        hidden_size=common.hidden_size,
        context_length=context_length,
        page_count=page_count,
        page_bytes=backend.page_bytes(),
        weight_bytes=sum(each.weight_bytes() for each in backends),
        eos_token_ids=[eos] if isinstance(eos, int) else eos or [],
        threads=backend.threads,
        isa=backend.isa,
        numerics=backend.numerics,
        pooler=pooler,
        vision=vision,
        eagle_head=LoadedHead(head_runner, head.token_ids) if head and head_runner else None,
    )


def _draft_quantization(config: EngineConfig) -> Quantization | None:
    chosen = config.speculative_draft_model_quantization or config.quantization
    return None if chosen == "unquant" else chosen


def _architecture(config: EngineConfig, settings: dict[str, Any]) -> str:
    name = (pooling_architecture if gives_vectors(config, settings) else families.generating_architecture)(
        settings
    )
    if settings.get("quantization_config"):
        raise StartupError(
            "A checkpoint with a quantization_config is not supported; load the original with --quantization."
        )
    return name


def _spare_bytes(backends: list[Backend], memory_share: float = 1.0) -> int:
    """The memory beside the weights. Refuses if it would not hold one page."""
    available = int(backends[0].available_bytes() * memory_share)
    weights = sum(backend.weight_bytes() for backend in backends)
    page = sum(backend.page_bytes() for backend in backends)
    spare = available - weights - _WORKING_BYTES
    if spare < page:
        raise StartupError(
            f"Not enough memory: the model needs {_gib(weights + _WORKING_BYTES + page)} "
            f"and {_gib(available)} is available."
        )
    return spare


def _page_count(
    config: EngineConfig, backends: list[Backend], context_length: int, memory_share: float
) -> int:
    spare = _spare_bytes(backends, memory_share)
    page = sum(backend.page_bytes() for backend in backends) or 1  # an encoder's pages hold nothing
    if config.max_total_tokens is None:
        one_context = -(-context_length // PAGE_TOKENS)
        # A GPU's memory is the server's own, up to `mem_fraction_static`, unless a draft model is to come.
        takes_all = config.device == "cuda" and config.speculative_algorithm != "STANDALONE"
        budget = spare if takes_all else int(spare * _KV_SHARE_OF_FREE_MEMORY)
        share = max(budget // page, min(one_context, spare // page))
        return min(share, one_context * max(config.max_running_requests, 16))
    pages = -(-config.max_total_tokens // PAGE_TOKENS)
    if pages * page > spare:
        raise StartupError(
            f"Not enough memory: --max-total-tokens {config.max_total_tokens} needs {_gib(pages * page)} "
            f"and {_gib(spare)} is available beside the weights."
        )
    return pages


def _gib(size: int) -> str:
    return f"{size / 2**30:,.2f} GiB"
