"""Holds a prompt's pixels where a worker on this machine can map them.

The memory has no name in any file system: it ends with the last process that has it open, however that ends.
"""

import os
from typing import BinaryIO

from tokenloom._frontend.requests import limits
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.images import SharedFile


def _can_share() -> bool:
    """A process that changed its user or gained capabilities is closed to its own children."""
    try:
        return hasattr(os, "memfd_create") and os.stat("/proc/self/fd").st_uid == os.geteuid()
    except OSError:
        return False


class Pixels:
    """Filled by one thread at a time. Where memory cannot be shared, the pixels travel in the message."""

    def __init__(self) -> None:
        self.users = 1
        self.shared: SharedFile | None = None
        self._file: BinaryIO | None = None
        self._inline: list[bytes] = []
        if _can_share():
            self._file = open(os.memfd_create("tokenloom-pixels"), "wb")  # noqa: SIM115
            descriptor = self._file.fileno()
            status = os.fstat(descriptor)
            path = f"/proc/{os.readlink('/proc/self')}/fd/{descriptor}"
            self.shared = SharedFile(path, status.st_dev, status.st_ino)

    @property
    def inline(self) -> bytes | None:
        return None if self.shared else b"".join(self._inline)

    def write(self, tile: bytes) -> None:
        """Raises ValueError once closed, which stops the work for a request that was cancelled."""
        if self._file is None:
            self._inline.append(tile)
        else:
            self._file.write(tile)
            self._file.flush()

    def close(self) -> None:
        if self._file is not None:
            self._file.close()


class PixelStore:
    """Counts who uses each prompt's pixels: the call that prepares them, then each of its sequences."""

    def __init__(self) -> None:
        self._held: set[Pixels] = set()

    def create(self) -> Pixels:
        if len(self._held) >= limits.MAX_HELD_PROMPTS:
            limit = f"{limits.MAX_HELD_PROMPTS} prompts"
            raise RequestError(f"The server holds as many images as it may ({limit}); try again later.", 429)
        pixels = Pixels()
        self._held.add(pixels)
        return pixels

    def release(self, pixels: Pixels) -> None:
        pixels.users -= 1
        if not pixels.users:
            self._held.remove(pixels)
            pixels.close()
