"""HTTP connections that bound what a client can hold, while it sends a request and while it reads a reply."""

import asyncio
import contextlib
import resource
from collections.abc import Sequence
from functools import cache
from http import HTTPStatus

import httptools
import msgspec
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from tokenloom._api.error_replies import error_reply
from tokenloom._frontend.requests import limits
from tokenloom._protocol.errors import RequestError

_LINGER_SECONDS = 1.0  # closing on unread data resets the connection, and the client would lose the refusal


@cache
def connection_limit() -> int:
    """Raises the limit on open files if it can. Each port gets at most a third of them."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 3 * limits.MAX_CONNECTIONS
    if hard != resource.RLIM_INFINITY:
        wanted = min(wanted, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
        wanted = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return wanted // 3


class GuardedConnection(HttpToolsProtocol):
    """Refuses one connection too many, a head that is too large, and a request that comes too slowly."""

    _is_receiving = False
    _is_refused = False
    _head_bytes = 0
    _unparsed_bytes = 0  # the parser keeps a header to itself until that ends
    _recent_bytes = 0
    _timer: asyncio.TimerHandle | None = None
    _unanswered: Sequence[RequestResponseCycle] = ()  # as of the latest request

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if len(self.connections) > (limit := connection_limit()):
            self._refuse(f"The server has reached its limit of {limit} connections.", 503)
        else:
            self._close_if_left_idle()

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_timer()
        self._unset_keepalive_if_required()
        self._end_handlers()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._is_refused:
            return
        self._unparsed_bytes += len(data)
        self._recent_bytes += len(data)
        self._parse(data)
        if self._is_refused:
            return
        if self._unparsed_bytes > limits.MAX_HEAD_BYTES:
            self._refuse_head()
        elif self._is_receiving:
            if self._timer is None:
                self._watch_receive_rate()
        elif self.cycle is None or self.cycle.response_complete:
            self._close_if_left_idle()

    def on_message_begin(self) -> None:
        self._is_receiving = True
        self._head_bytes = self._unparsed_bytes = 0
        super().on_message_begin()

    def on_url(self, url: bytes) -> None:
        self._count_head(len(url))
        super().on_url(url)

    def on_header(self, name: bytes, value: bytes) -> None:
        self._count_head(len(name) + len(value) + len(b": \r\n"))
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        self._unparsed_bytes = 0
        if self.parser.should_upgrade():
            return
        if len(self.pipeline) >= limits.MAX_PIPELINED_REQUESTS:
            self._refuse(f"More than {limits.MAX_PIPELINED_REQUESTS} requests are pipelined.", 429)
            raise _StopParsing
        super().on_headers_complete()
        self._unanswered = [cycle for cycle in (*self._unanswered, self.cycle) if not cycle.response_complete]

    def on_body(self, body: bytes) -> None:
        self._unparsed_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        self._is_receiving = False
        self._cancel_timer()
        super().on_message_complete()

    def _parse(self, data: bytes) -> None:
        """The parser stops at an offer to change protocols, such as h2c, and would skip the request's body.

        A server may ignore the offer, so a new parser reads the request again without it.
        """
        self._unset_keepalive_if_required()
        while not self._is_refused:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as offer:
                if self.parser.get_method() == b"CONNECT":
                    break
                data = self._head_without_offer() + data[offer.args[0] :]
                self.parser = httptools.HttpRequestParser(self)
            except httptools.HttpParserError:
                break
        if not self._is_refused:
            self._refuse("The request is not valid HTTP.", 400)

    def _head_without_offer(self) -> bytes:
        version = self.parser.get_http_version().encode()
        lines = [b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, version)]
        lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        return b"\r\n".join([*lines, b"", b""])

    def _count_head(self, size: int) -> None:
        self._head_bytes += size
        if self._head_bytes > limits.MAX_HEAD_BYTES:
            self._refuse_head()
            raise _StopParsing

    def _refuse_head(self) -> None:
        self._refuse(f"The URL and headers are larger than {limits.MAX_HEAD_BYTES >> 10} KiB.", 431)

    def _close_if_left_idle(self) -> None:
        """uvicorn counts idle time only from the end of a reply, and only until the next byte."""
        self.timeout_keep_alive_task = self.loop.call_later(
            self.timeout_keep_alive, self.timeout_keep_alive_handler
        )

    def _watch_receive_rate(self) -> None:
        self._recent_bytes = 0
        self._timer = self.loop.call_later(limits.RECEIVE_SECONDS, self._check_receive_rate)

    def _check_receive_rate(self) -> None:
        if self._recent_bytes >= limits.MIN_RECEIVED_BYTES or self.flow.read_paused:
            self._watch_receive_rate()
            return
        rate = f"{limits.MIN_RECEIVED_BYTES >> 10} KiB in {limits.RECEIVE_SECONDS:g} seconds"
        self._refuse(f"The request came too slowly: less than {rate}.", 408)

    def _refuse(self, message: str, status: int) -> None:
        self._is_refused = True
        self._cancel_timer()
        self.connections.discard(self)
        self._end_handlers()
        cycle = self.cycle
        is_owed = cycle is not None and not cycle.response_complete
        if is_owed and (cycle.response_started or not cycle.more_body or self.pipeline):
            self.transport.abort()  # the client would take the refusal for an earlier request's reply
            return
        body = msgspec.json.encode(error_reply(RequestError(message, status)))
        head = (
            f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\ncontent-type: application/json\r\n"
            f"content-length: {len(body)}\r\nconnection: close\r\n\r\n"
        )
        self.transport.write(head.encode() + body)
        self.transport.write_eof()
        self._timer = self.loop.call_later(_LINGER_SECONDS, self.transport.abort)

    def _end_handlers(self) -> None:
        """uvicorn tells only the last of a pipeline's requests, which is not the one that runs."""
        for cycle in self._unanswered:
            if not cycle.response_complete:
                cycle.disconnected = True
                cycle.message_event.set()

    def _cancel_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None


class _StopParsing(Exception):
    pass


def connection_type(reader_timeout: float) -> type[asyncio.Protocol]:
    class Connection(GuardedConnection):
        """Dropping the connection cancels its handler, even one that is blocked in `send`."""

        _deadline: asyncio.TimerHandle | None = None

        def pause_writing(self) -> None:
            super().pause_writing()
            self._set_deadline()

        def resume_writing(self) -> None:
            self._cancel_deadline()
            super().resume_writing()

        def connection_lost(self, exc: Exception | None) -> None:
            self._cancel_deadline()
            super().connection_lost(exc)

        def _set_deadline(self) -> None:
            unsent = self.transport.get_write_buffer_size()
            self._deadline = self.loop.call_later(reader_timeout, self._drop_unless_read, unsent)

        def _drop_unless_read(self, unsent: int) -> None:
            if self.transport.get_write_buffer_size() < unsent:
                self._set_deadline()
            else:
                self.transport.abort()

        def _cancel_deadline(self) -> None:
            if self._deadline is not None:
                self._deadline.cancel()

    return Connection
