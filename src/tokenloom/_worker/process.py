"""The worker's life: configuration, loading, and exit."""

import gc
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from tokenloom._backends.registry import settle_device
from tokenloom._executor.drafting.factory import check_speculation, load_drafter
from tokenloom._executor.drafting.interface import Drafter
from tokenloom._executor.drafting.speculator import Speculator
from tokenloom._executor.executor import Executor
from tokenloom._executor.grammar_compiler import GrammarCompiler
from tokenloom._executor.image_features import ImageReader
from tokenloom._executor.logit_processors import load_processors
from tokenloom._executor.pooling import Pooler
from tokenloom._models.loader import LoadedModel, load_model
from tokenloom._models.revision import Revision
from tokenloom._protocol.cluster import Seat
from tokenloom._protocol.config import PAGE_TOKENS, EngineConfig
from tokenloom._protocol.errors import StartupError
from tokenloom._protocol.worker import Failed, Loading, Ready
from tokenloom._scheduler.scheduler import Scheduler
from tokenloom._scheduler.settings import Settings
from tokenloom._worker.adapters import Adapters
from tokenloom._worker.commands import Commands
from tokenloom._worker.control import Control
from tokenloom._worker.link import Link
from tokenloom._worker.loop import serve
from tokenloom._worker.overlap import OverlappingStepper, may_overlap
from tokenloom._worker.pages.settings import moves_pages
from tokenloom._worker.seat import take_seat
from tokenloom._worker.stepper import Stepper
from tokenloom._worker.weights import Weights

_before_exit: list[Callable[[], None]] = []


def main(address: str) -> NoReturn:
    link = Link(address)
    config_line = sys.stdin.buffer.readline()
    if not config_line:
        os._exit(0)
    threading.Thread(target=_exit_with_parent, name="parent-watch", daemon=True).start()
    try:
        commands = Commands()
        config, seat = take_seat(config_line)
        serve(link, _start(config, seat, link, commands), commands, seat.rank)
    except StartupError as error:
        message = str(error)
    except Exception as error:
        traceback.print_exc()
        message = f"The worker failed with {type(error).__name__}: {error}."
    link.send(Failed(message))
    link.close()
    os._exit(1)


def _tokenizer_folder(config: EngineConfig) -> str:
    """A worker that restarts after updates may find the first checkpoint gone."""
    named = config.tokenizer_path
    return named if named and os.path.isdir(named) else config.model_path


def _exit_with_parent() -> NoReturn:
    """The pipe closes however the parent ends."""
    while os.read(sys.stdin.fileno(), 4096):
        pass
    _exit_in_order()


def _exit_in_order() -> NoReturn:
    for finish in _before_exit:
        finish()
    os._exit(0)


def _start(config: EngineConfig, seat: Seat, link: Link, commands: Commands) -> Stepper:
    settings = Settings.from_config(config)
    has_traffic = moves_pages(config)
    check_speculation(config)
    config = settle_device(config)
    processors = load_processors(config.logit_processors)
    revision = Revision(Path(config.model_path), by_content=has_traffic or config.ray_address is not None)
    team = None
    if config.tp_size > 1:
        from tokenloom._worker.tensor.team import Team

        team = Team(config)
    model = load_model(
        config,
        lambda done, total: link.send(Loading(done, total)),
        revision,
        memory_share=seat.memory_share,
        opener=team.opener(revision) if team else None,
    )
    drafter = load_drafter(config, model)
    if model.pooler and not model.pooler.is_causal:
        settings = settings.for_encoder()

    pool_tokens = model.page_count * PAGE_TOKENS
    adapters = Adapters(config.max_lora_rank)

    def build_executor(model: LoadedModel, drafter: Drafter | None) -> Executor:
        """Is called again for new weights. Nothing else may keep the model, or it could not be freed."""
        adapters.attach(model.runner)
        speculator = Speculator(drafter) if drafter else None
        images = ImageReader(model.vision)
        pooler = Pooler(model.pooler) if model.pooler else None
        return Executor(
            model.runner, model.vocab_size, processors, speculator, images, adapters.numbers, pooler=pooler
        )

    stepper = (OverlappingStepper if may_overlap(config) else Stepper)(
        Scheduler(settings, model.page_count),
        build_executor(model, drafter),
        GrammarCompiler(_tokenizer_folder(config), model.vocab_size, model.eos_token_ids),
        link.wake,
    )
    weights = Weights(config, revision, model, stepper, build_executor, team)
    control = Control(config, stepper, weights)
    control.register(commands)
    bootstrap_port = None
    if has_traffic:
        from tokenloom._worker.pages.traffic import PageTraffic

        traffic = PageTraffic(config, seat.rank, model, stepper, weights, link.wake)
        traffic.register(commands, control)
        bootstrap_port = traffic.port
        if config.hicache_storage_dir is not None:
            _before_exit.append(traffic.finish)
            signal.signal(signal.SIGTERM, lambda *_: _exit_in_order())
    control.load_sections["dp_rank"] = lambda: seat.rank
    adapters.register(commands, stepper.may_use_adapter)
    control.load_sections["lora"] = lambda: adapters.usage(
        stepper.scheduler.sequences.values(), config.max_loras_per_batch
    )
    # A step makes no cycles, so the collector need not walk the modules or, often, the prefix cache.
    gc.freeze()
    gc.set_threshold(50_000)
    link.send(
        Ready(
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
            logit_processors=list(processors),
            pooler=model.pooler.info if model.pooler else None,
            image_tiling=model.image_tiling,
            bootstrap_port=bootstrap_port,
        )
    )
    return stepper
