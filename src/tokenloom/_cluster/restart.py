"""One attempt to give a replica a new worker, and to bring that worker to the desired state."""

import asyncio

from msgspec.structs import replace

from tokenloom._checkpoints.folder import KeptFiles
from tokenloom._cluster.broadcast import Broadcast
from tokenloom._cluster.link import Link, encode
from tokenloom._cluster.replica import Replica
from tokenloom._cluster.startup import difference
from tokenloom._cluster.worker import SILENT_SECONDS, Death, Host
from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.control import Command
from tokenloom._protocol.desired_state import DesiredState
from tokenloom._protocol.errors import StartupError
from tokenloom._protocol.worker import Call, CallResult, FromWorker, Ready

_OWN_CALL = -1


class RestartFailed(Exception):
    def __init__(self, death: Death) -> None:
        super().__init__(death.cause)
        self.death = death


class Restart:
    def __init__(
        self, replica: Replica, host: Host, info: Ready, calls: Broadcast, tokenizer: KeptFiles
    ) -> None:
        self._tokenizer = tokenizer
        self._replica = replica
        self._host = host
        self._info = info
        self._calls = calls
        self._inbox: asyncio.Queue[FromWorker | Death] = asyncio.Queue()

    async def run(self) -> None:
        """Returns with the worker in the desired state, or raises `RestartFailed`.

        The state may change at the next await, so the caller must admit the replica before then.
        """
        replica = self._replica
        try:
            config = await self._start()
            while not isinstance(ready := await self._next(), Ready):
                replica.worker.remove_address()
            replica.worker.remove_address()
            if problem := difference(ready, self._info):
                raise StartupError(problem)
            await self._catch_up(DesiredState.at_start(config, ready.weights_identity))
            while not self._inbox.empty():
                await self._next()  # this can only be the worker's death, which raises
        except BaseException as error:
            self._calls.end_catch_up(replica)
            replica.unlink()
            replica.worker.kill()
            if isinstance(error, RestartFailed) or not isinstance(error, Exception):
                raise
            cause = str(error)
            if not isinstance(error, StartupError):  # for example, no file descriptor is free
                cause = f"The worker could not be started, for {type(error).__name__}: {error}."
            raise RestartFailed(Death(cause, "refusal")) from None
        replica.info = ready

    async def _start(self) -> EngineConfig:
        replica, info = self._replica, self._info
        await asyncio.to_thread(replica.worker.stop)
        # Requests were accepted for this pool and context, and the first checkpoint may be gone.
        config = replace(
            replica.config,
            max_total_tokens=info.max_total_tokens,
            context_length=info.context_length,
            image_max_tokens=replica.config.image_max_tokens if info.image_tiling else 0,
            model_path=self._calls.state.source.folder,
        )
        if (port := info.bootstrap_port) and not config.disaggregation_bootstrap_port:
            config = replace(config, disaggregation_bootstrap_port=port)  # the router has been told this one
        files = await asyncio.to_thread(self._tokenizer.contents)
        placement = replace(
            replica.placement,
            memory_share=1.0,
            is_restart=True,
            image_tiling=info.image_tiling,
            tokenizer_files=files,
        )
        replica.worker = self._host.start(config, placement)
        if replica.worker.started is not None:
            await asyncio.wrap_future(replica.worker.started)
        replica.link = Link(replica.worker)
        replica.link.listen(self._inbox.put_nowait, self._inbox.put_nowait)
        return config

    async def _catch_up(self, current: DesiredState) -> None:
        """The desired state may change while the worker runs commands, so this repeats until they agree."""
        self._calls.begin_catch_up(self._replica)
        while current is not (wanted := self._calls.state):
            for command in wanted.commands_from(current):
                current = current.after(command, await self._tell(command))
            # Released weights are read afresh by every replica, and renamed if their files have changed.
            if wanted.has_weights and current.weights_identity != wanted.weights_identity:
                raise StartupError("The checkpoint's files have changed since the engine loaded them.")
            current = wanted

    async def _tell(self, command: Command) -> object:
        self._replica.send(encode(Call(_OWN_CALL, command)))
        while not isinstance(result := await self._next(), CallResult):
            pass
        if result.error is not None:
            raise StartupError(result.error)
        return result.answers[0]

    async def _next(self) -> FromWorker:
        try:
            async with asyncio.timeout(SILENT_SECONDS):
                message = await self._inbox.get()
        except TimeoutError:
            raise StartupError(
                f"The worker was silent for {SILENT_SECONDS:g} seconds as it loaded."
            ) from None
        if isinstance(message, Death):
            raise RestartFailed(message)
        return message
