"""The fields by which a router pairs a prefill server with a decode server."""

from typing import Annotated, Any, ClassVar

import msgspec

from tokenloom._api.decoding import Routed
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.pairing import DEFAULT_BOOTSTRAP_PORT, Pairing

_Host = Annotated[str, msgspec.Meta(max_length=255)]
_Port = Annotated[int, msgspec.Meta(ge=0, le=65535)]
_Room = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
_FIELDS = ("bootstrap_room", "bootstrap_host", "bootstrap_port", "disagg_prefill_dp_rank")


class Paired(Routed, kw_only=True):
    bootstrap_room: _Room | list[_Room] | None = None
    bootstrap_host: _Host | list[_Host | None] | None = None
    bootstrap_port: _Port | list[_Port | None] | None = None
    disagg_prefill_dp_rank: _Port | list[_Port | None] | None = None

    ignored: ClassVar[frozenset[str]] = Routed.ignored - set(_FIELDS)

    def pairings(self, prompts: int, samples: int = 1) -> list[Pairing | None]:
        """One for each prompt. Its samples share their pages, so they share the first one's room."""
        if self.bootstrap_room is None:
            return [None] * prompts
        rooms, hosts, ports, ranks = (self._column(name, prompts, samples) for name in _FIELDS)
        if isinstance(self.bootstrap_room, int):
            rooms = [(room + index) % 2**63 for index, room in enumerate(rooms)]
        return [
            Pairing(room, host, port or DEFAULT_BOOTSTRAP_PORT, rank)
            for room, host, port, rank in zip(rooms, hosts, ports, ranks, strict=True)
        ]

    def _column(self, name: str, prompts: int, samples: int) -> list[Any]:
        value = getattr(self, name)
        if not isinstance(value, list):
            return [value] * prompts
        if not value or len(value) not in (prompts, prompts * samples):
            raise RequestError(f"{name} has {len(value)} entries for {prompts} prompts.", param=name)
        return value[:: len(value) // prompts]
