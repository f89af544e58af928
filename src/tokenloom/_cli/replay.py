"""`tokenloom replay`: runs a crash dump's requests on a fresh engine, and compares the tokens."""

import argparse
import asyncio
import os
from contextlib import closing
from itertools import zip_longest
from pathlib import Path

import msgspec
import uvloop

from tokenloom._cli.engine_flags import engine_settings, prepare_process
from tokenloom._cluster.process import WorkerProcess
from tokenloom._files import read_text
from tokenloom._frontend.frontend import Frontend
from tokenloom._frontend.monitor.crash_dump import FORMAT, VERSION, Header, SavedReply, SavedRequest
from tokenloom._hub import resolve_adapter
from tokenloom._protocol.errors import RequestError, StartupError
from tokenloom._protocol.settings import FLAGS
from tokenloom._serving.launch import Launch, resolve_config


class _Version(msgspec.Struct):
    format: str
    version: int


def replay(arguments: argparse.Namespace) -> int:
    """Returns 0 if every request gave the same tokens, and otherwise 1."""
    header, requests = _read(Path(arguments.file))
    settings = {
        name: value for name, value in header.config.items() if name not in FLAGS or FLAGS[name].replayed
    }
    tokenizer = settings.get("tokenizer_path")
    if tokenizer == settings.get("model_path") or not os.path.exists(str(tokenizer)):
        settings["tokenizer_path"] = None  # the model's own, wherever that now is
    prepare_process(arguments)
    config = resolve_config(settings | engine_settings(arguments))
    print(f"Replaying {len(requests)} requests, saved after: {header.reason!r}", flush=True)
    with WorkerProcess() as process, closing(Launch(process, config)) as launch:
        launch.wait()

        async def run() -> list[bool]:
            frontend = launch.frontend()
            await frontend.adapters.start(resolve_adapter)
            if frontend.info.numerics != header.numerics:
                print(f"The arithmetic was {header.numerics!r} and is now {frontend.info.numerics!r}.")
            slots = asyncio.Semaphore(arguments.parallel)
            return await asyncio.gather(*(_report(frontend, header, saved, slots) for saved in requests))

        results = uvloop.run(run())
    print(f"{sum(results)} of {len(results)} requests gave the same tokens.")
    return 0 if all(results) else 1


def _read(path: Path) -> tuple[Header, list[SavedRequest]]:
    first, *lines = read_text(path, "crash dump").split("\n")
    number = 1
    try:
        stated = msgspec.json.decode(first, type=_Version)
        if (stated.format, stated.version) != (FORMAT, VERSION):
            raise StartupError(
                f"{path} is version {stated.version} of {stated.format!r}; "
                f"this tokenloom reads version {VERSION} of {FORMAT!r}."
            )
        header = msgspec.json.decode(first, type=Header)
        requests = []
        for line in lines:
            number += 1
            if line.strip():
                requests.append(msgspec.json.decode(line, type=SavedRequest))
    except (msgspec.DecodeError, RecursionError) as error:
        raise StartupError(f"Line {number} of {path} is not part of a crash dump: {error}.") from None
    return header, sorted(requests, key=lambda saved: saved.arrived)


async def _report(frontend: Frontend, header: Header, saved: SavedRequest, slots: asyncio.Semaphore) -> bool:
    async with slots:
        if not frontend.healthy:
            problem: str | None = "was not run, because the engine had stopped."
        else:
            problem = await _find_problem(frontend, saved)
    if problem and saved.weight_version != header.weight_version:
        problem += f" It had run on the weights of version {saved.weight_version!r}."
    print(f"{saved.request.rid!r} {problem or 'gave the same tokens.'}", flush=True)
    return problem is None


async def _find_problem(frontend: Frontend, saved: SavedRequest) -> str | None:
    """A reply that was still running goes on to its end, since the crash may lie ahead."""
    replies = saved.replies
    if len(replies) != saved.request.sampling.n:
        return f"has {len(replies)} saved replies for n = {saved.request.sampling.n}."
    try:
        reply_stream = await frontend.generate([msgspec.structs.replace(saved.request, rid=None, tiles=None)])
    except RequestError as error:
        return f"was refused: {error}"
    tokens: list[list[int]] = [[] for _ in replies]
    unsettled = set(range(len(replies)))
    with closing(reply_stream):
        async for delta in reply_stream:
            reply, finish = replies[delta.index], delta.finish
            tokens[delta.index] += delta.tokens
            if finish and finish.status is not None and finish != reply.finish:
                return f"failed: {finish.message}"
            if finish or (_was_cancelled(reply) and len(tokens[delta.index]) >= len(reply.tokens)):
                unsettled.discard(delta.index)
            if not unsettled:
                break
    return next(filter(None, map(_difference, range(len(replies)), replies, tokens)), None)


def _was_cancelled(reply: SavedReply) -> bool:
    return reply.finish is not None and reply.finish.type == "abort" and reply.finish.status is None


def _difference(index: int, reply: SavedReply, tokens: list[int]) -> str | None:
    if reply.finish is None or reply.finish.type == "abort":
        tokens = tokens[: len(reply.tokens)]
    if tokens == reply.tokens:
        return None
    position = next(at for at, (now, then) in enumerate(zip_longest(tokens, reply.tokens)) if now != then)
    return f"differs in reply {index} from token {position} on."
