"""The state that every worker should be in, and the commands that bring a worker to it."""

from collections.abc import Mapping
from typing import Any, Self

import msgspec
from msgspec.structs import replace

from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.control import (
    Command,
    CommitWeights,
    Continue,
    DiscardWeights,
    LoadAdapter,
    MemoryPart,
    Pause,
    PauseMode,
    PrepareWeights,
    SetReleased,
    UnloadAdapter,
    WeightsInfo,
)


class DesiredState(msgspec.Struct, frozen=True, kw_only=True):
    """An immutable value. The cluster holds the current one, and replaces it as it answers each call.

    The parts that depend on one another have fields of their own. Any other command that has a `state_key`
    is kept in `latest`, and needs no code here.
    """

    source: PrepareWeights  # the files of the weights that serve
    weight_version: str
    weights_identity: str
    has_tower: bool = True  # false once weights without one have come
    prepared: PrepareWeights | None = None  # weights that are loaded but not yet committed
    adapters: Mapping[str, LoadAdapter] = {}  # by digest
    paused: PauseMode | None = None
    released: frozenset[MemoryPart] = frozenset()
    latest: Mapping[str, Command] = {}  # by `state_key`

    @classmethod
    def at_start(cls, config: EngineConfig, weights_identity: str) -> Self:
        """Returns the state of a worker that has just started with these settings."""
        source = PrepareWeights(config.model_path)
        return cls(source=source, weight_version=config.weight_version, weights_identity=weights_identity)

    @property
    def has_weights(self) -> bool:
        return "weights" not in self.released

    def after(self, command: Command, answer: Any = None) -> Self:
        """Returns the state after a successful command. Without a worker's `answer`, it is a prediction."""
        match command:
            case PrepareWeights():
                return replace(self, prepared=command)
            case DiscardWeights():
                return replace(self, prepared=None)
            case CommitWeights(version, identity):
                source = replace(self.prepared, changed=None) if self.prepared else self.source
                named = replace(self, weight_version=version, weights_identity=identity)
                return replace(named, source=source, prepared=None)._with_weights_in(answer)
            case SetReleased(parts):
                return replace(self, released=parts)._with_weights_in(answer)
            case LoadAdapter(digest):
                return replace(self, adapters={**self.adapters, digest: command})
            case UnloadAdapter(digest):
                others = {key: adapter for key, adapter in self.adapters.items() if key != digest}
                return replace(self, adapters=others)
            case Pause(mode):
                return replace(self, paused=mode)
            case Continue():
                return replace(self, paused=None)
        key = command.state_key
        return self if key is None else replace(self, latest={**self.latest, key: command})

    def after_failed(self, command: Command) -> Self:
        """A failure changes nothing, except that a failed step of a weight update abandons the update."""
        return replace(self, prepared=None) if command.state_key == PrepareWeights.state_key else self

    def commands_from(self, current: Self) -> list[Command]:
        """Returns the commands that, in this order, bring an idle worker from `current` to this state."""
        commands: list[Command] = []
        prepared, released = current.prepared, current.released

        must_load = (self.source, self.weights_identity) != (current.source, current.weights_identity)
        if must_load or self.weight_version != current.weight_version:
            commands.append(self.source if must_load else DiscardWeights())
            commands.append(CommitWeights(self.weight_version, self.weights_identity))
            prepared = None

        commands += [UnloadAdapter(digest) for digest in current.adapters if digest not in self.adapters]
        missing = [adapter for digest, adapter in self.adapters.items() if digest not in current.adapters]
        if missing and not current.has_weights:  # a worker loads no adapter while its weights are released
            released = frozenset()
            commands.append(SetReleased(released))
        commands += missing

        commands += [command for key, command in self.latest.items() if command != current.latest.get(key)]
        if self.paused != current.paused:
            commands.append(Pause(self.paused) if self.paused else Continue())
        if self.released != released:
            commands.append(SetReleased(self.released))
        if self.prepared is not prepared:  # equal commands may have read different files
            commands.append(self.prepared or DiscardWeights())
        return commands

    def _with_weights_in(self, answer: Any) -> Self:
        """A worker that finds the files changed serves them under another version, and says so."""
        if answer is None:
            return self
        info = msgspec.convert(answer, WeightsInfo)
        return replace(
            self, weight_version=info.version, weights_identity=info.identity, has_tower=info.has_tower
        )
