"""Compares the rate at which an audit reads tokens with that at which the engine scores the same tokens.

    python benchmarks/audit.py [--model MODEL] [--quantization int8]

Both read each prompt and its reply from an empty cache, and take logits at the reply's positions only.
They take turns, and the best round of each counts. Prints one JSON object for each kind of reply, and exits
with 1 if an audit fails.
"""

import argparse
import json
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from tokenloom import Engine

KINDS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "sampled": {"temperature": 0.8, "top_p": 0.95},
    "penalties": {"temperature": 0.8, "repetition_penalty": 1.1, "frequency_penalty": 0.2},
    "grammar": {"temperature": 0.8, "regex": "[A-Za-z ,.]+"},
}


def seconds(engine: Engine, work: Callable[[], object]) -> float:
    engine.flush_cache()
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def measure(engine: Engine, kind: str, count: int, tokens: int, rounds: int) -> dict[str, Any]:
    prompts = [f"Story {number}. Once upon a time," for number in range(count)]
    options = {"max_new_tokens": tokens, "ignore_eos": True, "seed": 1, **KINDS[kind]}
    replies = engine.generate(prompts, return_receipt=True, **options)
    texts = [
        {"input_ids": reply.prompt_ids + reply.token_ids, "logprob_start_len": len(reply.prompt_ids) - 1}
        for reply in replies
    ]
    score, audit = partial(engine.generate, texts, max_new_tokens=0), partial(engine.audit, replies)
    turns = [(seconds(engine, score), seconds(engine, audit)) for _ in range(rounds)]
    scoring, auditing = map(min, zip(*turns, strict=True))
    total = sum(len(reply.prompt_ids) + len(reply.token_ids) for reply in replies)
    rates = {"scored_per_second": round(total / scoring), "audited_per_second": round(total / auditing)}
    return {"kind": kind, **rates, "ratio": round(scoring / auditing, 2), "passed": all(audit())}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--quantization")
    parser.add_argument("--replies", type=int, default=6)
    parser.add_argument("--tokens", type=int, default=200, help="in each reply")
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    passed = True
    with Engine(arguments.model, quantization=arguments.quantization) as engine:
        for kind in KINDS:
            result = measure(engine, kind, arguments.replies, arguments.tokens, arguments.rounds)
            print(json.dumps(result), flush=True)
            passed &= result["passed"]
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
