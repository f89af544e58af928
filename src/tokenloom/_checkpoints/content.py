"""SHA-256 of stretches of a checkpoint's files. Fingerprints rest on it, so its recipe never changes."""

import hashlib
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from tokenloom._checkpoints.checkpoint import Stretch
from tokenloom._protocol.errors import StartupError

_PIECE_BYTES = 64 << 20  # each is hashed by itself, so that threads can share one large file
_READ_BYTES = 1 << 20
_MOST_THREADS = 16


def digests_of(stretches: Mapping[str, Stretch]) -> dict[str, str]:
    """Each is the digest of its pieces' digests."""
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS), "hash") as threads:
        pieces = {
            name: [threads.submit(_piece, stretch, first) for first in range(0, stretch.size, _PIECE_BYTES)]
            for name, stretch in stretches.items()
        }
        return {name: digest_of(b"".join(each.result() for each in own)) for name, own in pieces.items()}


def digest_of_bytes(data: memoryview) -> str:
    """As `digests_of` would give it, if the bytes lay in a file."""
    firsts = range(0, len(data), _PIECE_BYTES)
    return digest_of(b"".join(hashlib.sha256(data[at : at + _PIECE_BYTES]).digest() for at in firsts))


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _piece(stretch: Stretch, first: int) -> bytes:
    """The file is not mapped, since a table that stays on disk would then count as memory."""
    digest, left = hashlib.sha256(), min(stretch.size - first, _PIECE_BYTES)
    buffer = memoryview(bytearray(min(left, _READ_BYTES)))
    try:
        with stretch.path.open("rb", buffering=0) as file:
            file.seek(stretch.offset + first)
            while left and (count := file.readinto(buffer[:left])):
                digest.update(buffer[:count])
                left -= count
    except OSError as error:
        raise StartupError(f"Cannot read {stretch.path}: {error.strerror}.") from error
    if left:
        raise StartupError(f"{stretch.path} was cut short while it was read.")
    return digest.digest()
