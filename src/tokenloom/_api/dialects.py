"""What differs between the APIs on the wire: the shape of an error, and how a stream is framed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec

from tokenloom._api import error_replies
from tokenloom._protocol.errors import RequestError

_encode = msgspec.json.Encoder().encode


def _data_event(event: object) -> bytes:
    return b"data: %b\n\n" % _encode(event)


def _named_event(event: dict[str, Any]) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), _encode(event))


def _line(event: object) -> bytes:
    return _encode(event) + b"\n"


@dataclass(frozen=True)
class Dialect:
    error: Callable[[RequestError], object]  # the body of a refusal
    frame: Callable[[Any], bytes] = _data_event
    ending: bytes = b""  # follows a stream's last event
    stream_type: bytes = b"text/event-stream"

    def failure(self, error: RequestError) -> bytes:
        """What ends a stream that fails after it has begun."""
        body = msgspec.to_builtins(self.error(error))
        return self.frame({"type": "error", **body} if self.frame is _named_event else body) + self.ending


_DONE = b"data: [DONE]\n\n"

SGLANG = Dialect(error_replies.error_reply, ending=_DONE)
OPENAI = Dialect(error_replies.openai_error, ending=_DONE)
RESPONSES = Dialect(error_replies.openai_error, _named_event)
ANTHROPIC = Dialect(error_replies.anthropic_error, _named_event)
OLLAMA = Dialect(error_replies.ollama_error, _line, stream_type=b"application/x-ndjson")
LLAMA_CPP = Dialect(error_replies.error_reply)
