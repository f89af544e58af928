"""Overloads and disturbs a server, then checks every reply's bits and that nothing has leaked.

    python benchmarks/soak.py MODEL --seconds 1200 --seed 1 [further serve flags]

The expected replies come from another server, one at a time, with no cache and no speculation. The seed fixes
the requests and what is done to them, but not how they interleave. It needs Linux and the `test` extra.
"""

import argparse
import asyncio
import json
import math
import os
import random
import shlex
import socket
import sys
import tempfile
import time
from collections import Counter
from contextlib import aclosing, suppress
from pathlib import Path

import numpy as np
import psutil
from safetensors.numpy import save_file
from served import Served, serve
from soak_traffic import Case, Client, Refused, Reply, make_cases

from tokenloom._checkpoints.checkpoint import Checkpoint
from tokenloom._hub import resolve_model

RUNNING, CLIENTS, POOL_TOKENS, QUEUED = 4, 40, 512, 56
PATIENCE_SECONDS = 600  # a request that takes longer is called a hang
MEMORY_ALLOWANCE = 32 << 20  # for what the allocators keep
DISTURBANCES = ["abort", "wait", "retract", "in_place", "sleep", "flush", "adapter", "weights"]


class Round:
    """Traffic until the time is up, or until the requests are sent and every disturbance has had a turn."""

    def __init__(self, client: Client, cases: list[Case], seconds: float, requests: float, counts: Counter):
        self.faults: list[str] = []
        self._client, self._cases, self._counts = client, cases, counts
        self._deadline, self._left = time.monotonic() + seconds, requests
        self._aborted_at = -math.inf  # infinite while an abort is under way
        self._has_disturbed = False

    @property
    def _goes_on(self) -> bool:
        has_budget = time.monotonic() < self._deadline and self._left > 0
        return not self.faults and (has_budget or not self._has_disturbed)

    async def run(self, rng: random.Random, model: Path, adapters: list[Path]) -> None:
        visitors = [self._visit(random.Random(rng.random())) for _ in range(CLIENTS)]
        await asyncio.gather(self._disturb(rng, model, adapters), *visitors)

    async def _visit(self, rng: random.Random) -> None:
        while self._goes_on:
            self._left -= 1
            case, started = rng.choice(self._cases), time.monotonic()
            manner = rng.choices(["whole", "streamed", "read slowly", "left"], [3, 3, 1, 2])[0]
            stream = manner != "whole" and (manner != "left" or rng.random() < 0.5)
            patience = 10 ** rng.uniform(-2.5, 1) if manner == "left" else PATIENCE_SECONDS
            try:
                running = self._client.run(case, stream, 0.05 if manner == "read slowly" else 0)
                outcome = self._judge(case, await asyncio.wait_for(running, patience), started)
            except TimeoutError:
                outcome = "left" if manner == "left" else self._fault(case, "it hung")
            except Refused as refusal:
                is_clear = refusal.status == 429 or (refusal.status == 503 and "timeout" in str(refusal))
                outcome = "refused" if is_clear else self._fault(case, str(refusal))
                await asyncio.sleep(0.2)
            self._counts[outcome] += 1
            self._counts[f"exact {case.kind}"] += outcome == "exact"

    def _judge(self, case: Case, reply: Reply, started: float) -> str:
        if reply == case.expected:
            return "exact"
        if reply.keys() != case.expected.keys():
            return self._fault(case, f"it has the choices {sorted(reply)}")
        for index, choice in reply.items():
            expected = case.expected[index]
            is_start = choice.bits == expected.bits[: len(choice.bits)]
            if choice != expected and not (
                choice.finish == "abort" and is_start and self._aborted_at > started
            ):
                return self._fault(case, f"got {choice}\ninstead of {expected}")
        return "aborted by a pause"

    def _fault(self, case: Case, what: str) -> str:
        self.faults.append(f"{json.dumps(case.body)}\n{what[:3000]}")
        return "WRONG"

    async def _disturb(self, rng: random.Random, model: Path, adapters: list[Path]) -> None:
        while self._goes_on:
            for name in rng.sample(DISTURBANCES, len(DISTURBANCES)):
                # So that requests end between disturbances, however slow the model is.
                wanted = self._counts["exact"] + rng.randint(1, CLIENTS // 2)
                while self._counts["exact"] < wanted and self._goes_on:
                    await asyncio.sleep(0.02)
                await asyncio.wait_for(self._disturb_once(name, rng, model, adapters), PATIENCE_SECONDS)
                self._counts[f"disturbed: {name}"] += 1
            self._has_disturbed = True

    async def _disturb_once(self, name: str, rng: random.Random, model: Path, adapters: list[Path]) -> None:
        post, hold = self._client.post, rng.uniform(0, 0.2)
        if name == "flush":
            await self._flush_if_idle()
        elif name == "adapter":
            for path in adapters[:1]:
                await post("/load_lora_adapter", lora_name="passing", lora_path=str(path))
                await post("/unload_lora_adapter", lora_name="passing")
        elif name == "sleep":
            await post("/release_memory_occupation", tags=rng.choice([["kv_cache"], None]))
            await asyncio.sleep(hold)
            await post("/resume_memory_occupation")
        elif name == "weights":
            await post("/pause_generation", mode="retract")
            await post("/update_weights_from_disk", model_path=str(model))
            await post("/continue_generation")
        else:
            if name == "abort":
                self._aborted_at = math.inf
            await post("/pause_generation", mode=name)
            if name == "abort":
                self._aborted_at = time.monotonic()
            await asyncio.sleep(hold)
            await self._flush_if_idle()
            await post("/continue_generation")

    async def _flush_if_idle(self) -> None:
        try:
            await self._client.post("/flush_cache")
        except Refused as refusal:
            if refusal.status != 400:
                raise


def write_adapters(model: Path, folder: Path) -> list[Path]:
    """Two random ones, for a model whose layers have a `q_proj`."""
    checkpoint = Checkpoint(model)
    names = [name for name in checkpoint if name.endswith("q_proj.weight") and "vision" not in name]
    paths = [folder / "a", folder / "b"] if names else []
    for seed, path in enumerate(paths):
        rng, tensors = np.random.default_rng(seed), {}
        for name in names:
            outputs, inputs = checkpoint.shape(name)
            for factor, shape in ("A", (4, inputs)), ("B", (outputs, 4)):
                key = name.replace(".weight", f".lora_{factor}.weight")
                tensors[key] = rng.normal(0, 0.05, shape).astype(np.float32)
        path.mkdir()
        save_file(tensors, path / "adapter_model.safetensors")
        (path / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 4, "lora_alpha": 4}')
    return paths


def hang_up() -> None:
    """httpx loses a connection that is cancelled as it opens, and the server rightly keeps its own end."""
    for stray in psutil.Process().net_connections("tcp"):
        with suppress(OSError), socket.socket(fileno=os.dup(stray.fd)) as connection:
            connection.shutdown(socket.SHUT_RDWR)


async def settle(server: Served) -> dict[str, int]:
    """What the server holds once its clients have gone and its cache is flushed."""
    hang_up()
    async with aclosing(Client(server.url, server.grpc_address)) as client:
        await client.post("/flush_cache?timeout=60")
        report = (await client.http.get("/v1/loads")).json()
    await asyncio.sleep(0.5)
    loads, processes = report["loads"], server.processes()
    maps = "".join(Path(f"/proc/{process.pid}/maps").read_text() for process in processes)
    return {
        "requests": report["num_unhandled_reqs"] + sum(load["num_waiting_reqs"] for load in loads),
        "tokens in pages": sum(load["num_used_tokens"] + load["num_cached_tokens"] for load in loads),
        "processes": len(processes),
        "descriptors": sum(process.num_fds() for process in processes),
        "shared mappings": maps.count("/memfd:") + maps.count("/dev/shm/"),
        "shared bytes": server.status_bytes("RssShmem"),
        "private bytes": server.status_bytes("RssAnon"),
    }


def leaks(before: dict[str, int], after: dict[str, int]) -> list[str]:
    most = before | {"requests": 0, "tokens in pages": 0}
    most["private bytes"] += MEMORY_ALLOWANCE
    return [f"{name}: {after[name]}, over {most[name]}" for name in after if after[name] > most[name]]


async def soak(options: argparse.Namespace, flags: list[str], model: Path, adapters: list[Path]) -> list[str]:
    rng, counts, held = random.Random(options.seed), Counter(), []
    common = ["--grpc-port", 0, "--context-length", POOL_TOKENS, *shlex.split(options.both)]
    common += ["--lora-paths", *(f"{path.name}={path}" for path in adapters)] if adapters else []
    with serve(model, *common, "--disable-radix-cache", "--speculative-algorithm", "NONE") as reference:
        async with aclosing(Client(reference.url, reference.grpc_address)) as client:
            takes_images = (await client.http.get("/model_info")).json()["has_image_understanding"]
            cases = make_cases(rng, options.cases, [path.name for path in adapters], takes_images)
            for case in cases:
                case.expected = await client.run(case)

    tight = ["--max-running-requests", RUNNING, "--max-total-tokens", POOL_TOKENS]
    tight += ["--max-queued-requests", QUEUED, "--chunked-prefill-size", 48]
    with serve(model, *common, *tight, *flags) as server:
        for share in 0.2, 0.8:  # the first round warms up
            async with aclosing(Client(server.url, server.grpc_address)) as client:
                traffic = Round(client, cases, share * options.seconds, share * options.requests, counts)
                try:
                    await traffic.run(rng, model, adapters)
                except Exception as error:
                    traffic.faults.append(repr(error))
            if traffic.faults:
                return [*traffic.faults[:5], f"The server's log ends:\n{server.log()[-3000:]}"]
            held.append(await settle(server))
        for _ in range(20):  # connections may still be closing
            if leaks(held[0], held[-1]):
                held.append(await settle(server))
        async with aclosing(Client(server.url, server.grpc_address)) as client:
            metrics = (await client.http.get("/metrics")).text.splitlines()
        for name, start in ("retractions", "num_retracted"), ("cached tokens", "cached_tokens_total"):
            lines = [line for line in metrics if line.startswith(f"sglang:{start}")]
            counts[name] = int(sum(float(line.split()[-1]) for line in lines))
    print(json.dumps({"counts": dict(sorted(counts.items())), "warm": held[0], "end": held[-1]}, indent=1))
    return leaks(held[0], held[-1])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("model")
    parser.add_argument("--seconds", type=float, default=1200)
    parser.add_argument("--requests", type=float, default=math.inf, help="stop sooner, after this many")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cases", type=int, default=100, help="different requests")
    parser.add_argument(
        "--both", default="", help="flags for the reference too: --both='--quantization int8'"
    )
    options, flags = parser.parse_known_args()
    model = resolve_model(options.model)
    with tempfile.TemporaryDirectory() as folder:
        faults = asyncio.run(soak(options, flags, model, write_adapters(model, Path(folder))))
    sys.exit("\n\n".join(faults) or None)


if __name__ == "__main__":
    main()
