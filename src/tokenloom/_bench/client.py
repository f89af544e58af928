"""Streams replies from any OpenAI-compatible server, alone or together, noting when each piece arrives."""

import http.client
import json
import random
import ssl
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any
from urllib.parse import quote, urlsplit

import msgspec

from tokenloom._protocol.errors import StartupError

Prompt = str | list[Any]
"""Text, or a conversation's messages."""

_MAX_LINE_BYTES = 16 << 20
_FAILED_ENDINGS = ("abort", "error")


@dataclass
class Reply:
    """Times are `time.perf_counter`'s."""

    sent_at: float
    ended_at: float = 0.0
    pieces: list[str] = field(default_factory=list)
    piece_times: list[float] = field(default_factory=list)
    logprobs: list[tuple[str, float | None]] = field(default_factory=list)
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    completion_tokens: int | None = None
    finish_reason: str | None = None
    error: str | None = None

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class _Delta(msgspec.Struct):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class _TokenLogprob(msgspec.Struct):
    token: str
    logprob: float | None


class _Logprobs(msgspec.Struct):
    content: list[_TokenLogprob] | None = None
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None


class _Choice(msgspec.Struct):
    index: int = 0
    text: str | None = None
    delta: _Delta | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None


class _PromptDetails(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _Event(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


class _Failure(Exception):
    pass


_FAILURES = (_Failure, OSError, http.client.HTTPException, msgspec.DecodeError, UnicodeError, RecursionError)
_decode_event = msgspec.json.Decoder(_Event).decode


class Client:
    """Safe to share between threads. It follows no redirect and uses no proxy."""

    def __init__(
        self,
        url: str,
        *,
        api_key: str | None,
        model: str | None,
        api: str,
        extra_body: Mapping[str, Any],
        timeout: float,
    ) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            self._host, self._port = parts.hostname or "", parts.port
        except ValueError as error:
            raise StartupError(f"{url!r} is not a URL: {error}.") from None
        if parts.scheme not in ("http", "https") or not self._host or parts.username or parts.query:
            raise StartupError("The URL must be like http://HOST:PORT/v1, with no user name or query.")
        if api_key and not api_key.isprintable():
            raise StartupError("The API key holds a line break or another control character.")
        self._tls = ssl.create_default_context() if parts.scheme == "https" else None
        path = quote(parts.path.rstrip("/").removesuffix("/completions").removesuffix("/chat"), safe="/%:")
        self._path = path if "/v1" in path else f"{path}/v1"
        self._headers = {"Content-Type": b"application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}".encode()
        self._api, self._extra_body, self._timeout = api, extra_body, timeout
        self.url = f"{parts.scheme}://{parts.netloc}{self._path}"
        self.model = model or self._first_model()

    def ask(self, prompt: Prompt, fields: Mapping[str, Any], logprobs: bool = False) -> Reply:
        """Never raises: a failure is in the reply. The clock starts once the connection is open."""
        body = {"model": self.model, "stream": True, "stream_options": {"include_usage": True}, **fields}
        if isinstance(prompt, str) and self._api == "completions":
            path = "/completions"
            body |= {"prompt": prompt, "logprobs": 1} if logprobs else {"prompt": prompt}
        else:
            path = "/chat/completions"
            body["messages"] = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            body |= {"logprobs": True, "top_logprobs": 1} if logprobs else {}
        data = json.dumps({**body, **self._extra_body}).encode()
        reply = Reply(time.perf_counter())
        try:
            with closing(self._connect()) as connection:
                reply.sent_at = time.perf_counter()
                with closing(self._request(connection, path, data)) as response:
                    for event in _events(response):
                        _add(reply, event)
            if reply.finish_reason is None:
                raise _Failure("the stream ended without a finish_reason")
        except _FAILURES as error:
            reply.error = _describe(error)
        reply.ended_at = time.perf_counter()
        return reply

    def _first_model(self) -> str:
        try:
            with closing(self._connect()) as connection:
                listing = self._request(connection, "/models", None).read(_MAX_LINE_BYTES)
        except _FAILURES as error:
            raise StartupError(f"Cannot list the models at {self.url}: {_describe(error)}.") from None
        try:
            return str(json.loads(listing)["data"][0]["id"])
        except (ValueError, LookupError, TypeError, RecursionError):
            raise StartupError(f"{self.url}/models lists no model; name one with --model.") from None

    def _connect(self) -> http.client.HTTPConnection:
        connection = (
            http.client.HTTPSConnection(self._host, self._port, timeout=self._timeout, context=self._tls)
            if self._tls
            else http.client.HTTPConnection(self._host, self._port, timeout=self._timeout)
        )
        connection.connect()
        return connection

    def _request(
        self, connection: http.client.HTTPConnection, path: str, data: bytes | None
    ) -> http.client.HTTPResponse:
        connection.request("GET" if data is None else "POST", self._path + path, data, self._headers)
        response = connection.getresponse()
        if response.status != 200:
            text = response.read(4096).decode(errors="replace")
            try:
                text = _message(json.loads(text))
            except (ValueError, RecursionError):
                text = text or response.reason
            raise _Failure(f"HTTP {response.status}: {text}")
        return response


def _events(response: http.client.HTTPResponse) -> Iterator[_Event]:
    while line := response.readline(_MAX_LINE_BYTES):
        if line.startswith(b"data:") and (data := line[5:].strip()):
            if data == b"[DONE]":
                return
            yield _decode_event(data)


def _add(reply: Reply, event: _Event) -> None:
    if event.error:
        raise _Failure(f"in the stream: {_message(event.error)}")
    if usage := event.usage:
        reply.prompt_tokens, reply.completion_tokens = usage.prompt_tokens, usage.completion_tokens
        reply.cached_tokens = (usage.prompt_tokens_details or _PromptDetails()).cached_tokens
    for choice in event.choices or ():
        if choice.index:
            raise _Failure("the reply has several choices, and only one can be measured")
        if choice.finish_reason in _FAILED_ENDINGS:
            raise _Failure(f"the reply ended with {choice.finish_reason!r}")
        reply.finish_reason = choice.finish_reason or reply.finish_reason
        delta = choice.delta or _Delta()
        if text := (delta.reasoning_content or delta.reasoning or "") + (delta.content or choice.text or ""):
            reply.pieces.append(text)
            reply.piece_times.append(time.perf_counter())
        if logprobs := choice.logprobs:
            reply.logprobs += [(entry.token, entry.logprob) for entry in logprobs.content or ()]
            reply.logprobs += zip(logprobs.tokens or (), logprobs.token_logprobs or (), strict=False)


def _message(error: object) -> str:
    while isinstance(error, dict) and (inner := error.get("error") or error.get("message")):
        error = inner
    return str(error)


def _describe(error: BaseException) -> str:
    if isinstance(error, msgspec.DecodeError):
        return f"an event is not in OpenAI's format: {error}"
    text = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return " ".join(text.split())[:300].removesuffix(".")


def poisson_times(count: int, rate: float, generator: random.Random) -> list[float]:
    return list(accumulate((generator.expovariate(rate) for _ in range(count - 1)), initial=0.0))


def run_together(
    calls: Sequence[Callable[[], Reply]],
    concurrency: int,
    start_times: Sequence[float] | None = None,
    on_reply: Callable[[int], None] = lambda done: None,
) -> list[Reply]:
    """The replies, in order. A call that is due but finds no slot counts the wait as its own."""
    replies: dict[int, Reply] = {}
    slots, lock = threading.Semaphore(concurrency), threading.Lock()

    def call(index: int, waited: float) -> None:
        try:
            reply = calls[index]()
            reply.sent_at -= waited
            with lock:
                replies[index] = reply
                on_reply(len(replies))
        finally:
            slots.release()

    began = time.perf_counter()
    for index in range(len(calls)):
        if start_times:
            time.sleep(max(began + start_times[index] - time.perf_counter(), 0))
        slots.acquire()
        waited = time.perf_counter() - began - start_times[index] if start_times else 0.0
        threading.Thread(target=call, args=(index, waited), daemon=True).start()  # Ctrl-C need not wait
    for _ in range(concurrency):
        slots.acquire()
    return [replies[index] for index in range(len(calls))]
