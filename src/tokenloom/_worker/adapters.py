"""The worker's LoRA adapters. They outlive a runner, since new weights come with a new one."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from weakref import WeakSet

from tokenloom._backends.runner import LowRank, Runner
from tokenloom._protocol.control import LoadAdapter, UnloadAdapter
from tokenloom._protocol.errors import RequestError
from tokenloom._scheduler.sequence import Sequence
from tokenloom._worker.commands import Commands, Later


class Adapters:
    def __init__(self, max_rank: int | None) -> None:
        self.numbers: dict[str, int] = {}  # by digest: what the runners call each adapter
        self._max_rank = max_rank
        self._files: dict[str, LoadAdapter] = {}
        self._unloading: set[str] = set()
        self._counter = itertools.count(1)
        self._runners: WeakSet[Runner] = WeakSet()  # weak, so that releasing the weights frees them

    def register(self, commands: Commands, is_in_use: Callable[[str], bool]) -> None:
        def unload(command: UnloadAdapter) -> Later:
            digest = command.digest
            if digest in self.numbers:
                self._unloading.add(digest)
            return Later(
                lambda: digest not in self._unloading or (not is_in_use(digest) and self._drop(digest))
            )

        commands.on(LoadAdapter, self._load)
        commands.on(UnloadAdapter, unload)

    def attach(self, runner: Runner) -> None:
        """Gives a new runner every adapter, now and from now on."""
        for digest, number in self.numbers.items():
            runner.add_adapter(number, self._deltas(runner, self._files[digest]))
        self._runners.add(runner)

    def usage(self, users: Iterable[Sequence], limit: int | None) -> dict[str, float] | None:
        """Returns `Load.lora`. Without a limit, there is a slot for each adapter that is held."""
        if not self.numbers:
            return None
        total = limit or len(self.numbers)
        used = min(len({user.adapter for user in users} - {None}), total)
        return {"slots_used": used, "slots_total": total, "utilization": used / total}

    def _load(self, command: LoadAdapter) -> None:
        self._unloading.discard(command.digest)
        if command.digest in self.numbers:
            return
        runners = list(self._runners)
        if not runners:
            raise RequestError("An adapter cannot be loaded while the weights are released.", 409)
        deltas, number = self._deltas(runners[0], command), next(self._counter)
        for runner in runners:
            runner.add_adapter(number, deltas)
        self.numbers[command.digest], self._files[command.digest] = number, command

    def _drop(self, digest: str) -> bool:
        self._unloading.remove(digest)
        del self._files[digest]
        number = self.numbers.pop(digest)
        for runner in self._runners:
            runner.remove_adapter(number)
        return True

    def _deltas(self, runner: Runner, files: LoadAdapter) -> Mapping[str, LowRank]:
        from tokenloom._models.lora import read_adapter

        return read_adapter(files.config, files.weights, runner.adapter_targets(), self._max_rank)
