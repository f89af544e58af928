"""Tells web pages from other clients, and lets in those of `--cors-origins`.

A browser says where a request comes from in `Origin`, unless it is a GET, and in `Sec-Fetch-Site`, unless it
goes to a plain http:// name. So a page's GET to a name that resolves to loopback has neither, and only the
browser's own habits tell it from a program's request through a proxy.
"""

import ipaddress
import re
from collections.abc import Iterable, Mapping
from urllib.parse import urlsplit

from tokenloom._protocol.errors import RequestError, StartupError

Headers = Mapping[bytes, bytes]

_ORIGIN = re.compile(r"([a-z][a-z0-9+.-]*)://([a-z0-9_.*-]+|\[[0-9a-f:.]+\])(?::(\d{1,5}|\*))?")
_DEFAULT_PORTS = {"http": "80", "https": "443"}
# Installed applications and extensions: no web page can have such an origin.
_APPLICATIONS = ("app", "tauri", "vscode-file", "chrome-extension", "moz-extension", "safari-web-extension")
_BROWSER_AGENT = re.compile(rb"Mozilla/5\.0 .*(AppleWebKit|Gecko)/")
_PREFLIGHT_HEADERS = [
    (b"access-control-allow-methods", b"GET, POST, PUT, DELETE"),
    (b"access-control-allow-private-network", b"true"),
    (b"access-control-max-age", b"600"),
]


class Origins:
    """The origins whose pages may call the server. A `*` stands for any text."""

    def __init__(self, patterns: Iterable[str] = ()) -> None:
        parsed = [_parse(each.strip()) for pattern in patterns for each in pattern.split(",") if each.strip()]
        self._origins = _any_of(origin for origin, _ in parsed)
        self._hosts = _any_of(host for _, host in parsed)

    def reply_headers(self, headers: Headers) -> list[tuple[bytes, bytes]]:
        """What lets a page read the reply. Empty unless its origin is listed."""
        origin = headers.get(b"origin")
        if origin is None or not self._is_listed(origin.decode("latin-1")):
            return []
        return [
            (b"access-control-allow-origin", origin),
            (b"access-control-expose-headers", b"retry-after, *"),
            (b"vary", b"origin"),
        ]

    def answer_preflight(self, headers: Headers) -> list[tuple[bytes, bytes]]:
        if not self.reply_headers(headers):
            raise _refusal(_text(headers, b"origin"))
        asked = headers.get(b"access-control-request-headers", b"*")
        return [*_PREFLIGHT_HEADERS, (b"access-control-allow-headers", asked)]

    def refuse_other_pages(self, method: str, headers: Headers, has_effect: bool, is_page: bool) -> None:
        """Raises `RequestError` (403) for a browser, unless it acts for its user or for a page that may call.

        A route `has_effect` if a page gains by calling it even where it cannot read the answer.
        """
        host, site = _text(headers, b"host"), headers.get(b"sec-fetch-site")
        if origin := _text(headers, b"origin"):
            is_same = site == b"same-origin" if site else origin.partition("://")[2] == host
            is_own = is_same and _is_loopback(_host_of(origin))
            if not (is_own or self._is_listed(origin) or origin.partition("://")[0] in _APPLICATIONS):
                raise _refusal(origin)
            return
        if site is None and not _is_unmarked_browser(method, headers, has_effect):
            return
        name = _host_of(f"//{host}")
        if not (_is_loopback(name) or self._hosts.fullmatch(name)):
            raise _refusal(f"{'https' if site else 'http'}://{host}")
        referrer = "/".join(_text(headers, b"referer").split("/")[:3])
        if site in (b"none", b"same-origin") or self._is_listed(referrer):
            return
        follows_link = is_page and headers.get(b"sec-fetch-dest") == b"document"
        if has_effect or (site is not None and not follows_link):
            raise _refusal(referrer)

    def _is_listed(self, origin: str) -> bool:
        return self._origins.fullmatch(origin.lower()) is not None


def is_preflight(method: str, headers: Headers) -> bool:
    return method == "OPTIONS" and b"origin" in headers and b"access-control-request-method" in headers


def is_from_web_page(method: str, headers: Headers) -> bool:
    """An address that the user has typed is no page's request, if the browser says so."""
    if (site := headers.get(b"sec-fetch-site")) is not None:
        return site != b"none" or b"origin" in headers
    return b"origin" in headers or _is_unmarked_browser(method, headers, has_effect=True)


def _is_unmarked_browser(method: str, headers: Headers, has_effect: bool) -> bool:
    if method not in ("GET", "HEAD"):
        return False
    if _BROWSER_AGENT.match(headers.get(b"user-agent", b"")):
        return True
    # Some browsers let a script replace the agent, but none lets it remove the language. Node's fetch sends a
    # language too, with a header that no script can set.
    return has_effect and b"accept-language" in headers and b"sec-fetch-mode" not in headers


def _parse(pattern: str) -> tuple[str, str]:
    """The origin as a browser writes it, and its host."""
    if pattern in ("*", "null"):
        return pattern, pattern.removeprefix("null")
    if (match := _ORIGIN.fullmatch(pattern.lower().removesuffix("/"))) is None:
        raise StartupError(
            f"--cors-origins takes origins such as http://localhost:3000, with no path, not {pattern!r}."
        )
    scheme, host, port = match.groups()
    ending = "" if port in (None, _DEFAULT_PORTS.get(scheme)) else f":{port}"
    return f"{scheme}://{host}{ending}", host.strip("[]") if scheme in _DEFAULT_PORTS else ""


def _any_of(patterns: Iterable[str]) -> re.Pattern[str]:
    choices = [re.escape(pattern).replace(r"\*", ".*") for pattern in patterns if pattern]
    return re.compile("|".join(choices) or "(?!)")


def _host_of(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def _is_loopback(host: str) -> bool:
    """Only names that no DNS server has a say in."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


def _text(headers: Headers, name: bytes) -> str:
    return headers.get(name, b"").decode("latin-1")


def _refusal(origin: str) -> RequestError:
    flag = f"--cors-origins {origin[:300] or 'ORIGIN'}"
    return RequestError(f"A web page may call this server only if it is started with '{flag}'.", 403)
