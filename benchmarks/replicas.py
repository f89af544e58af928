"""What a second replica adds to prefill, and what prefix routing adds to cache hits.

    python benchmarks/replicas.py MODEL [--quantization int8] [--only prefill,hits]

Each replica has one thread, so `prefill` needs two idle cores. Prompts are random token ids.
"""

import argparse
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tokenloom import Engine

_CLIENTS = 4
_RANDOM = random.Random(0)


def random_prompt(length: int) -> list[int]:
    return [_RANDOM.randrange(100, 30_000) for _ in range(length)]


def run(engine: Engine, prompts: list[list[int]]) -> int:
    """Each client sends its next prompt when it has the token for its last. Returns the cached tokens."""
    with ThreadPoolExecutor(_CLIENTS) as clients:
        return sum(clients.map(lambda ids: engine.generate(ids, max_new_tokens=1)[0].cached_tokens, prompts))


def prefill(settings: dict[str, Any], length: int, count: int, rounds: int = 3) -> None:
    """The two layouts take turns, so that a drifting machine affects both."""
    rates: dict[int, list[float]] = {1: [], 2: []}
    with Engine(**settings) as one, Engine(**settings, dp_size=2) as two:
        for replicas, engine in [(1, one), (2, two)] * rounds:
            run(engine, [random_prompt(64) for _ in range(_CLIENTS)])
            prompts, start = [random_prompt(length) for _ in range(count)], time.perf_counter()
            run(engine, prompts)
            rates[replicas].append(count * length / (time.perf_counter() - start))
    alone, together = statistics.median(rates[1]), statistics.median(rates[2])
    print(f"prefill: {alone:.0f} tokens/s on one replica, {together:.0f} on two: {together / alone:.2f}x")


def hits(settings: dict[str, Any], length: int, count: int, rounds: int = 6) -> None:
    """Each round asks a new question about every document. A pool holds 60% of the documents."""
    documents = [random_prompt(length) for _ in range(count)]
    prompts = [text + random_prompt(8) for _ in range(rounds) for text in _RANDOM.sample(documents, count)]
    pool = int(0.6 * count * (length + 32))
    shares = {}
    for method in ("round_robin", "cache_aware"):
        with Engine(**settings, dp_size=2, load_balance_method=method, max_total_tokens=pool) as engine:
            run(engine, prompts[:count])
            shares[method] = run(engine, prompts[count:]) / sum(map(len, prompts[count:]))
        print(f"{method}: {shares[method]:.0%} of prompt tokens were cached, after the first round")
    print(f"hits: {shares['cache_aware'] / max(shares['round_robin'], 1e-9):.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--quantization")
    parser.add_argument("--only", default="prefill,hits")
    parser.add_argument("--prompt-tokens", type=int, default=512)
    parser.add_argument("--prompts", type=int, default=24)
    args = parser.parse_args()
    settings = {"model": args.model, "quantization": args.quantization, "threads": 1}
    for name, measure in (("prefill", prefill), ("hits", hits)):
        if name in args.only.split(","):
            measure(settings, args.prompt_tokens, args.prompts)


if __name__ == "__main__":
    main()
