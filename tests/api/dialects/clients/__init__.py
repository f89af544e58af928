"""Programs that use real clients as their users would, setting only the address, the key and the model."""

import os
import sys

URL, KEY = os.environ.get("SERVER_URL", ""), os.environ.get("SERVER_KEY", "")
QUESTION = "What is the weather in Zürich?"
TOO_LONG = "word " * 2000
DOCUMENTS = ["Bananas are yellow.", "Paris is the capital of France."]

asked = []


def get_weather(city: str) -> str:
    """The weather now.

    Args:
        city: Where.
    """
    asked.append(city)
    return "sunny"


def stay_on_loopback():
    """No client may swallow the failure."""

    def check(event, arguments):
        if event == "socket.getaddrinfo" and arguments[0] not in ("127.0.0.1", b"127.0.0.1"):
            os.write(2, f"a client looked up {arguments[0]!r}\n".encode())
            os._exit(1)

    sys.addaudithook(check)
