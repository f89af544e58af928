"""Turns a request message into the fields that the same request in JSON would have."""

import struct
from collections.abc import Mapping
from typing import Any

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message
from google.protobuf.struct_pb2 import ListValue, Struct

from tokenloom._protocol.errors import RequestError

Fields = dict[str, Any]

_FLOAT32 = struct.Struct("f")
_EXACT_INTEGERS = 2**53


def set_fields(message: Message, *ignored: str) -> Fields:
    """Every field that is set, so one that nobody takes up is refused by the route rather than lost."""
    return {
        field.name: _plain(field, value) for field, value in message.ListFields() if field.name not in ignored
    }


def rename(fields: Fields, **new_names: str) -> Fields:
    return {new_names.get(name, name): value for name, value in fields.items()}


def refuse(fields: Fields, *names: str) -> None:
    for name in names:
        if name in fields:
            raise RequestError(f"{name} is not supported.", param=name)


def with_placement(fields: Fields) -> Fields:
    """Where both services' prefill/decode pairing and replica enter a request, under /generate's names:

    `bootstrap_host`, `bootstrap_port`, `bootstrap_room` and `routed_dp_rank`.
    """
    fields = rename(fields, data_parallel_rank="routed_dp_rank")
    if (pairing := fields.pop("disaggregated_params", None)) is not None:
        fields |= {"bootstrap_room": 0, **pairing}  # the wire leaves out a value of 0
    return fields


def as_written(value: float) -> float:
    """The shortest decimal that gives this float32: the 0.7 that was meant, not 0.699999988."""
    for digits in (6, 7, 8):
        decimal = float(f"{value:.{digits}g}")
        if _FLOAT32.pack(decimal) == _FLOAT32.pack(value):
            return decimal
    return value


def _plain(field: FieldDescriptor, value: Any) -> Any:
    if isinstance(value, Struct):
        return _json_value(value)
    if isinstance(value, Message):
        return set_fields(value)
    if isinstance(value, Mapping):
        return {key: as_written(item) if type(item) is float else item for key, item in value.items()}
    if field.is_repeated:
        return list(value)
    return as_written(value) if type(value) is float else value


def _json_value(value: Any) -> Any:
    if isinstance(value, Struct):
        return {
            name: _json_value(value[name]) if item.WhichOneof("kind") else None
            for name, item in value.fields.items()
        }
    if isinstance(value, ListValue):
        return [
            _json_value(value[i]) if item.WhichOneof("kind") else None for i, item in enumerate(value.values)
        ]
    is_whole = type(value) is float and value.is_integer() and abs(value) <= _EXACT_INTEGERS
    return int(value) if is_whole else value  # a Struct has only doubles
