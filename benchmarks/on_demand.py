"""Sends mixed requests to a folder of models, under a memory cap that holds the largest two of them.

It exits with 1 if a request fails, a reply differs from an earlier one, or the memory passes the cap.
"""

import argparse
import contextlib
import json
import random
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.request import Request, urlopen

import psutil
from served import Served, serve

from tokenloom._hub import resolve_model
from tokenloom._protocol.footprint import SERVER_BYTES
from tokenloom._serving.catalog import Catalog

MODELS = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "openai-community/gpt2",
    "sentence-transformers/all-mpnet-base-v2",
    "FacebookAI/roberta-base",
]
PROMPTS = ["Once upon a time", "The capital of France is", "A list of ten animals: " * 8]
POOL_TOKENS, REQUEST_GB = 2048, 0.128


def ask(url: str, model: str, task: str, prompt: str) -> str:
    if task == "generate":
        path, key, body = (
            "completions",
            "choices",
            {"prompt": prompt, "max_tokens": 8, "seed": 1, "logprobs": 1},
        )
    else:
        path, key, body = "embeddings", "data", {"input": prompt}
    data = json.dumps(body | {"model": model}).encode()
    with urlopen(Request(f"{url}/v1/{path}", data, {"content-type": "application/json"})) as reply:
        return json.dumps(json.load(reply)[key][0] | {"timings": None})


def watch_memory(served: Served, stop: threading.Event) -> int:
    """The most that all of the server's processes held. What they share is counted for each."""
    peak = 0
    while not stop.wait(0.05):
        with contextlib.suppress(OSError, psutil.Error):  # a worker has just left
            peak = max(peak, served.status_bytes("VmRSS"))
    return peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help="chat models and embedders")
    parser.add_argument("--requests", type=int, default=200)
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for index, name in enumerate(arguments.models):
            path = resolve_model(name)
            Path(folder, f"model-{index}{'.gguf' * path.is_file()}").symlink_to(path)
        listings = Catalog([], {"max_total_tokens": POOL_TOKENS}, folder, None).listings
        sizes = sorted(listing.memory_bytes for listing in listings)
        cap = sum(sizes[-2:]) + SERVER_BYTES + REQUEST_GB * 1e9 + 1e6
        draw = random.Random(arguments.seed)
        asks = [(draw.choice(listings), draw.choice(PROMPTS)) for _ in range(arguments.requests)]
        flags = "--max-memory", cap / 1e9, "--max-total-tokens", POOL_TOKENS, "--request-memory", REQUEST_GB
        with (
            serve(f"--models-dir={folder}", *flags) as served,
            ThreadPoolExecutor(arguments.clients + 1) as pool,
        ):

            def timed(pair: tuple) -> tuple[tuple[str, str], str, float]:
                (listing, prompt), start = pair, time.monotonic()
                reply = ask(served.url, listing.name, listing.footprint.task, prompt)
                return (listing.name, prompt), reply, time.monotonic() - start

            watching, start = pool.submit(watch_memory, served, stop := threading.Event()), time.monotonic()
            try:
                results = list(pool.map(timed, asks))
            finally:
                stop.set()
            seconds, peak, log = time.monotonic() - start, watching.result(), served.log()

    waits = sorted(wait for _, _, wait in results)
    repeats = len({(asked, reply) for asked, reply, _ in results}) == len({asked for asked, _, _ in results})
    print(
        f"Models of {', '.join(f'{size / 1e9:.2f}' for size in sizes)} GB, under a cap of {cap / 1e9:.2f} GB."
    )
    print(f"{len(results)} requests succeeded in {seconds:.0f} s, with {log.count('Unloaded')} unloadings.")
    print(f"The median took {waits[len(waits) // 2]:.1f} s, and the longest {waits[-1]:.1f} s.")
    print(f"Memory peaked at {peak / 1e9:.2f} GB. Equal requests got {'equal' if repeats else 'OTHER'} bits.")
    sys.exit(not (repeats and peak <= cap))


if __name__ == "__main__":
    main()
