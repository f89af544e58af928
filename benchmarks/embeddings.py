"""Embedding throughput against sentence-transformers, on your own text and the same cores.

    python benchmarks/embeddings.py FILE... [--model MODEL] [--threads N] [--variant "dtype=bfloat16"]

A file has a text on each line, or is JSON Lines, where each string field of a line is a text. Long texts are
truncated for all. Rounds alternate, in case the machine's speed drifts. Needs the `test` extra.
"""

import argparse
import base64
import contextlib
import json
import os
import random
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from urllib.request import Request, urlopen

import numpy as np
from serving import running

from tokenloom import Engine
from tokenloom._backends.cpu.machine import usable_threads
from tokenloom._files import read_text
from tokenloom._hub import resolve_model

_BASELINE = "sentence-transformers"
_HTTP_BATCH = 2048  # the most that OpenAI's API takes
_SETTLE_SECONDS = 0.3  # for the last contestant's threads to stop spinning

Embed = Callable[[list[str]], np.ndarray]


def read_texts(path: Path) -> list[str]:
    lines = [line for line in read_text(path).split("\n") if line.strip()]
    if path.suffix != ".jsonl":
        return lines
    return [value for line in lines for value in json.loads(line).values() if isinstance(value, str)]


def over_http(port: int, texts: list[str]) -> np.ndarray:
    rows = []
    for first in range(0, len(texts), _HTTP_BATCH):
        body = {"input": texts[first : first + _HTTP_BATCH], "encoding_format": "base64", "truncate": True}
        with urlopen(Request(f"http://127.0.0.1:{port}/v1/embeddings", json.dumps(body).encode())) as reply:
            rows += [
                np.frombuffer(base64.b64decode(one["embedding"]), "<f4") for one in json.load(reply)["data"]
            ]
    return np.stack(rows)


def seconds(embed: Embed, texts: list[str]) -> float:
    time.sleep(_SETTLE_SECONDS)
    started = time.perf_counter()
    embed(texts)
    return time.perf_counter() - started


def parse_variant(text: str) -> dict[str, Any]:
    pairs = (setting.split("=", 1) for setting in text.split())
    return {name: int(value) if value.removeprefix("-").isdecimal() else value for name, value in pairs}


def best_baseline(folder: Path, threads: int, texts: list[str], batch_sizes: list[int]) -> Embed:
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(threads)
    model = SentenceTransformer(str(folder), device="cpu")
    lengths = [len(ids) for ids in model.tokenizer(texts, truncation=True).input_ids]
    print(f"{len(texts)} texts of {min(lengths)} to {max(lengths)} tokens, {sum(lengths)} in all")
    model.encode(texts[:32])
    times = {size: seconds(partial(model.encode, batch_size=size), texts) for size in batch_sizes}
    best = min(times, key=times.__getitem__)
    rates = ", ".join(f"{size}: {len(texts) / spent:.1f}" for size, spent in times.items())
    print(f"{_BASELINE}, texts/s by batch size: {rates}; taking {best}")
    return partial(model.encode, batch_size=best)


def least_cosine(ours: np.ndarray, theirs: np.ndarray) -> float:
    ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
    return ((ours * theirs).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)).min()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("files", nargs="+", type=Path, metavar="FILE")
    add("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    add("--threads", type=int, default=usable_threads())
    add("--rounds", type=int, default=5)
    add("--limit", type=int, help="take only so many texts")
    add("--batch-sizes", type=int, nargs="+", default=[4, 8, 16, 32, 64], help=f"to try for {_BASELINE}")
    add("--variant", action="append", help='settings such as "chunked_prefill_size=1024"; repeat to compare')
    arguments = parser.parse_args()
    # torch and its BLAS read these on import.
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(arguments.threads)
    texts = [text for path in arguments.files for text in read_texts(path)]
    random.Random(0).shuffle(texts)
    texts = texts[: arguments.limit]
    folder = resolve_model(arguments.model)

    with contextlib.ExitStack() as stack:
        contestants = {_BASELINE: best_baseline(folder, arguments.threads, texts, arguments.batch_sizes)}
        for variant in arguments.variant or ["", "dtype=bfloat16"]:
            # Every round sends the same texts, which a decoder would find in its cache.
            settings = {"threads": arguments.threads, **parse_variant(variant)}
            engine = stack.enter_context(Engine(folder, disable_radix_cache=True, **settings))
            flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
            command = [
                sys.executable,
                "-m",
                "tokenloom",
                "serve",
                str(folder),
                "--disable-radix-cache",
                *flags,
            ]
            _, port = stack.enter_context(running(command))
            contestants[f"Engine {variant}"] = partial(engine.embed, truncate=True)
            contestants[f"HTTP {variant}"] = partial(over_http, port)
        vectors = {name: embed(texts) for name, embed in contestants.items()}  # which also warms each up
        rounds = [
            {name: seconds(embed, texts) for name, embed in contestants.items()}
            for _ in range(arguments.rounds)
        ]

    print(f"{'':40}{'texts/s':>9}{'ratio':>8}{'range':>14}{'least cosine':>14}")
    for name in contestants:
        rate = len(texts) / statistics.median(times[name] for times in rounds)
        ratios = [times[_BASELINE] / times[name] for times in rounds]
        spread, cosine = (
            f"{min(ratios):.2f}-{max(ratios):.2f}",
            least_cosine(vectors[name], vectors[_BASELINE]),
        )
        print(f"{name:40}{rate:9.1f}{statistics.median(ratios):8.2f}{spread:>14}{cosine:14.7f}")


if __name__ == "__main__":
    main()
