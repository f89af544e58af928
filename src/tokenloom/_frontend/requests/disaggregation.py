"""Makes a request that a router sent to two servers into this server's half of it: prefill or decode."""

import asyncio
import contextlib

from msgspec.structs import replace

from tokenloom._frontend.control.operations import Control
from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.control import RefuseRooms
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.generation import GenerationRequest
from tokenloom._protocol.pairing import Pairing, loopback_address


class RouterPairing:
    """A request with no `bootstrap_room` is served whole, in any mode."""

    def __init__(self, config: EngineConfig, control: Control) -> None:
        self._config = config
        self._control = control
        self._calls: set[asyncio.Task[None]] = set()

    def own_half(self, request: GenerationRequest) -> GenerationRequest:
        pairing, mode = request.pairing, self._config.disaggregation_mode
        if pairing is None:
            return request
        if mode == "prefill":
            return self._prefill_half(request, pairing.room)
        if mode != "decode":
            return replace(request, pairing=None)
        if not pairing.host:
            raise RequestError("bootstrap_room needs bootstrap_host.", param="bootstrap_host")
        if self._config.cluster_secret is None and loopback_address(pairing.host) is None:
            message = "bootstrap_host must be a loopback address, since this server has no cluster_secret."
            raise RequestError(message, param="bootstrap_host")
        return request

    def refused(self, requests: list[GenerationRequest], error: RequestError) -> None:
        """Lets the decode servers know, so that they neither wait nor answer."""
        rooms = [request.pairing.room for request in requests if request.pairing is not None]
        if rooms and self._config.disaggregation_mode == "prefill":
            call = asyncio.create_task(self._tell_workers(RefuseRooms(rooms, str(error), error.status)))
            self._calls.add(call)
            call.add_done_callback(self._calls.discard)

    def _prefill_half(self, request: GenerationRequest, room: int) -> GenerationRequest:
        wanted, replica = request.sampling.max_new_tokens, request.routed_dp_rank
        sampling = replace(request.sampling, max_new_tokens=1 if wanted is None else min(wanted, 1))
        sampling.min_new_tokens = min(sampling.min_new_tokens, 1)
        if replica is None and self._config.dp_size > 1:
            replica = room % self._config.dp_size  # where the decode worker will look
        return replace(request, sampling=sampling, pairing=Pairing(room), routed_dp_rank=replica)

    async def _tell_workers(self, command: RefuseRooms) -> None:
        with contextlib.suppress(RequestError):  # then the decode side's time limit has to do
            await self._control.call(command)
