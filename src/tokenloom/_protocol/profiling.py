"""The commands that start and stop a profile."""

from typing import Annotated

import msgspec

from tokenloom._protocol.control import Command

_Name = Annotated[str, msgspec.Meta(pattern=r"\A[A-Za-z0-9_][A-Za-z0-9_.-]{0,79}\Z")]  # part of a file's name


class StartProfile(Command, frozen=True, forbid_unknown_fields=True):
    output_dir: str
    profile_id: _Name
    profile_prefix: _Name | None = None
    activities: tuple[str, ...] = ("CPU",)
    start_step: Annotated[int, msgspec.Meta(ge=0, le=2**62)] = 0  # steps to let pass first
    num_steps: Annotated[int, msgspec.Meta(ge=1, le=2**62)] | None = None
    profile_by_stage: bool = False
    with_stack: bool = False
    record_shapes: bool = False


class StopProfile(Command, frozen=True):
    """Answered with the paths of the files, also if the profile has ended by itself."""
