"""Downloads a large file so that an interruption loses nothing. huggingface_hub would start afresh."""

import errno
import fcntl
import hashlib
import os
import re
import shutil
from collections.abc import Callable
from http.client import HTTPException, HTTPResponse
from pathlib import Path

from tokenloom._hub.repository import PARTIAL

_PIECE_BYTES = 1 << 20


def download(
    open_from: Callable[[int], HTTPResponse], blob: Path, size: int, on_progress: Callable[[int], None]
) -> None:
    """`open_from` asks for the bytes from an offset on. `blob` is named after its digest on the hub."""
    partial = blob.with_name(blob.name + PARTIAL)
    partial.parent.mkdir(parents=True, exist_ok=True)
    with partial.open("a+b", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # another download of it may be under way, and finish it
        if blob.exists():
            partial.unlink(missing_ok=True)
            return
        if file.seek(0, os.SEEK_END) > size:
            file.truncate(0)
        furthest = file.seek(0, os.SEEK_END)
        if (free := shutil.disk_usage(blob.parent).free) < size - furthest:
            needed = f"{(size - furthest) / 1e6:,.0f} MB are needed and {free / 1e6:,.0f} MB are free"
            raise OSError(errno.ENOSPC, needed)
        while furthest < size:  # for as long as each connection gets further
            cause: Exception = ConnectionError("the connection ended early")
            try:
                with open_from(file.tell()) as answer:
                    if answer.status != 206:  # so it sends the whole file
                        file.truncate(file.seek(0))
                    while piece := memoryview(answer.read1(min(_PIECE_BYTES, size - file.tell()))):
                        while piece:
                            piece = piece[file.write(piece) :]
                        on_progress(file.tell())
            except (HTTPException, ConnectionError, TimeoutError) as error:
                cause = error
            if file.tell() <= furthest:
                raise cause
            furthest = file.tell()
        file.seek(0)
        if (
            re.fullmatch("[0-9a-f]{64}", blob.name)
            and hashlib.file_digest(file, "sha256").hexdigest() != blob.name
        ):
            partial.unlink()
            raise ValueError("its bytes do not have the hub's digest, so they were discarded")
        partial.replace(blob)
