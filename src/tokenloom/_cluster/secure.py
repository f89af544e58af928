"""Authenticates and encrypts a socket between machines, with ZMQ's CURVE and keys from a shared secret.

CURVE never sends the listener's public key, and only a peer that knows that key can begin a handshake.
Here it is as secret as the private one, so each side proves that it has the secret.
"""

import hmac
import os

import zmq
from zmq.utils import z85

from tokenloom._protocol.errors import StartupError


def new_salt() -> bytes:
    """Gives one link keys of its own. It need not be hidden."""
    return os.urandom(16)


def secure_listener(socket: zmq.Socket[bytes], secret: str, salt: bytes) -> None:
    socket.setsockopt(zmq.CURVE_SECRETKEY, _private_key(secret, salt))
    socket.setsockopt(zmq.CURVE_SERVER, 1)


def secure_caller(socket: zmq.Socket[bytes], secret: str, salt: bytes) -> None:
    socket.setsockopt(zmq.CURVE_SERVERKEY, zmq.curve_public(_private_key(secret, salt)))
    public, private = zmq.curve_keypair()
    socket.setsockopt(zmq.CURVE_PUBLICKEY, public)
    socket.setsockopt(zmq.CURVE_SECRETKEY, private)


def _private_key(secret: str, salt: bytes) -> bytes:
    if not zmq.has("curve"):
        raise StartupError("This build of pyzmq has no CURVE encryption; install its wheel from PyPI.")
    key: bytes = z85.encode(hmac.digest(secret.encode(), b"tokenloom link " + salt, "sha256"))
    return key
