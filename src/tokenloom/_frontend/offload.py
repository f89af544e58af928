"""Keeps work on a large input off the event loop, where every stream would wait for it."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

import msgspec

_INLINE_BYTES = 32 << 10  # a few milliseconds of parsing or rendering, which is not worth a thread

_Result = TypeVar("_Result")


async def offload_if_large(subject: object, work: Callable[[], _Result]) -> _Result:
    """`subject` is what `work` reads: bytes, or a request's typed form."""
    return await asyncio.to_thread(work) if _is_large(subject) else work()


def _is_large(subject: object) -> bool:
    try:
        return len(subject if isinstance(subject, bytes) else msgspec.json.encode(subject)) > _INLINE_BYTES
    except (TypeError, ValueError, RecursionError):  # a Python caller's own objects
        return True
