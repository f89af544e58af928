"""How a server's cost grows with clients and context, and what it costs to start and to sit idle.

    python benchmarks/serving.py MODEL [--quantization int8] [--only clients,context,python,idle,launch]

Prompts are random token ids, so nothing is cached, and speculation is off. Needs the `test` extra.
"""

import argparse
import asyncio
import contextlib
import json
import random
import shlex
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from urllib.request import urlopen

import psutil

_RANDOM = random.Random(0)


@contextlib.contextmanager
def running(command: Sequence[str]) -> Iterator[tuple[psutil.Process, int]]:
    """A server that answers its health check, and its port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    server = psutil.Popen(
        [*command, "--port", str(port)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    try:
        while True:
            with contextlib.suppress(OSError):
                urlopen(f"http://127.0.0.1:{port}/health").close()
                break
            if server.poll() is not None:
                raise SystemExit(f"{command[0]} did not start")
            time.sleep(0.01)
        yield server, port
    finally:
        server.terminate()
        server.wait()


async def complete(port: int, prompt_tokens: int, new_tokens: int, **more: object) -> tuple[float, float]:
    """When the first and the last token came. A bare socket, since the client shares the server's cores."""
    prompt = [_RANDOM.randrange(100, 30_000) for _ in range(prompt_tokens)]
    fields = {
        "prompt": prompt,
        "max_tokens": new_tokens,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
    }
    body = json.dumps(fields | more).encode()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n"
    writer.write(f"{head}Content-Type: application/json\r\nConnection: close\r\n\r\n".encode() + body)
    await reader.readuntil(b"data: ")
    first = time.perf_counter()
    rest = await reader.read()
    writer.close()
    if b'"length"' not in rest:
        raise SystemExit(f"the reply did not reach its length: {rest[-300:]!r}")
    return first, time.perf_counter()


async def clients(port: int) -> None:
    for count in (1, 4, 16, 64, 160):
        start = time.perf_counter()
        await asyncio.gather(*(complete(port, 32, 128) for _ in range(count)))
        print(f"{count:4} clients: {count * 128 / (time.perf_counter() - start):7.0f} output tokens/s")


async def context(port: int) -> None:
    for length in (250, 1000, 2000, 4000, 8000):
        start = time.perf_counter()
        first, last = await complete(port, length, 65)
        reading, decoding = length / (first - start), 64 / (last - first)
        print(f"{length:5} tokens: prefill {reading:6.0f}/s, decode {decoding:6.1f}/s")


def idle(server: psutil.Process, seconds: float = 10) -> None:
    def used() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in [server, *server.children(recursive=True)])

    time.sleep(1)
    before = used()
    time.sleep(seconds)
    print(f"idle: {(used() - before) / seconds:.2%} of a core")


def launch(commands: dict[str, list[str]], rounds: int = 15) -> None:
    times: dict[str, list[float]] = {name: [] for name in commands}
    for name, command in [*commands.items()] * rounds:
        start = time.perf_counter()
        with running(command) as (_, port):
            times[name].append(asyncio.run(complete(port, 8, 1))[0] - start)
    for name, seconds in times.items():
        print(f"{name}: first token after {statistics.median(seconds):.2f} s, at first {seconds[0]:.2f} s")


def serving_process_share(server: psutil.Process, port: int) -> None:
    async def load(count: int) -> None:
        await asyncio.gather(*(complete(port, 8, 256) for _ in range(count)))

    for count in (1, 16):
        before, start = sum(server.cpu_times()[:2]), time.perf_counter()
        asyncio.run(load(count))
        share = (sum(server.cpu_times()[:2]) - before) / (time.perf_counter() - start)
        print(f"{count:4} clients: the serving process uses {share:.1%} of one core")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--quantization")
    parser.add_argument("--only", default="clients,context,python,idle,launch")
    parser.add_argument(
        "--peer", help="another server's command, less its --port, to launch in turn with ours"
    )
    args = parser.parse_args()
    parts = args.only.split(",")
    command = [sys.executable, "-m", "tokenloom", "serve", args.model, "--speculative-algorithm", "NONE"]
    command += ["--quantization", args.quantization] if args.quantization else []
    if "launch" in parts:
        launch({"tokenloom": command} | ({"peer": shlex.split(args.peer)} if args.peer else {}))
    with running(command) as (server, port):
        asyncio.run(complete(port, 8, 8))
        if "clients" in parts:
            asyncio.run(clients(port))
        if "context" in parts:
            asyncio.run(context(port))
        if "python" in parts:
            serving_process_share(server, port)
        if "idle" in parts:
            idle(server)


if __name__ == "__main__":
    main()
