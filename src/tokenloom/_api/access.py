"""Who may call what, on any transport."""

import hmac
import ipaddress

from tokenloom._protocol.errors import RequestError


class Access:
    """`address` is the one that the server listens on. The admin key opens everything."""

    def __init__(self, api_key: str | None, admin_key: str | None, address: str) -> None:
        self._api_key = _as_bytes(api_key or "")
        self._admin_key = _as_bytes(admin_key or "")
        self._is_loopback = ipaddress.ip_address(address).is_loopback

    def check(self, authorization: bytes | str, admin: bool = False, from_web_page: bool = False) -> None:
        """Raises `RequestError` (401 or 403) unless a call with this Authorization value may go on."""
        if admin and self._admin_key:
            if not _has_key(authorization, self._admin_key):
                raise _wrong_key("admin")
        elif self._api_key:
            if not (_has_key(authorization, self._api_key) or _has_key(authorization, self._admin_key)):
                raise _wrong_key("API")
        elif admin and not self._is_loopback:
            raise RequestError(
                "This call reaches the server's files or weights, and the server listens beyond loopback "
                "with no key: start it with --admin-api-key.",
                403,
            )
        elif admin and from_web_page:  # any site that the operator visits can send requests to loopback
            raise RequestError("A web page may make this call only with a key: see --admin-api-key.", 403)


def _has_key(authorization: bytes | str, key: bytes) -> bool:
    scheme, _, given = _as_bytes(authorization).partition(b" ")
    return bool(key) and scheme.lower() == b"bearer" and hmac.compare_digest(given.strip(), key)


def _wrong_key(kind: str) -> RequestError:
    return RequestError(f"The {kind} key is missing or wrong: send 'Authorization: Bearer KEY'.", 401)


def _as_bytes(text: bytes | str) -> bytes:
    return text if isinstance(text, bytes) else text.encode(errors="surrogateescape")
