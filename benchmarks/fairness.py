"""How long one key waits for its first token while another floods the server, and what the flood loses.

    python benchmarks/fairness.py MODEL [--quantization int8] [--prompt-tokens 32] [--replies 4096]

Prompts are random token ids, so nothing is cached. Needs the `test` extra.
"""

import argparse
import asyncio
import json
import random
import statistics
import sys
import tempfile
import time

import httpx
from serving import running

_RANDOM = random.Random(0)
_SAMPLES = 128


def prompt(length: int) -> list[int]:
    return [_RANDOM.randrange(100, 30_000) for _ in range(length)]


async def first_tokens(client: httpx.AsyncClient, args: argparse.Namespace) -> list[float]:
    seconds = []
    for _ in range(args.probes):
        await asyncio.sleep(_RANDOM.uniform(0.1, 0.3))
        began = time.perf_counter()
        reply = await client.post(
            "/v1/completions", json={"prompt": prompt(args.prompt_tokens), "max_tokens": 1}
        )
        seconds.append(time.perf_counter() - began)
        reply.raise_for_status()
    return seconds


async def generated(client: httpx.AsyncClient) -> float:
    lines = (await client.get("/metrics")).text.splitlines()
    return next(
        float(line.split()[-1]) for line in lines if line.startswith("sglang:generation_tokens_total")
    )


async def measure(port: int, args: argparse.Namespace) -> str:
    flooder, other = (
        httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", headers={"x-api-key": key}, timeout=None)
        for key in ("flooder", "other")
    )
    async with flooder, other:
        idle = statistics.median(await first_tokens(other, args))
        prompts = [prompt(32) for _ in range(max(args.replies // _SAMPLES, 1))]
        body = {"prompt": prompts, "n": _SAMPLES, "max_tokens": 200, "ignore_eos": True}
        flood = asyncio.create_task(flooder.post("/v1/completions", json=body))
        while await generated(other) < args.probes + 3 * _SAMPLES and not flood.done():
            await asyncio.sleep(0.2)
        before, began = await generated(other), time.perf_counter()
        await asyncio.sleep(args.seconds)
        rate = (await generated(other) - before) / (time.perf_counter() - began)
        busy = await first_tokens(other, args)
        if flood.done():
            raise SystemExit(f"the flood ended too soon: {flood.result().text[:300]}")
        flood.cancel()
    median = statistics.median(busy)
    return f"{1000 * idle:8.0f} {1000 * median:8.0f} {median / idle:8.2f} {max(busy) / idle:8.2f} {rate:9.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--quantization")
    parser.add_argument("--prompt-tokens", type=int, default=32)
    parser.add_argument("--replies", type=int, default=4096)
    parser.add_argument("--probes", type=int, default=20)
    parser.add_argument("--seconds", type=float, default=8, help="for which the flood is timed alone")
    args = parser.parse_args()
    command = [sys.executable, "-m", "tokenloom", "serve", args.model]
    command += ["--quantization", args.quantization] if args.quantization else []
    print(
        "A first token in ms, idle and beside the flood; the median and worst ratio; the flood's own speed."
    )
    print(f"{'':12} {'idle':>8} {'flooded':>8} {'median':>8} {'worst':>8} {'tokens/s':>9}")
    with tempfile.NamedTemporaryFile("w", suffix=".json") as keys:
        json.dump({"flooder": "flooder", "other": "other"}, keys)
        keys.flush()
        for name, flags in {"named keys": ["--api-keys", keys.name], "no keys": []}.items():
            with running(command + flags) as (_, port):
                print(f"{name:12} {asyncio.run(measure(port, args))}", flush=True)


if __name__ == "__main__":
    main()
