"""Loads, replaces and drops the model. Only the stepper's executor holds on to it."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from tokenloom._checkpoints.revision import Revision
from tokenloom._executor.drafting.factory import load_drafter
from tokenloom._executor.drafting.interface import Drafter
from tokenloom._executor.executor import Executor
from tokenloom._models.loader import LoadedModel, load_model
from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.control import (
    CheckTensors,
    CommitWeights,
    DiscardWeights,
    GetTensorDigests,
    PrepareWeights,
    WeightsInfo,
)
from tokenloom._protocol.errors import StartupError, TokenloomError
from tokenloom._protocol.images import ImageFormat
from tokenloom._worker.memory import return_memory
from tokenloom._worker.placement import own_folder
from tokenloom._worker.stepping.stepper import Stepper

if TYPE_CHECKING:
    from tokenloom._worker.tensor.leader import ShardLeader

BuildExecutor = Callable[[LoadedModel, Drafter | None], Executor]

# The pool fills the static share, so new weights borrow from what is kept for steps.
_GPU_SHARE_WHILE_REPLACING = 0.95


class _Candidate(NamedTuple):
    revision: Revision
    model: LoadedModel
    drafter: Drafter | None


class Weights:
    def __init__(
        self,
        config: EngineConfig,
        revision: Revision,
        model: LoadedModel,
        stepper: Stepper,
        build: BuildExecutor,
        leader: "ShardLeader | None" = None,
        image_tiling: ImageFormat | None = None,
    ) -> None:
        """`image_tiling` is the server's, if this worker has restarted on weights that may lack the tower."""
        self._image_tiling = image_tiling or model.image_tiling
        self._has_tower = model.vision is not None
        self.is_loaded = True
        self.size = model.weight_bytes
        self.page_bytes = model.page_bytes
        self.groups = model.groups
        fraction = max(config.mem_fraction_static or 0, _GPU_SHARE_WHILE_REPLACING)
        self._config = replace(
            config,
            context_length=model.context_length,
            mem_fraction_static=fraction,
            image_max_tokens=config.image_max_tokens if self._image_tiling else 0,
        )
        self.pool = model.pool
        self._fixed = _fixed_facts(model)
        self._stepper = stepper
        self._build = build
        self._leader = leader
        self._revision = revision
        self._prepared: _Candidate | None = None
        self._name = CommitWeights(config.weight_version, revision.identity())
        self.info()

    @property
    def stored_names(self) -> list[str]:
        return self._revision.stored_names

    def info(self, retracted: int = 0) -> WeightsInfo:
        """Names the weights that serve, and gives that version to the stepper for its outputs."""
        version, self.identity = self._name.version, self._revision.identity()
        if self.identity != self._name.identity:
            version += f"+{self.identity[:8]}"
        self._stepper.weight_version = version
        return WeightsInfo(version, self.identity, retracted, self._has_tower)

    def check_tensors(self, command: CheckTensors) -> None:
        files = {name: Path(file) for name, file in command.files.items()}
        self._revision.check_tensors(files, [Path(file) for file in command.earlier])

    def tensor_digests(self, command: GetTensorDigests) -> dict[str, str]:
        return self._revision.tensor_digests()

    def prepare(self, command: PrepareWeights) -> str:
        self._prepared = None
        overlays = [Path(overlay) for overlay in command.overlays]
        self._prepared = self._load(own_folder(self._config, command.folder), overlays, command.changed)
        return self._prepared.revision.identity()

    def discard(self, command: DiscardWeights) -> None:
        self._prepared = None
        self.return_memory()

    def return_memory(self) -> None:
        return_memory()
        if self._leader:
            self._leader.return_memory()

    def commit(self, command: CommitWeights) -> WeightsInfo:
        retracted = 0
        if self._prepared is not None:
            retracted = self._swap(self._prepared, command.abort)
            self.discard(DiscardWeights())
        elif command.abort:
            self._stepper.abort_under_way()
        self._name = command
        return self.info(retracted)

    def release(self) -> None:
        self._stepper.detach()
        self.is_loaded = False

    def reload(self) -> None:
        """The files may have been overwritten meanwhile, which `info` then shows."""
        candidate = self._load(self._revision.folder, list(self._revision.overlays), None)
        self._stepper.attach(self._build(candidate.model, candidate.drafter))
        self._note(candidate)
        self.is_loaded = True

    def _swap(self, candidate: _Candidate, abort: bool) -> int:
        executor = self._build(candidate.model, candidate.drafter) if self.is_loaded else None
        if abort:
            self._stepper.abort_under_way()
        retracted = self._stepper.detach()
        if executor is not None:
            self._stepper.attach(executor)
        self._note(candidate)
        return retracted

    def _note(self, candidate: _Candidate) -> None:
        self._revision, self.size = candidate.revision, candidate.model.weight_bytes
        self._has_tower = candidate.model.vision is not None

    def _load(self, folder: Path, overlays: list[Path], changed: tuple[str, ...] | None) -> _Candidate:
        try:
            revision = self._revision.successor(folder, overlays)
            config = replace(self._config, model_path=str(folder))
            opener = self._leader.opener(revision) if self._leader else None
            tiling = self._image_tiling
            model = load_model(
                config, lambda done, total: None, revision, self.pool, opener=opener, image_tiling=tiling
            )
            for name, new in _fixed_facts(model).items():
                if new != (old := self._fixed[name]):
                    raise StartupError(f"The new weights are of another model: {name} is {new}, not {old}.")
            if changed is not None and self._has_tower and not model.vision:
                raise StartupError(f"The tensors do not fit the model. {model.image_refusal}")
            revision.check_replaces(self._revision, changed)
            _ = revision.identity(), revision.stored_names  # now, while the files are as they were read
            return _Candidate(revision, model, load_drafter(config, model))
        except TokenloomError:
            raise
        except Exception as error:  # whatever is wrong with the files, the old weights go on serving
            raise StartupError(f"The weights cannot be loaded: {type(error).__name__}: {error}.") from error


def _fixed_facts(model: LoadedModel) -> dict[str, object]:
    """Returns what the frontend, the scheduler and the grammars were told at the start."""
    names = ("architectures", "vocab_size", "hidden_size", "page_bytes", "groups")
    return {name: getattr(model, name) for name in names} | {"pooling": model.pooler and model.pooler.info}
