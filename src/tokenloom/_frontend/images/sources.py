"""Gets an image's bytes from where a request says they are, if the operator allows that place."""

import binascii
import os
import re
import stat
from pathlib import Path
from urllib.parse import unquote

from tokenloom._frontend.images.download import AllowedHosts
from tokenloom._frontend.requests import limits
from tokenloom._frontend.requests.limits import BadImage
from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.errors import StartupError

_SCHEME = re.compile(r"\s*([A-Za-z][A-Za-z0-9+.-]{0,15}):")
# A JPEG in base64 starts with a slash, as a path does. No path has this many letters and no dot.
_BASE64 = re.compile(r"[\w+/=\s-]{256}|[\w+/=\s-]{32,}\Z", re.ASCII)
_FILE_PREFIX = re.compile(r"\A//(localhost)?(?=/)")
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


class Sources:
    def __init__(self, config: EngineConfig) -> None:
        self._hosts = AllowedHosts(config.allowed_media_domains)
        self._folder = None
        if (folder := config.allowed_local_media_path) is not None:
            self._folder = Path(os.path.realpath(folder))
            if not folder or not self._folder.is_dir():
                raise StartupError(f"--allowed-local-media-path {folder!r} is not a folder.")

    def read(self, source: object) -> bytes:
        """Blocks. Raises `BadImage`."""
        if isinstance(source, bytes | bytearray | memoryview):
            limits.check_file_size(len(source))
            return bytes(source)
        if isinstance(source, Path):
            return self._read_file(str(source))
        if not isinstance(source, str):
            raise BadImage("must be a URL or base64, alone or as the url of an object with at most a detail")
        scheme = _SCHEME.match(source)
        if scheme is None:
            return _from_base64(source) if _BASE64.match(source) else self._read_file(source)
        rest = source[scheme.end() :]
        match scheme[1].lower():
            case "data":
                return _from_data_url(rest)
            case "http" | "https":
                return self._hosts.download(source.strip())
            case "file":
                return self._read_file(unquote(_FILE_PREFIX.sub("", rest)))
        raise BadImage(f"has the URL scheme {scheme[1]!r}, which is not supported; send a data: URL")

    def _read_file(self, name: str) -> bytes:
        if self._folder is None:
            raise BadImage(
                "is neither a URL nor base64, and local files are off; "
                "send a data: URL, or name a folder with --allowed-local-media-path"
            )
        try:
            if len(name) > 4096:
                raise ValueError
            inside = Path(os.path.realpath(self._folder / name)).relative_to(self._folder)
            with open(_open_without_links(self._folder, inside), "rb") as file:
                data = file.read(limits.MAX_FILE_BYTES + 1)
        except (OSError, ValueError):  # one answer, so that it tells nothing about what lies outside
            raise BadImage("is not a readable file inside the folder of --allowed-local-media-path") from None
        limits.check_file_size(len(data))
        return data


def _open_without_links(folder: Path, inside: Path) -> int:
    """Links are resolved already, so one that is met here was made since."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        for part in inside.parts:
            flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
            parent, descriptor = descriptor, os.open(part, flags, dir_fd=descriptor)
            os.close(parent)
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            raise ValueError
        return os.dup(descriptor)
    finally:
        os.close(descriptor)


def _from_data_url(rest: str) -> bytes:
    """The media type is not read: clients often call every image a JPEG."""
    header, comma, payload = rest.partition(",")
    if not comma or not header.rstrip().lower().endswith(";base64"):
        raise BadImage("is a data: URL without ';base64,'")
    for escape in ("%2B", "%2F", "%3D", "%2b", "%2f", "%3d") if "%" in payload else ():
        payload = payload.replace(escape, unquote(escape))  # `unquote` alone is slow on megabytes
    return _from_base64(payload)


def _from_base64(text: str) -> bytes:
    """Takes line breaks, the URL-safe alphabet and missing padding."""
    limits.check_file_size(len(text) // 2)
    try:
        letters = text.encode("ascii").translate(_FROM_URL_SAFE, b" \t\r\n").rstrip(b"=")
        limits.check_file_size(len(letters) * 3 // 4)
        return binascii.a2b_base64(letters + b"=" * (-len(letters) % 4), strict_mode=True)
    except ValueError:
        raise BadImage("is not valid base64") from None
