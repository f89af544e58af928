"""Starts and stops a profile on every rank, for the server and `Engine`."""

import os
import time
from typing import Any

import msgspec

from tokenloom._frontend.control.operations import Control
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.profiling import StartProfile, StopProfile


async def start_profile(control: Control, **options: Any) -> None:
    """`options` are `StartProfile`'s fields. None stands for the default."""
    defaults = {
        "output_dir": os.environ.get("TMPDIR") or "/tmp",
        "profile_id": f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}",
    }
    given = {name: value for name, value in options.items() if value is not None and value != ""}
    try:
        command = msgspec.convert(defaults | given, StartProfile)
        msgspec.msgpack.encode(command)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise RequestError(f"A profile option is not valid: {error}.") from None
    await control.call(msgspec.structs.replace(command, output_dir=os.path.abspath(command.output_dir)))


async def stop_profile(control: Control) -> list[str]:
    """The paths of the files, each on its own rank's machine."""
    by_rank: list[list[str]] = await control.call(StopProfile(), list[str])
    return [path for paths in by_rank for path in paths]
