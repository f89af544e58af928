"""Who may call what, on any transport."""

import hmac
import ipaddress
from collections.abc import Mapping

from tokenloom._frontend.callers import ANYONE, Caller
from tokenloom._protocol.errors import RequestError

FLAG_KEY_NAMES = ("api-key", "admin-api-key")
"""Beside named keys, the keys that these flags give are callers too, under the flags' names."""


class Access:
    """`address` is the one that the server listens on. The admin key opens everything."""

    def __init__(
        self,
        api_key: str | None,
        admin_key: str | None,
        address: str,
        named_keys: Mapping[str, Caller] | None = None,
    ) -> None:
        self._keys = {_as_bytes(key): caller for key, caller in (named_keys or {}).items()}
        self._needs_key = bool(api_key or named_keys)
        self._admin_key = _as_bytes(admin_key or api_key or "")
        self._admin_kind = "admin" if admin_key else "API"
        self._is_loopback = ipaddress.ip_address(address).is_loopback
        for name, key in zip(FLAG_KEY_NAMES, (api_key, admin_key), strict=True):
            if key:
                is_admin = _as_bytes(key) == self._admin_key
                self._keys[_as_bytes(key)] = Caller(name, is_admin=is_admin) if named_keys else ANYONE

    @property
    def trusts_its_address(self) -> bool:
        """Whether nothing but loopback keeps strangers out, which does not stop a web page."""
        return self._is_loopback and not self._needs_key

    def check(
        self,
        authorization: bytes | str,
        admin: bool = False,
        from_web_page: bool = False,
        api_key: bytes | str = b"",
    ) -> Caller:
        """Raises `RequestError` (401 or 403) unless a call with these two headers may go on.

        Either may hold the key, since some clients fill the other with a dummy.
        """
        scheme, _, token = _as_bytes(authorization).partition(b" ")
        given = [token.strip() if scheme.lower() == b"bearer" else b"", _as_bytes(api_key).strip()]
        found = [key for each in given if each for key in self._keys if hmac.compare_digest(each, key)]
        if admin and self._admin_key:
            if self._admin_key not in found:
                raise _wrong_key(self._admin_kind)
            return self._keys[self._admin_key]
        if self._needs_key and not found:
            raise _wrong_key("API")
        if admin and self._needs_key:
            raise RequestError(
                "This call bears on every caller, so no key of --api-keys may make it: "
                "start the server with --admin-api-key.",
                403,
            )
        if admin and not self._is_loopback:
            raise RequestError(
                "This call reaches the server's files or weights, and the server listens beyond loopback "
                "with no key: start it with --admin-api-key.",
                403,
            )
        if admin and from_web_page:  # any site that the operator visits can send requests to loopback
            raise RequestError(
                "A web page may make this call only with a key, whatever --cors-origins allows: "
                "see --admin-api-key.",
                403,
            )
        return self._keys[found[0]] if found else ANYONE


def _wrong_key(kind: str) -> RequestError:
    return RequestError(f"The {kind} key is missing or wrong: send 'Authorization: Bearer KEY'.", 401)


def _as_bytes(text: bytes | str) -> bytes:
    return text if isinstance(text, bytes) else text.encode(errors="surrogateescape")
