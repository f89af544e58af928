"""From a checkpoint's folder to a model that can run, with a KV pool that fits the machine."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenloom._backends.backend import Backend
from tokenloom._backends.registry import open_backend
from tokenloom._backends.runner import Runner
from tokenloom._checkpoints.checkpoint import Checkpoint
from tokenloom._checkpoints.folder import model_folder
from tokenloom._files import read_json, read_text
from tokenloom._graph.graph import Graph
from tokenloom._models.budget import Budget, PoolSize
from tokenloom._models.model import Model, Settings, describe_model
from tokenloom._models.short_output import with_short_output
from tokenloom._models.towers.opening import log_no_images, open_tower, tower_flag
from tokenloom._models.towers.tower import Tower
from tokenloom._protocol.cache_groups import CacheGroups
from tokenloom._protocol.config import PAGE_TOKENS, EngineConfig, Quantization
from tokenloom._protocol.drafting import drafter_needs
from tokenloom._protocol.errors import StartupError
from tokenloom._protocol.images import ImageFormat
from tokenloom._protocol.model_types import CLASSIFIER, FAMILIES, check_servable

if TYPE_CHECKING:
    from tokenloom._models.eagle import Head
    from tokenloom._models.multi_token import MultiTokenHead
    from tokenloom._models.pooled import LoadedPooler, PooledModel


class _CommonConfig(msgspec.Struct):
    model_type: str
    vocab_size: int
    hidden_size: int
    max_position_embeddings: Annotated[int, msgspec.Meta(gt=1)] = 2048
    eos_token_id: int | list[int] | None = None


@dataclass(frozen=True)
class LoadedHead:
    """An EAGLE or multi-token head. It is supplied what the target retains, then its own `raw_states`."""

    runner: Runner  # with a page for each of the target's blocks
    token_ids: NDArray[np.int64] | None  # the target's id for each of its logits, where they differ


@dataclass(frozen=True)
class LoadedModel:
    runner: Runner
    model_type: str
    architectures: list[str]
    vocab_size: int
    hidden_size: int
    context_length: int
    pool: PoolSize
    page_bytes: int
    groups: CacheGroups
    weight_bytes: int
    eos_token_ids: list[int]
    threads: int
    isa: str
    numerics: str
    takes_embeds: bool
    companion: Callable[[Graph, Quantization | None], Backend]  # for a model that shares this one's threads
    eagle_head: LoadedHead | None = None
    pooler: "LoadedPooler | None" = None
    vision: Tower | None = None
    image_refusal: str = ""  # why there is no tower, if the family has one

    @property
    def page_count(self) -> int:
        return self.pool.pages

    @property
    def image_tiling(self) -> ImageFormat | None:
        return self.vision.tiling if self.vision else None


class OpenedModel(NamedTuple):
    """What is known before any matrix is read."""

    architecture: str
    model: Model
    pooled: "PooledModel | None"
    common: _CommonConfig
    graph: Graph
    head: "Head | MultiTokenHead | None"
    backends: list[Backend]  # the model's, and then its head's
    vision: Tower | None
    image_refusal: str
    context_length: int


def open_model(
    config: EngineConfig,
    checkpoint: Checkpoint | None = None,
    opener: Callable[[EngineConfig, Graph], Backend] | None = None,
    is_draft: bool = False,
    image_tiling: ImageFormat | None = None,
) -> OpenedModel:
    folder = model_folder(config.model_path)
    settings = read_json(folder / "config.json")
    head = open_head(config, settings)
    try:
        architecture, model, pooled = _describe(config, settings, checkpoint)
        common = msgspec.convert(model.settings, _CommonConfig)
        graph = model.pooling() if pooled else model.generating(head.retained(model) if head else None)
        if is_draft:
            graph = with_short_output(graph, config.speculative_draft_vocab_size)
        head_graph = (
            with_short_output(head.graph(model), config.speculative_draft_vocab_size) if head else None
        )
    except (msgspec.ValidationError, ArithmeticError) as error:
        raise StartupError(f"{folder / 'config.json'} is not supported: {error}.") from error
    backend = (opener or open_backend)(config, replace(graph, frees_windows=not is_draft))
    backends = [backend]
    if head_graph:
        backends.append(backend.companion(head_graph, _draft_quantization(config)))
    vision, image_refusal = (
        (None, "")
        if is_draft
        else open_tower(config, settings, checkpoint, None if pooled else model, backend, image_tiling)
    )

    context_length = config.context_length or (
        pooled.context_length if pooled else common.max_position_embeddings
    )
    model.check_context(context_length)
    groups = backend.cache_groups()
    if is_draft and groups.state_pages:
        raise StartupError(f"{common.model_type} has recurrent layers, which a draft model may not have.")
    return OpenedModel(
        architecture, model, pooled, common, graph, head, backends, vision, image_refusal, context_length
    )


def load_model(
    config: EngineConfig,
    on_progress: Callable[[int, int], None],
    checkpoint: Checkpoint | None = None,
    pool: PoolSize | None = None,
    memory_share: float = 1.0,
    opener: Callable[[EngineConfig, Graph], Backend] | None = None,
    is_draft: bool = False,
    states: int = 1,
    image_tiling: ImageFormat | None = None,
) -> LoadedModel:
    """Everything that can be refused is refused before the first matrix is read.

    A `pool` is that of a model which this one replaces, and whose memory it inherits.
    So is an `image_tiling`, which this one must keep if it has a tower.
    A draft model has only the full group, so that its pages can follow the target's.
    The pool has room for at least that many `states`.
    """
    architecture, model, pooled, common, graph, head, backends, vision, image_refusal, context_length = (
        open_model(config, checkpoint, opener, is_draft, image_tiling)
    )
    backend, groups = backends[0], backends[0].cache_groups()
    with_tower = [*backends, *(vision.backends if vision else ())]
    if pool is None:
        logit_count = 0 if pooled else common.vocab_size
        try:
            pool = Budget(with_tower, groups, memory_share, states).choose(
                config, context_length, logit_count
            )
        except StartupError as error:
            if not (vision and model.optional_tower):
                raise
            if tower_flag(config) or image_tiling:
                raise StartupError(f"{error} --image-max-tokens 0 leaves out its vision tower.") from None
            pool = Budget(backends, groups, memory_share, states).choose(config, context_length, logit_count)
            vision, with_tower = None, backends
            log_no_images(image_refusal := f"Its vision tower does not fit. {error}")
            if checkpoint:
                checkpoint.drop_optional_part()
    else:
        Budget(with_tower, groups)
        for each in with_tower:
            each.saves_packed_weights = False  # a trainer's every step would push real models out
    try:
        runner = backend.load(pool.pages, on_progress)
        head_runner = backends[1].load(pool.blocks, lambda done, total: None) if head else None
        pooler = pooled.load(backend) if pooled else None
        if vision:
            vision.load()
    except MemoryError as error:
        raise StartupError("Not enough memory: the system refused to map the weights and KV pool.") from error
    if graph.retain and groups.layers:  # a page that is read out ends with its retained rows
        groups = groups._replace(layers=(*groups.layers, ("full", graph.retain.width * PAGE_TOKENS * 2)))
    eos = common.eos_token_id
    token_ids = head.token_ids if head else None
    if token_ids is not None:
        token_ids = token_ids[: config.speculative_draft_vocab_size]
    return LoadedModel(
        runner=runner,
        model_type=common.model_type,
        architectures=[architecture],
        vocab_size=common.vocab_size,
        hidden_size=common.hidden_size,
        context_length=context_length,
        pool=pool,
        groups=groups,
        page_bytes=backend.page_bytes(),
        weight_bytes=sum(each.weight_bytes() for each in with_tower),
        eos_token_ids=[eos] if isinstance(eos, int) else eos or [],
        threads=backend.threads,
        isa=backend.isa,
        numerics=backend.numerics,
        takes_embeds=model.takes_embeds,
        companion=backend.companion,
        pooler=pooler,
        vision=vision,
        image_refusal=image_refusal,
        eagle_head=LoadedHead(head_runner, token_ids) if head_runner else None,
    )


def _draft_quantization(config: EngineConfig) -> Quantization | None:
    chosen = config.speculative_draft_model_quantization or config.quantization
    return None if chosen == "unquant" else chosen


def _describe(
    config: EngineConfig, settings: Settings, checkpoint: Checkpoint | None
) -> "tuple[str, Model, PooledModel | None]":
    """Also returns the architecture, which is refused before a fault in the weight files is."""
    check_servable(settings)
    folder = model_folder(config.model_path)
    names = msgspec.convert(settings.get("architectures") or [], list[str])
    expected = FAMILIES[settings["model_type"]].architecture
    if config.is_embedding or expected is None or _gives_vectors(folder, names[0] if names else ""):
        from tokenloom._models.pooled import PooledModel, pooling_architecture

        architecture = pooling_architecture(settings)
        pooled = PooledModel(config, settings, checkpoint or Checkpoint(folder))
        return architecture, pooled.body, pooled
    if names and names[0] != expected:
        known = ", ".join(family.architecture for family in FAMILIES.values() if family.architecture)
        raise StartupError(
            f"The architecture {names[0]!r} of model_type {settings['model_type']!r} is not supported; "
            f"tokenloom generates with {known}."
        )
    return expected, describe_model(settings, checkpoint or Checkpoint(folder)), None


def _gives_vectors(folder: Path, architecture: str) -> bool:
    if architecture.endswith(CLASSIFIER) or (architecture.endswith("Model") and "Head" not in architecture):
        return True
    # A reranker that ends in LogitScore reads the next token's logits, so it is a model that generates.
    listing = folder / "modules.json"
    return listing.exists() and '.LogitScore"' not in read_text(listing)


def open_head(config: EngineConfig, settings: Settings) -> "Head | MultiTokenHead | None":
    algorithm, path = config.speculative_algorithm, config.speculative_draft_model_path
    if not (needs := drafter_needs(config)).retained_states:
        return None
    if needs.is_built_in:
        from tokenloom._models.multi_token import MultiTokenHead

        return MultiTokenHead(algorithm, settings, path)
    if path is None:
        raise StartupError(f"{algorithm} needs --speculative-draft-model-path.")
    from tokenloom._models.eagle import Head

    return Head(Path(path), needs.retained_states == 3)
