"""Loads the model, and joins the parts of a worker around it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, NamedTuple

from tokenloom._backends.registry import settle_device
from tokenloom._checkpoints.revision import Revision
from tokenloom._executor.drafting.factory import check_speculation, load_drafter
from tokenloom._executor.drafting.interface import Drafter
from tokenloom._executor.drafting.speculator import Speculator
from tokenloom._executor.executor import Executor
from tokenloom._executor.image_features import ImageReader
from tokenloom._executor.pooling import Pooler
from tokenloom._executor.sampling.grammar_compiler import GrammarCompiler
from tokenloom._executor.sampling.logit_processors import LogitProcessor, load_processors
from tokenloom._models.loader import LoadedModel, load_model
from tokenloom._protocol.config import PAGE_TOKENS, EngineConfig
from tokenloom._protocol.errors import StartupError
from tokenloom._protocol.placement import Placement
from tokenloom._protocol.pooling import Pooling
from tokenloom._protocol.worker import Loading, Ready, Sampling, Submit
from tokenloom._scheduler.scheduler import Scheduler
from tokenloom._scheduler.settings import Settings
from tokenloom._worker.adapters import Adapters
from tokenloom._worker.commands import Commands
from tokenloom._worker.control import Control
from tokenloom._worker.link import Link
from tokenloom._worker.pages.settings import moves_pages
from tokenloom._worker.served_weights import Weights
from tokenloom._worker.stepping.overlap import OverlappingStepper, may_overlap
from tokenloom._worker.stepping.stepper import Stepper

if TYPE_CHECKING:
    from tokenloom._worker.tensor.leader import ShardLeader


class Parts(NamedTuple):
    """Only the stepper's executor keeps the model, or it could not be freed."""

    stepper: Stepper
    weights: Weights
    commands: Commands
    ready: Ready
    before_exit: Callable[[], None] | None  # safe in any thread, and in a signal handler


def assemble(config: EngineConfig, placement: Placement, link: Link) -> Parts:
    """Raises `StartupError`, for most bad settings before any weight is read."""
    settings = Settings.from_config(config)
    has_transfers = moves_pages(config)
    check_speculation(config)
    config = settle_device(config)
    processors = load_processors(config.logit_processors)

    revision = Revision(Path(config.model_path), by_content=has_transfers or config.ray_address is not None)
    leader = _start_leader(config)

    def on_progress(done: int, total: int) -> None:
        revision.begin_hashing()  # no sooner, or it would disturb the timings that tune the machine
        link.send(Loading(done, total))

    model = load_model(
        config,
        on_progress,
        revision,
        memory_share=1.0 if config.device == "cuda" else placement.memory_share,  # a GPU is not shared
        opener=leader.opener(revision) if leader else None,
        image_tiling=placement.image_tiling,
    )
    drafter = load_drafter(config, model)

    adapters = Adapters(config.max_lora_rank)
    build_executor = partial(_build_executor, processors, adapters)
    stepper = _build_stepper(config, placement, settings, model, build_executor(model, drafter), link)
    weights = Weights(config, revision, model, stepper, build_executor, leader, placement.image_tiling)
    commands, control = Commands(), Control(config, placement.replica, stepper, weights, adapters)
    control.register(commands)
    adapters.register(commands, stepper.may_use_adapter)

    ready, before_exit = _describe(config, model, revision, list(processors)), None
    if has_transfers:
        from tokenloom._worker.pages.transfers import PageTransfers

        transfers = PageTransfers(config, placement, model, stepper, weights, link.wake)
        transfers.register(commands, control)
        ready.bootstrap_port = transfers.port
        if config.hicache_storage_dir is not None:
            before_exit = transfers.finish
    return Parts(stepper, weights, commands, ready, before_exit)


def _start_leader(config: EngineConfig) -> "ShardLeader | None":
    if config.tp_size == 1:
        return None
    from tokenloom._worker.tensor.leader import ShardLeader

    return ShardLeader(config)


def _build_executor(
    processors: Mapping[str, LogitProcessor], adapters: Adapters, model: LoadedModel, drafter: Drafter | None
) -> Executor:
    """Is called again for new weights."""
    adapters.attach(model.runner)
    speculator = Speculator(drafter) if drafter else None
    images = ImageReader(model.vision, model.image_refusal)
    pooler = Pooler(model.pooler) if model.pooler else None
    return Executor(model.runner, model.vocab_size, processors, speculator, images, adapters.numbers, pooler)


def _build_stepper(
    config: EngineConfig,
    placement: Placement,
    settings: Settings,
    model: LoadedModel,
    executor: Executor,
    link: Link,
) -> Stepper:
    if model.pooler and not model.pooler.is_causal:
        settings = settings.for_encoder()
    if config.device == "cuda":
        _run_first_step(Scheduler(settings, model.page_count, model.groups), executor, bool(model.pooler))
    with _tokenizer_folder(config, placement) as folder:
        compiler = GrammarCompiler(folder, model.vocab_size, model.eos_token_ids)
    kind = OverlappingStepper if may_overlap(config) else Stepper
    return kind(Scheduler(settings, model.page_count, model.groups), executor, compiler, link.wake)


def _run_first_step(scheduler: Scheduler, executor: Executor, pools: bool) -> None:
    """Launches kernels and takes the pool's memory, so that a fault is the start's and not a request's."""
    pooling = Pooling(0, 1) if pools else None
    probe = Submit(
        id=0, prompt=[0], max_new_tokens=0 if pools else 1, sampling=Sampling(seed=0), pooling=pooling
    )
    scheduler.add(probe, monotonic())
    executor.add(probe, None)
    try:
        executor.run(scheduler.plan(monotonic()), scheduler)
    except Exception as error:
        raise StartupError(
            f"The first step on the GPU failed with {type(error).__name__}: {error}."
        ) from error
    executor.flush()


@contextmanager
def _tokenizer_folder(config: EngineConfig, placement: Placement) -> Iterator[str]:
    """A worker that restarts is handed the files, since their folder may have gone or changed."""
    if not placement.tokenizer_files:
        yield config.tokenizer_path or config.model_path
        return
    from tempfile import TemporaryDirectory

    with TemporaryDirectory(prefix="tokenloom-tokenizer-") as folder:
        for name, content in placement.tokenizer_files.items():
            Path(folder, name).write_bytes(content)
        yield folder


def _describe(config: EngineConfig, model: LoadedModel, revision: Revision, processors: list[str]) -> Ready:
    pool_tokens = model.pool.blocks * PAGE_TOKENS
    return Ready(
        model_type=model.model_type,
        architectures=model.architectures,
        vocab_size=model.vocab_size,
        hidden_size=model.hidden_size,
        context_length=model.context_length,
        max_total_tokens=pool_tokens,
        max_sequence_tokens=min(model.context_length, pool_tokens),
        threads=model.threads,
        device=config.device,
        isa=model.isa,
        numerics=model.numerics,
        weights_identity=revision.identity(),
        file_stamps=revision.stored_names,
        logit_processors=processors,
        takes_embeds=model.takes_embeds,
        pooler=model.pooler.info if model.pooler else None,
        image_tiling=model.image_tiling,
        image_refusal=model.image_refusal,
    )
