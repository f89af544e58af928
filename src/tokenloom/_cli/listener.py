"""The server's socket. It is opened before the model loads, so a busy port is reported at once."""

import errno
import os
import socket

from tokenloom._protocol.errors import StartupError

_BACKLOG = 2048


def listen(host: str, port: int) -> socket.socket:
    """Clients that connect while the model loads wait, and are served the moment that it is ready."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        address = socket.getaddrinfo(os.fsencode(host), port, family, socket.SOCK_STREAM)[0][4]
        listener = socket.create_server(address[:2], family=family, backlog=_BACKLOG)
    except socket.gaierror:
        raise StartupError(f"Cannot listen on {host!r}: it is neither an address nor a known name.") from None
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise StartupError(
                f"Port {port} on {host} is already in use; choose another with --port."
            ) from None
        raise StartupError(f"Cannot listen on {host} port {port}: {os.strerror(error.errno or 0)}.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # inherited: a token is sent at once
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
