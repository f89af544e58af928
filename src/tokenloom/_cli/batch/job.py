"""Runs a batch's lines through the HTTP API's handlers."""

import argparse
import asyncio
import sys
import time
from collections import deque
from contextlib import closing
from pathlib import Path

import msgspec
import xxhash

from tokenloom._api.error_replies import as_request_error
from tokenloom._api.service import Service
from tokenloom._cli.batch.input_output import Input, Output, line_digest
from tokenloom._cli.batch.lines import Refusal, parse_line
from tokenloom._cli.engine_flags import engine_settings, prepare_process
from tokenloom._cli.terminal import ProgressBar, printable
from tokenloom._engine.runtime import Runtime
from tokenloom._files import read_text
from tokenloom._frontend.frontend import Frontend
from tokenloom._protocol.errors import RequestError, StartupError

# Answers wait in memory for the lines before them. These bound how far the rest runs ahead of a slow line.
_WINDOW_ROUNDS = 4
_WINDOW_CHARACTERS = 64 << 20
_ERRORS_SHOWN = 20
# Refusals that are not the line's fault, and what gets past them.
_REMEDIES = {429: "run again with a lower --parallel or a higher --max-queued-requests", 503: "run again"}
# They came after the first release, so they count only when they are set.
_LATER_SETTINGS = (
    "truncate_inputs",
    "preferred_sampling_params",
    "default_chat_template_kwargs",
    "tempered_logprobs",
)

_Answer = tuple[str | int | None, object]


def run_job(arguments: argparse.Namespace) -> int:
    """Returns 0 if every line has a reply, and 3 if some have errors instead."""
    prepare_process(arguments)
    source = Input(Path(arguments.input))
    with (
        closing(Output(Path(arguments.output), source)) as output,
        closing(Runtime(engine_settings(arguments))) as runtime,
    ):
        output.begin(*runtime.call(lambda: _model_digests(runtime.frontend, arguments)))
        if output.done:
            print(f"{output.done:,} of {source.count:,} lines are already answered.", file=sys.stderr)
        service = Service(runtime.frontend, runtime.chat)
        runtime.run(_Job(service, source, output, arguments.parallel, arguments.max_tokens).run)
    source.check_unchanged()
    summary = f"{output.path} answers all {output.done:,} lines, {output.failed:,} of them with an error."
    print(summary, file=sys.stderr)
    return 3 if output.failed else 0


def _model_digests(frontend: Frontend, arguments: argparse.Namespace) -> list[str]:
    """Cover what can change an answer, and not what only changes the speed.

    The first is of the weights' content. The others are of their files, as the first release made them.
    """
    config, template = frontend.config, frontend.config.chat_template
    facts = (
        frontend.info.numerics,
        frontend.info.context_length,
        config.precision,
        config.is_embedding,
        str(frontend.tokenizer.folder.resolve()),
        read_text(Path(template)) if template and Path(template).is_file() else template,
        {name: frontend.adapters.digest_of(name) for name in sorted(frontend.adapters.loaded)},
        config.tool_call_parser,
        config.reasoning_parser,
        config.sampling_defaults,
        config.logit_processors,
        getattr(arguments, "served_model_name", None),  # the config's would tell two spellings of MODEL apart
        arguments.max_tokens,
        *([config.image_max_tokens] if config.image_max_tokens else []),  # earlier digests stay
        *([config.kv_format] if config.kv_format != "bfloat16" else []),
        *({name: value} for name in _LATER_SETTINGS if (value := getattr(config, name))),
    )
    identities = frontend.control.weights.identity, *frontend.info.file_stamps
    return [xxhash.xxh3_64_hexdigest(msgspec.json.encode((identity, *facts))) for identity in identities]


class _Job:
    def __init__(
        self, service: Service, source: Input, output: Output, parallel: int, max_tokens: int | None
    ) -> None:
        self._service = service
        self._source = source
        self._output = output
        self._parallel = parallel
        self._max_tokens = max_tokens
        self._slots = asyncio.Semaphore(parallel)
        self._window: deque[tuple[int, str, asyncio.Task[_Answer]]] = deque()  # number, line and answer
        self._window_characters = 0
        self._bar = ProgressBar(sys.stderr, "Answering")
        self._errors_shown = 0
        self._done_at_start, self._started_at = output.done, time.monotonic()

    async def run(self) -> None:
        try:
            self._show_progress()
            for number, line in self._output.unanswered():
                self._window.append((number, line, asyncio.create_task(self._answer(line))))
                self._window_characters += len(line)
                while (
                    len(self._window) >= _WINDOW_ROUNDS * self._parallel
                    or self._window_characters > _WINDOW_CHARACTERS
                ):
                    await self._write_oldest()
            while self._window:
                await self._write_oldest()
        finally:
            self._bar.close()
            for *_, task in self._window:
                task.cancel()

    async def _answer(self, line: str) -> _Answer:
        async with self._slots:
            parsed = parse_line(line, self._max_tokens)
            if isinstance(parsed, Refusal):
                return parsed.custom_id, parsed.error
            try:
                return parsed.custom_id, await parsed.route.handler(self._service, parsed.body)
            except Exception as error:
                return parsed.custom_id, as_request_error(error)

    async def _write_oldest(self) -> None:
        number, line, task = self._window.popleft()
        self._window_characters -= len(line)
        custom_id, answer = await task
        if isinstance(answer, RequestError):
            if remedy := _REMEDIES.get(answer.status):  # written down, it would never be tried again
                raise StartupError(f"Stopped at line {number}; {remedy} to go on from there. {answer}")
            self._show_error(number, answer)
        self._output.write(number, line_digest(line), custom_id, answer)
        self._show_progress()

    def _show_error(self, number: int, error: RequestError) -> None:
        self._errors_shown += 1
        if self._errors_shown <= _ERRORS_SHOWN:
            self._bar.close()
            more = " Later errors are only in the output." if self._errors_shown == _ERRORS_SHOWN else ""
            print(f"Line {number}: {printable(str(error)[:300])}{more}", file=sys.stderr)

    def _show_progress(self) -> None:
        done, total = self._output.done, self._source.count
        amount = f"{done:,} of {total:,} lines"
        if answered := done - self._done_at_start:
            minutes, seconds = divmod((total - done) * (time.monotonic() - self._started_at) / answered, 60)
            amount += f", {minutes:.0f}:{int(seconds):02} left"
        self._bar.draw(done / total, amount)
