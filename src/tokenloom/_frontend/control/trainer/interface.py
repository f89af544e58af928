"""Finds which network interface leads to a host."""

import contextlib
import fcntl
import socket
import struct
import sys

_GET_ADDRESS = 0xC0206921 if sys.platform == "darwin" else 0x8915  # SIOCGIFADDR
_REQUEST = struct.Struct("16s4x4s16x")  # an ifreq: the interface's name, and its address in a sockaddr_in


def interface_towards(host: str, port: int) -> str | None:
    """Returns None unless the route there starts from an interface's first IPv4 address."""
    with contextlib.suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, port))  # which only looks up the route
        source = socket.inet_aton(probe.getsockname()[0])
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):  # it has no address
                answer = fcntl.ioctl(probe, _GET_ADDRESS, _REQUEST.pack(name.encode(), b""))
                if _REQUEST.unpack(answer)[1] == source:
                    return name
    return None
