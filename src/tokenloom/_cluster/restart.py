"""One attempt to give a replica a new worker, in the state that the others are in."""

import asyncio
from collections.abc import Callable

from msgspec.structs import replace

from tokenloom._cluster.broadcast import Broadcast
from tokenloom._cluster.link import Link, encode
from tokenloom._cluster.replica import Replica
from tokenloom._cluster.startup import difference
from tokenloom._cluster.worker import SILENT_SECONDS, Death, Host
from tokenloom._protocol.control import Command, CommitWeights, PrepareWeights, SetReleased
from tokenloom._protocol.errors import StartupError
from tokenloom._protocol.worker import Call, CallResult, FromWorker, Ready

_OWN_CALL = -1


class NotBack(Exception):
    def __init__(self, death: Death) -> None:
        super().__init__(death.cause)
        self.death = death


class Restart:
    def __init__(
        self, replica: Replica, host: Host, info: Ready, calls: Broadcast, replay: Callable[[], list[Command]]
    ) -> None:
        self._replica = replica
        self._host = host
        self._info = info
        self._calls = calls
        self._replay = replay
        self._inbox: asyncio.Queue[FromWorker | Death] = asyncio.Queue()

    async def run(self) -> None:
        """Raises `NotBack`. Otherwise the caller must admit the replica before it next awaits."""
        replica = self._replica
        try:
            await self._start()
            while not isinstance(ready := await self._next(), Ready):
                replica.worker.remove_address()
            replica.worker.remove_address()
            if problem := difference(ready, self._info):
                raise StartupError(problem)
            await self._catch_up(ready)
            while not self._inbox.empty():
                await self._next()  # which can only be its death
        except BaseException as error:
            self._calls.end_journal(replica)
            replica.unlink()
            replica.worker.kill()
            if isinstance(error, StartupError):
                raise NotBack(Death(str(error), "refusal")) from None
            if isinstance(error, Exception) and not isinstance(error, NotBack):  # such as no free descriptor
                cause = f"The worker could not be started, for {type(error).__name__}: {error}."
                raise NotBack(Death(cause, "refusal")) from None
            raise
        replica.info = ready

    async def _start(self) -> None:
        replica = self._replica
        await asyncio.to_thread(replica.worker.stop)
        # Requests were accepted for a pool of this size, and the first checkpoint may be gone.
        config = replace(replica.config, max_total_tokens=self._info.max_total_tokens)
        if (port := self._info.bootstrap_port) and not config.disaggregation_bootstrap_port:
            config = replace(config, disaggregation_bootstrap_port=port)  # the router has been told this one
        for command in self._replay():
            if isinstance(command, PrepareWeights):
                config = replace(config, model_path=command.folder, context_length=self._info.context_length)
        replica.worker = self._host.start(
            config, replace(replica.placement, memory_share=1.0, is_restart=True)
        )
        if replica.worker.started is not None:
            await asyncio.wrap_future(replica.worker.started)
        replica.link = Link(replica.worker)
        replica.link.listen(self._inbox.put_nowait, self._inbox.put_nowait)

    async def _catch_up(self, ready: Ready) -> None:
        # The frontend notes what a call changed one turn of the loop after its answer.
        answered = None
        while answered != self._calls.answered:
            answered = self._calls.answered
            await asyncio.sleep(0)
        commands, prepared = self._replay(), self._calls.prepared
        journal = self._calls.start_journal(self._replica)

        wanted = next(command.identity for command in commands if isinstance(command, CommitWeights))
        # Released weights are read afresh by every replica, and named anew if they have changed.
        is_released = any(isinstance(each, SetReleased) and "weights" in each.parts for each in commands)
        for command in commands:
            if not (isinstance(command, PrepareWeights) and ready.weights_identity == wanted):
                await self._tell(command, checks_weights=not is_released)
        if prepared is not None:
            await self._tell(prepared)
        while any(call.succeeded is not None for call in journal):
            if (call := journal.popleft()).succeeded is not False:
                await self._tell(call.command, checks_weights=not is_released)

    async def _tell(self, command: Command, checks_weights: bool = False) -> None:
        self._replica.send(encode(Call(_OWN_CALL, command)))
        while not isinstance(result := await self._next(), CallResult):
            pass
        if result.error is not None:
            raise StartupError(result.error)
        [answer] = result.answers
        if checks_weights and isinstance(command, CommitWeights) and answer["identity"] != command.identity:
            raise StartupError("The checkpoint's files have changed since the engine loaded them.")

    async def _next(self) -> FromWorker:
        try:
            async with asyncio.timeout(SILENT_SECONDS):
                message = await self._inbox.get()
        except TimeoutError:
            raise StartupError(
                f"The worker was silent for {SILENT_SECONDS:g} seconds as it loaded."
            ) from None
        if isinstance(message, Death):
            raise NotBack(message)
        return message
