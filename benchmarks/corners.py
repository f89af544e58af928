"""Sends seeded requests from the corners of the limits beside a steady stream, under a cap on memory.

    python benchmarks/corners.py MODEL --requests 500 --seed 1 [further serve flags]

Every request must be served or refused with a 4xx. /health must answer within 250 ms, and the stream must
keep its tokens and never pause for a second. The server is killed if it and its worker grow by more than
--request-memory and the KV pool. The grammar processes are outside the budget, and are reported apart.
A drawn request could run for hours, so its client leaves after --patience.
It needs Linux and the `test` extra.
"""

import argparse
import contextlib
import http.client
import json
import multiprocessing
import re
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
from corner_requests import Corner, Model, drawn_corner, named_corners
from served import Served, serve

from tokenloom._hub import resolve_model

HEALTH_SECONDS, GAP_SECONDS = 0.25, 1.0
HANG_SECONDS = 600
STEADY = {"text": "Once", "sampling_params": {"max_new_tokens": 200, "temperature": 0, "ignore_eos": True}}


@contextlib.contextmanager
def call(url: str, path: str, body: bytes | None = None, seconds: float = HANG_SECONDS) -> Iterator[Any]:
    with contextlib.closing(
        http.client.HTTPConnection(url.removeprefix("http://"), timeout=HANG_SECONDS)
    ) as link:
        link.connect()
        with contextlib.suppress(ConnectionError):  # it may be refused before it is sent whole
            link.request("GET" if body is None else "POST", path, body, {"content-type": "application/json"})
        link.sock.settimeout(seconds)
        yield link.getresponse()


def ask(url: str, path: str, body: object = None) -> Any:
    with call(url, path, None if body is None else json.dumps(body).encode()) as response:
        return json.load(response)


class Watch:
    """Runs in a process of its own, so that making the requests does not delay it."""

    def __init__(self, url: str, pid: int, allowance: int) -> None:
        self._url, self._server, self._allowance = url, psutil.Process(pid), allowance
        self._begun = time.monotonic()
        self._done = threading.Event()
        self.worst: dict[str, tuple[float, float]] = {}  # a figure, and when it was seen
        self.faults: list[str] = []

    def run(self, pipe: Any) -> None:
        with ThreadPoolExecutor() as threads:
            watches = [threads.submit(each) for each in (self._memory, self._health, self._stream)]
            pipe.recv()
            self._done.set()
        self.faults += [f"A watch failed: {error!r}." for each in watches if (error := each.exception())]
        pipe.send((self.worst, self.faults))

    def _note(self, name: str, value: float) -> None:
        self.worst[name] = max(
            self.worst.get(name, (0, 0)), (round(value, 3), round(time.monotonic() - self._begun, 1))
        )

    def _sizes(self) -> list[int]:
        sizes = []
        for process in [self._server, *self._server.children(recursive=True)]:
            with contextlib.suppress(OSError):  # it has just ended
                status = Path(f"/proc/{process.pid}/status").read_text()
                sizes.append(
                    sum(int(size) << 10 for size in re.findall(r"Rss(?:Anon|Shmem):\s+(\d+)", status))
                )
        return sizes

    def _memory(self) -> None:
        idle = self._sizes()
        while not self._done.wait(0.05):
            sizes = self._sizes()
            self._note("growth_mb", (sum(sizes) - sum(idle)) / 1e6)
            self._note("serving_growth_mb", (sizes[0] - idle[0]) / 1e6)
            self._note("worker_growth_mb", (sizes[1] - idle[1]) / 1e6)
            self._note("grammar_processes_mb", sum(sizes[2:]) / 1e6)
            if sum(sizes[:2]) - sum(idle[:2]) > self._allowance:
                self.faults.append("The server passed the cap on its memory, and was killed.")
                return self._server.kill()

    def _health(self) -> None:
        """CPU time says what the wait would be on a machine that does nothing else."""
        while not self._done.wait(0.02):
            start, cpu = time.monotonic(), sum(self._server.cpu_times()[:2])
            with call(self._url, "/health") as response:
                if response.status != 200:
                    self.faults.append(f"/health answered {response.status}.")
            self._note("health_seconds", time.monotonic() - start)
            self._note("health_cpu_seconds", sum(self._server.cpu_times()[:2]) - cpu)

    def _stream(self) -> None:
        expected: list[int] = []
        worker = self._server.children()[0]
        while not self._done.is_set():
            tokens, last = [], None
            with call(self._url, "/generate", json.dumps(STEADY | {"stream": True}).encode()) as response:
                for line in response:
                    if line.startswith(b"data: {"):
                        tokens = json.loads(line[6:])["output_ids"]
                        now = time.monotonic(), sum(worker.cpu_times()[:2])
                        self._note("stream_gap_seconds", now[0] - (last or now)[0])
                        self._note("stream_gap_cpu_seconds", now[1] - (last or now)[1])
                        last = now
                        if self._done.is_set():
                            break
            expected = expected or tokens
            if not tokens or tokens != expected[: len(tokens)]:
                self.faults.append("The steady stream lost its tokens.")


def send(url: str, corner: Corner, patience: float) -> tuple[str, str]:
    """The outcome, and what the server said of a refusal."""
    try:
        with call(url, corner.path, corner.body, patience) as response:
            if response.status != 200:
                return str(response.status), json.load(response)["error"]["message"]
            deadline, tail = time.monotonic() + patience, b""
            while piece := response.read1(1 << 20):
                tail = (tail + piece)[-4096:]
                if time.monotonic() > deadline:
                    return "left", ""
    except TimeoutError:
        return "left", ""
    except (OSError, http.client.HTTPException) as error:
        return "broken", repr(error)
    if failure := re.search(rb'data: (\{"error".*)', tail):
        error = json.loads(failure[1])["error"]
        return str(error["code"]), error["message"]
    return "served", ""


def describe(served: Served, folder: Path) -> tuple[Model, int]:
    """And the bytes that the server may grow by."""
    info = ask(served.url, "/server_info")
    config = json.loads((folder / "config.json").read_text())
    dashes = ask(served.url, "/tokenize", {"prompt": "-" * 1024, "add_special_tokens": False})
    model = Model(dashes["max_model_len"], config["vocab_size"], config["hidden_size"], dashes["tokens"][0])
    pool = info["internal_states"][0]["memory_usage"]["kvcache"] * 2**30
    return model, int((info["request_memory"] or 1) * 1e9 + pool)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--requests", type=int, default=500)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--clients", type=int, default=4)
    parser.add_argument("--patience", type=float, default=1.0, help="seconds that a drawn request is given")
    parser.add_argument("--scale", type=float, default=1.0, help="shrinks the largest bodies")
    parser.add_argument("--no-timings", action="store_true", help="do not judge the two waits")
    parser.add_argument("--only-drawn", action="store_true", help="leave out the fixed requests")
    parser.add_argument("--verbose", action="store_true", help="print each request's outcome")
    arguments, flags = parser.parse_known_args()
    folder = resolve_model(arguments.model)
    outcomes: Counter[str] = Counter()
    faults: list[str] = []

    with serve(folder, "--max-total-tokens", 16384, *flags) as served:
        model, allowance = describe(served, folder)
        # A step's own memory and the worker's index for grammars are outside the budget, so they come first.
        widest = {"n": 128, "max_new_tokens": 4, "ignore_eos": True, "regex": "[a-z ]{64}"}
        prompts = [[token] * min(512, model.context // 2) for token in (3, 4)]
        ask(served.url, "/generate", {"input_ids": prompts, "sampling_params": widest})
        ours, theirs = multiprocessing.Pipe()
        watch = Watch(served.url, served.process.pid, allowance)
        multiprocessing.get_context("fork").Process(target=watch.run, args=[theirs], daemon=True).start()
        begun = time.monotonic()

        def run(corner: Corner, patience: float) -> None:
            start = time.monotonic() - begun
            outcome, message = send(served.url, corner, patience)
            outcomes[outcome] += 1
            if outcome not in ("served", "left") and not outcome.startswith("4"):
                faults.append(f"{corner.name}: {outcome} {message}")
            if arguments.verbose:
                end = time.monotonic() - begun
                print(f"{start:.1f}-{end:.1f} {corner.name}: {outcome} {message[:150]}", file=sys.stderr)

        def run_drawn(number: int) -> None:
            if served.process.poll() is None:
                run(drawn_corner(arguments.seed, number, model, arguments.scale), arguments.patience)

        for corner in [] if arguments.only_drawn else named_corners(model, arguments.scale):
            run(corner, HANG_SECONDS)
        with ThreadPoolExecutor(arguments.clients) as clients:
            list(clients.map(run_drawn, range(arguments.requests)))
        ours.send(None)
        worst, watch_faults = ours.recv()
        faults += watch_faults
        if (status := served.process.poll()) is not None:
            faults.append(f"The server ended with status {status}.")
        if "Traceback" in served.log():
            faults.append(f"The server logged a failure:\n{served.log()[-3000:]}")

    for name, limit in ("health_seconds", HEALTH_SECONDS), ("stream_gap_seconds", GAP_SECONDS):
        if not arguments.no_timings and worst[name][0] > limit:
            faults.append(f"{name} reached {worst[name][0]}, and the limit is {limit}.")
    report = {"outcomes": outcomes, "allowed_growth_mb": allowance // 10**6, "worst_and_when": worst}
    print(json.dumps(report | {"faults": faults}))
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
