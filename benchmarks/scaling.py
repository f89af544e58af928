"""CPU time and peak memory of a server for each limited dimension, at one size and at ten times it.

    python benchmarks/scaling.py [--only NAME]

The model is cut to one layer, so that its arithmetic hides little. CPU time is the server's and the worker's
together, and the least of three tries. The script fails if ten times the job costs over twenty times as much.
It needs Linux.
"""

import argparse
import contextlib
import json
import socket
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import count
from pathlib import Path

import httpx
from served import Served, serve

from tokenloom._hub import resolve_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MOST_GROWTH = 20
NOISE_SECONDS, NOISE_BYTES = 0.005, 4 << 20  # smaller figures count as these

Job = Callable[[httpx.Client, int], None]
_fresh = count()  # no try may find another's work in a cache


def call(path: str, make_body: Callable[[int], dict]) -> Job:
    def job(http: httpx.Client, size: int) -> None:
        response = http.post(path, json=make_body(size))
        assert response.status_code == 200, response.text

    return job


def generation(make_sampling: Callable[[int], dict] = lambda _: {}, **fields: Callable[[int], object]) -> Job:
    def make_body(size: int) -> dict:
        sampling = {"max_new_tokens": 8, "ignore_eos": True, **make_sampling(size)}
        body = {"text": "Once upon a time", "cache_salt": str(next(_fresh)), "sampling_params": sampling}
        return body | {name: make(size) for name, make in fields.items()}

    return call("/generate", make_body)


def schema(make: Callable[[int], dict]) -> Job:
    return generation(lambda size: {"json_schema": json.dumps(make(size) | {"title": str(next(_fresh))})})


def chat(make_messages: Callable[[int], list], make_tools: Callable[[int], list] = lambda _: []) -> Job:
    return call("/tokenize", lambda size: {"messages": make_messages(size), "tools": make_tools(size)})


def nested(depth: int) -> dict:
    return {"type": "array", "items": nested(depth - 1)} if depth else {"type": "integer"}


def fields(size: int, required: bool) -> dict:
    properties = {f"field{index}": {"type": "string"} for index in range(size)}
    return {"type": "object", "properties": properties, "required": list(properties) if required else []}


def sessions(http: httpx.Client, size: int) -> None:
    for name in [http.post("/open_session").raise_for_status().json() for _ in range(size)]:
        http.post("/close_session", json={"session_id": name})


def connections(http: httpx.Client, size: int) -> None:
    with contextlib.ExitStack() as stack:
        address = http.base_url.host, http.base_url.port
        for connection in [stack.enter_context(socket.create_connection(address)) for _ in range(size)]:
            connection.sendall(b"GET /health HTTP/1.1\r\n\r\n")
            assert connection.recv(1024).startswith(b"HTTP/1.1 200")


HI = {"role": "user", "content": "Hi there"}
RESULT = {"role": "tool", "content": "The weather is fine today. " * 4}
TOOL = {"type": "function", "function": {"name": "f", "parameters": fields(3, True)}}
DIMENSIONS: dict[str, tuple[int, Job]] = {
    "body bytes": (3_000_000, call("/tokenize", lambda size: {"prompt": "a", "routing_key": "x" * size})),
    "JSON items": (50_000, call("/tokenize", lambda size: {"prompt": "a", "custom_labels": [["a"]] * size})),
    "text characters": (100_000, call("/tokenize", lambda size: {"prompt": "a few words " * (size // 12)})),
    "letters in one word": (100_000, call("/tokenize", lambda size: {"prompt": "ab" * (size // 2)})),
    "ids to detokenize": (100_000, call("/detokenize", lambda size: {"tokens": [1000] * size})),
    "messages": (800, chat(lambda size: [HI] * size)),
    "tool results in a row": (800, chat(lambda size: [RESULT] * size)),
    "tools": (200, chat(lambda _: [HI], lambda size: [TOOL] * size)),
    "prompts in a batch": (400, generation(lambda _: {"max_new_tokens": 0}, text=lambda size: ["Hi"] * size)),
    "n": (12, generation(lambda size: {"n": size})),
    "stop strings": (6, generation(lambda size: {"stop": ["e" * 1024] * size, "max_new_tokens": 64})),
    "stop characters": (100, generation(lambda size: {"stop": [" " * size] * 64, "max_new_tokens": 64})),
    "top logprobs": (12, generation(return_logprob=lambda _: True, top_logprobs_num=lambda size: size)),
    "chosen logprobs": (
        100,
        generation(return_logprob=lambda _: True, token_ids_logprob=lambda size: [5] * size),
    ),
    "biased tokens": (4000, generation(lambda size: {"logit_bias": dict.fromkeys(range(size), 0.5)})),
    "schema depth": (6, schema(nested)),
    "enum values": (2000, schema(lambda size: {"enum": [f"v{index}" for index in range(size)]})),
    "required fields": (200, schema(lambda size: fields(size, True))),
    "optional fields": (40, schema(lambda size: fields(size, False))),
    "forced bytes": (1600, generation(lambda size: {"regex": f"{next(_fresh)}(ab c){{{size // 4}}}"})),
    "sessions": (100, sessions),
    "connections": (100, connections),
}


def cpu_seconds(server: Served) -> float:
    """From each process's own CPU clock, which is far finer than /proc's ticks."""
    return sum(time.clock_gettime(~process.pid << 3 | 2) for process in server.processes())


def measure(server: Served, http: httpx.Client, job: Job, size: int) -> tuple[float, int]:
    times, peaks = [], []
    for _ in range(3):
        for process in server.processes():
            Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # resets the peak
        resident, started = server.status_bytes("VmRSS"), cpu_seconds(server)
        job(http, size)
        times.append(cpu_seconds(server) - started)
        peaks.append(server.status_bytes("VmHWM") - resident)
    return min(times), max(peaks)


def one_layer(folder: Path) -> Path:
    for path in resolve_model(MODEL).iterdir():
        if path.name == "config.json":
            (folder / path.name).write_text(
                json.dumps(json.loads(path.read_text()) | {"num_hidden_layers": 1})
            )
        else:
            (folder / path.name).symlink_to(path.resolve())
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", choices=DIMENSIONS, action="append")
    names, too_steep = parser.parse_args().only or DIMENSIONS, []
    print("| Dimension | Size | CPU ms | At ten times | Peak MiB | At ten times |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        model = one_layer(Path(folder))
        for name in names:
            size, job = DIMENSIONS[name]
            # A server for each, or memory that another has left with the allocator would hide the peak.
            with (
                serve(model, "--threads", 1) as server,
                httpx.Client(base_url=server.url, timeout=None) as http,
            ):
                job(http, 1)
                seconds, peak = measure(server, http, job, size)
                more_seconds, more_peak = measure(server, http, job, 10 * size)
            cells = seconds * 1e3, more_seconds * 1e3, peak / 2**20, more_peak / 2**20
            print(f"| {name} | {size:,} |", *(f"{cell:.0f} |" for cell in cells), flush=True)
            if (
                max(more_seconds / max(seconds, NOISE_SECONDS), more_peak / max(peak, NOISE_BYTES))
                > MOST_GROWTH
            ):
                too_steep.append(name)
    sys.exit(f"These grow faster than the job: {', '.join(too_steep)}." if too_steep else None)


if __name__ == "__main__":
    main()
