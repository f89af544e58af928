"""/infill, in llama.cpp's shape, which editors' plug-ins speak."""

import os
import re
import time
from collections.abc import Mapping
from contextlib import aclosing
from typing import Any, ClassVar

import msgspec

from tokenloom._api.chats import Json, own_fields
from tokenloom._api.dialects import LLAMA_CPP
from tokenloom._api.openai.models import choose_model
from tokenloom._api.openai.options import ONE_PLAIN_REPLY, Options
from tokenloom._api.service import POST, Events, Route, Service
from tokenloom._frontend.infill import Infill
from tokenloom._frontend.replies.reply_stream import raise_if_failed
from tokenloom._protocol.generation import GenerationRequest, batch_rids

_RANDOM_SEEDS = (-1, 2**32 - 1)
_OFF: dict[str, dict[str, float]] = {  # by sampler
    "temperature": {"temperature": 1.0},
    "top_k": {"top_k": -1},
    "top_p": {"top_p": 1.0},
    "min_p": {"min_p": 0.0},
    "penalties": {"repetition_penalty": 1.0, "frequency_penalty": 0.0, "presence_penalty": 0.0},
}
_LINE = re.compile(r"([ \t]*)([^\n]*\n?)")


class ExtraFile(msgspec.Struct):
    text: str
    filename: str = ""


class InfillRequest(Options, kw_only=True):
    input_prefix: str = ""
    input_suffix: str = ""
    input_extra: list[ExtraFile] = msgspec.field(default_factory=list)
    prompt: str = ""  # follows the prefix
    n_predict: int | None = None
    n_indent: int = 0
    t_max_predict_ms: float = 0
    samplers: list[str] | None = None
    response_fields: list[str] = msgspec.field(default_factory=list)
    return_tokens: bool = False

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {**Options.unsupported, **ONE_PLAIN_REPLY}
    names: ClassVar[Mapping[str, str]] = {
        **Options.names,
        "max_new_tokens": "n_predict",
        "max_tokens": "n_predict",
    }


async def infill(service: Service, request: InfillRequest) -> Json | Events[Json]:
    frontend = service.frontend
    model = choose_model(frontend, request)
    writer = Infill(frontend, "/infill")
    if request.seed in _RANDOM_SEEDS:
        request.seed = None
    for sampler in () if request.samplers is None else _OFF.keys() - request.samplers:
        for name, value in _OFF[sampler].items():
            setattr(request, name, value)
    lacking = ["infill"] if "infill" in (request.samplers or ()) else []  # plug-ins always ask for it

    def prepare() -> tuple[GenerationRequest, list[str]]:
        settings, relaxed = request.settings(request.n_predict, None)
        files = [(file.filename, file.text) for file in request.input_extra]
        settings.text = writer.prompt(request.input_prefix + request.prompt, request.input_suffix, files)
        (settings.rid,) = batch_rids(request.rid or os.urandom(16).hex(), 1)
        return writer.with_stop_tokens(settings), [*relaxed, *lacking]

    events = _events(service, request, model, *await service.chat.offload(prepare))
    if request.stream:
        return events
    async with aclosing(events):
        return await anext(events)


class _Lines:
    """Ends the reply at a later line that is indented too little, or at a line's end once time is up."""

    def __init__(self, indent: int, milliseconds: float) -> None:
        self._indent = indent
        self._seconds = milliseconds / 1000
        self._started: float | None = None
        self._blanks: str | None = None  # that begin a line which has nothing else so far
        self.has_ended = False

    def feed(self, text: str, final: bool) -> str:
        self._started = self._started or time.monotonic()
        is_late = 0 < self._seconds < time.monotonic() - self._started
        kept = []
        for blanks, rest in _LINE.findall(text):
            if self._blanks is not None:
                blanks = self._blanks = self._blanks + blanks
                if not rest:
                    continue
                if len(blanks) < self._indent:
                    self.has_ended = True
                    break
            kept.append(blanks + rest)
            self._blanks = "" if rest.endswith("\n") else None
            if is_late and rest.endswith("\n"):
                self.has_ended = True
                break
        return "".join(kept) + ((self._blanks or "") if final and not self.has_ended else "")


async def _events(
    service: Service, request: InfillRequest, model: str, settings: GenerationRequest, relaxed: list[str]
) -> Events[Json]:
    """Only the last, unless the request streams."""
    lines, started = _Lines(request.n_indent, request.t_max_predict_ms), time.monotonic()
    first_token_at = 0.0
    pieces: list[str] = []
    tokens: list[int] = []
    reply_stream = await service.frontend.generate([settings])
    try:
        async for delta in reply_stream:
            raise_if_failed(delta)
            first_token_at = first_token_at or time.monotonic()
            tokens += delta.tokens
            text = lines.feed(delta.text, delta.finish is not None)
            if request.stream:
                yield {"index": 0, "content": text, "tokens": delta.tokens, "stop": False}
            else:
                pieces.append(text)
            if lines.has_ended:
                break
    finally:
        reply_stream.close()
    finish = None if lines.has_ended else delta.finish
    word = finish.matched if finish and isinstance(finish.matched, str) else ""
    reply = {
        "index": 0,
        "content": "".join(pieces),
        "tokens": tokens if request.return_tokens and not request.stream else [],
        "stop": True,
        "model": model,
        "stop_type": "word" if word else "eos" if finish and finish.type == "stop" else "limit",
        "stopping_word": word,
        "truncated": False,
        "tokens_predicted": len(tokens),
        "tokens_evaluated": len(delta.prompt_ids),
        "tokens_cached": delta.cached_tokens,
        "timings": {
            "cache_n": delta.cached_tokens,
            **_timings("prompt", len(delta.prompt_ids) - delta.cached_tokens, first_token_at - started),
            **_timings("predicted", len(tokens), time.monotonic() - first_token_at),
        },
        **own_fields(tuple(relaxed), delta),
    }
    yield _chosen(reply, request.response_fields) if request.response_fields else reply


def _timings(name: str, tokens: int, seconds: float) -> dict[str, float]:
    return {
        f"{name}_n": tokens,
        f"{name}_ms": 1000 * seconds,
        f"{name}_per_token_ms": 1000 * seconds / max(tokens, 1),
        f"{name}_per_second": tokens / seconds if seconds else 0,
    }


def _chosen(reply: dict[str, Any], paths: list[str]) -> Json:
    fields = reply | {f"timings/{name}": value for name, value in reply["timings"].items()}
    return {path: fields[path] for path in paths if path in fields}


ROUTES = (Route(("/infill",), POST, infill, InfillRequest, "Fill in the middle", dialect=LLAMA_CPP),)
