"""Downloads from the hosts that the operator names, and from no others."""

import contextlib
import socket
import string
import threading
import time
from collections.abc import Iterable
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from urllib.parse import quote, urljoin, urlsplit, urlunsplit

from tokenloom._frontend.requests import limits
from tokenloom._frontend.requests.limits import BadImage
from tokenloom._protocol.errors import StartupError

_PORTS = {"http": 80, "https": 443}
_REDIRECTS = (301, 302, 303, 307, 308)
_HEADERS = {"Accept": "image/*", "User-Agent": "tokenloom"}


class AllowedHosts:
    """An entry is HOST:PORT, or HOST for the scheme's usual port."""

    def __init__(self, entries: Iterable[str]) -> None:
        self._allowed = {_parse_entry(entry) for entry in entries}

    def download(self, url: str) -> bytes:
        """Blocks. Raises `BadImage`."""
        deadline = time.monotonic() + limits.FETCH_SECONDS
        try:
            for _ in range(limits.MAX_REDIRECTS + 1):
                answer = self._get(url, deadline)
                if isinstance(answer, bytes):
                    return answer
                url = urljoin(url, answer)
        except (OSError, HTTPException, ValueError) as error:
            if isinstance(error, TimeoutError) or time.monotonic() >= deadline:
                raise BadImage(f"took more than {limits.FETCH_SECONDS:g} seconds to download") from None
            raise BadImage(f"could not be downloaded ({type(error).__name__})") from None
        raise BadImage(f"redirects more than {limits.MAX_REDIRECTS} times")

    def _get(self, url: str, deadline: float) -> bytes | str:
        """The body, or where it redirects to. It connects to the very host and port that it has checked."""
        parts = urlsplit(url)
        if parts.scheme not in _PORTS or parts.username is not None:
            raise BadImage("leads to a URL that is not plain http or https")
        host, usual = parts.hostname or "", _PORTS[parts.scheme]
        port = usual if parts.port is None else parts.port
        if (host, port) not in self._allowed and not (port == usual and (host, None) in self._allowed):
            raise BadImage(
                f"is on {parts.netloc[:80]!r}, which --allowed-media-domains does not name; send a data: URL"
            )
        kind = HTTPSConnection if parts.scheme == "https" else HTTPConnection
        with contextlib.closing(kind(host, port, timeout=_seconds_left(deadline))) as connection:
            connection.connect()
            # A socket's own timeout starts anew with each byte.
            timer = threading.Timer(_seconds_left(deadline), _hang_up, [connection.sock])
            timer.start()
            try:
                target = urlunsplit(("", "", parts.path or "/", parts.query, ""))
                connection.request("GET", quote(target, string.punctuation), headers=_HEADERS)
                with connection.getresponse() as response:
                    if response.status in _REDIRECTS and (location := response.getheader("Location")):
                        return location
                    if response.status != 200:
                        raise BadImage(f"could not be downloaded: its host answered {response.status}")
                    limits.check_file_size(response.length or 0)
                    body = response.read(limits.MAX_FILE_BYTES + 1)
            finally:
                timer.cancel()
        _seconds_left(deadline)  # a body that was cut short may look complete
        limits.check_file_size(len(body))
        return body


def _parse_entry(entry: str) -> tuple[str, int | None]:
    with contextlib.suppress(ValueError):
        parts = urlsplit(f"//{entry}")
        if parts.hostname and parts.netloc == entry and not set(entry) & set("@*, "):
            return parts.hostname, parts.port
    raise StartupError(f"--allowed-media-domains takes HOST or HOST:PORT, not {entry!r}.")


def _seconds_left(deadline: float) -> float:
    seconds = deadline - time.monotonic()
    if seconds <= 0:
        raise TimeoutError
    return seconds


def _hang_up(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        socket.socket.shutdown(connection, socket.SHUT_RDWR)  # below TLS, which another thread is in
