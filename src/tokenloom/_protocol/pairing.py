"""The two halves of a request whose prompt is read by one worker and answered by another."""

import ipaddress

import msgspec

from tokenloom._protocol.settings import DEFAULT_BOOTSTRAP_PORT


class Pairing(msgspec.Struct, frozen=True, omit_defaults=True):
    """Both halves name the same room. A worker is told a host only for a decode half."""

    room: int
    host: str | None = None
    port: int = DEFAULT_BOOTSTRAP_PORT  # of the prefill server's replica 0
    # The prefill replica, by default the room modulo their number. Crash dumps hold it under the other name.
    replica: int | None = msgspec.field(default=None, name="rank")


class Fetched(msgspec.Struct, omit_defaults=True):
    """Prompt tokens whose KV came from outside the worker's pool."""

    host: int = 0  # from the second cache tier; these count as cached too
    transferred: int = 0  # from a prefill worker


def loopback_address(host: str) -> str | None:
    """The address, if `host` is this machine without asking a resolver."""
    try:
        address = ipaddress.ip_address("127.0.0.1" if host == "localhost" else host.strip("[]"))
    except ValueError:
        return None
    return str(address) if address.is_loopback else None
