"""The bases of all request bodies, and how bytes become one or a sentence that says what is wrong."""

import re
from codecs import BOM_UTF8  # as in a file that `curl -d @FILE` sends
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, TypeVar, cast

import msgspec

from tokenloom._frontend.gil import uninterruptible
from tokenloom._frontend.requests.json_bodies import load_json, typed
from tokenloom._frontend.requests.limits import (
    MAX_JSON_DEPTH,
    MAX_JSON_ITEMS,
    has_too_many_items,
    is_too_deep,
)
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.pairing import Pairing
from tokenloom._protocol.settings import DEFAULT_BOOTSTRAP_PORT

_FIELD_IN_ERROR = re.compile(r"at `\$\.(\w+)|field `(\w+)`")
_SURROGATE_ESCAPE = re.compile(rb"\\u[dD][89a-fA-F]")

ROUTER_KEYS = frozenset(
    {
        "background",
        "bootstrap_host",
        "bootstrap_port",
        "bootstrap_room",
        "conversation_id",
        "custom_labels",
        "data_parallel_rank",
        "disagg_prefill_dp_rank",
        "log_metrics",
        "no_logs",
        "routed_dp_rank",
        "routing_key",
    }
)
"""What routers add to a body. None of it bears on the reply of a single server."""


class Body(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """A request's JSON object. A key that is null counts as absent."""

    model: str | None = None

    ignored: ClassVar[frozenset[str]] = ROUTER_KEYS
    """Keys that cannot change the reply."""

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {}
    """Options that we lack, each with the values that ask for nothing and so are accepted."""

    @classmethod
    def respelled(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """With other servers' spellings turned into this body's own."""
        return fields


class Routed(Body, kw_only=True):
    """The body of a request that one replica runs."""

    routed_dp_rank: int | None = None
    data_parallel_rank: int | None = None  # its older name

    ignored: ClassVar[frozenset[str]] = ROUTER_KEYS - {"routed_dp_rank", "data_parallel_rank"}

    @property
    def replica(self) -> int | None:
        return self.data_parallel_rank if self.routed_dp_rank is None else self.routed_dp_rank


_Body = TypeVar("_Body", bound=Body)
_Value = TypeVar("_Value")


def decode(data: bytes, body_type: type[_Body]) -> _Body:
    fields = _parse(data.removeprefix(BOM_UTF8)) if data else {}
    if not isinstance(fields, dict):
        raise RequestError("The request body must be a JSON object.")
    return from_fields(fields, body_type)


def from_fields(fields: dict[str, Any], body_type: type[_Body], where: str = "request") -> _Body:
    kept = supported_fields(body_type.respelled(fields), body_type.unsupported, body_type.ignored)
    return convert(kept, body_type, where)


def supported_fields(
    fields: Mapping[str, Any],
    unsupported: Mapping[str, tuple[object, ...]],
    ignored: frozenset[str] = frozenset(),
) -> dict[str, Any]:
    kept = {}
    for name, value in fields.items():
        if value is None or name in ignored:
            continue
        if name not in unsupported:
            kept[name] = value
        elif value not in unsupported[name]:
            allowed = " or ".join(msgspec.json.encode(neutral).decode() for neutral in unsupported[name])
            exception = f" with any value but {allowed}" if allowed else ""
            raise RequestError(f"{name} is not supported{exception}.", param=name)
    return kept


def convert(value: object, to: type[_Value], where: str = "request") -> _Value:
    try:
        return cast(_Value, typed(value, to))
    except msgspec.ValidationError as error:
        reason = str(error)
        names = [match[1] or match[2] for match in _FIELD_IN_ERROR.finditer(reason)]
        reason = reason[0].lower() + reason[1:].replace(" - at `$.", " at `")
        raise RequestError(f"Invalid {where}: {reason}.", param=names[-1] if names else None) from None


def _parse(data: bytes) -> object:
    if has_too_many_items(data):
        raise RequestError(f"The request body has more than {MAX_JSON_ITEMS} strings, arrays and objects.")
    try:
        value = load_json(data)
        too_deep = uninterruptible(_brackets_in, data) > MAX_JSON_DEPTH and is_too_deep(value)
    except RecursionError:
        too_deep = True
    except UnicodeDecodeError:
        raise RequestError("The request body is not valid UTF-8.") from None
    except msgspec.DecodeError as error:
        reason = str(error).removeprefix("JSON is malformed: ")
        if "surrogate" not in reason and "truncated" in reason and _SURROGATE_ESCAPE.search(data[-12:]):
            reason = "it holds half of a surrogate pair"
        raise RequestError(f"The request body is not valid JSON: {reason}.") from None
    if too_deep:
        raise RequestError(f"The request body is nested more than {MAX_JSON_DEPTH} levels deep.")
    return value


def _brackets_in(data: bytes) -> int:
    return data.count(b"[") + data.count(b"{")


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
        """One for each prompt. Its samples share their pages, and so the first one's `bootstrap_room`."""
        if self.bootstrap_room is None:
            return [None] * prompts
        bootstrap_rooms, hosts, ports, replicas = (self._column(name, prompts, samples) for name in _FIELDS)
        if isinstance(self.bootstrap_room, int):
            bootstrap_rooms = [(room + index) % 2**63 for index, room in enumerate(bootstrap_rooms)]
        return [
            Pairing(room, host, port or DEFAULT_BOOTSTRAP_PORT, replica)
            for room, host, port, replica in zip(bootstrap_rooms, hosts, ports, replicas, strict=True)
        ]

    def _column(self, name: str, prompts: int, samples: int) -> list[Any]:
        value = getattr(self, name)
        if not isinstance(value, list):
            return [value] * prompts
        if not value or len(value) not in (prompts, prompts * samples):
            raise RequestError(f"{name} has {len(value)} entries for {prompts} prompts.", param=name)
        return value[:: len(value) // prompts]
