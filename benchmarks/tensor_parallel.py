"""One shard with two threads against two shards with one each, and the time of one gather on each path.

    python benchmarks/tensor_parallel.py MODEL [--quantization int8] [--threads 2] [--gathers-only]

The engines take turns. Prompts are random token ids and speculation is off. The gloo rows need torch.
"""

import argparse
import contextlib
import multiprocessing
import statistics
import time
from importlib.util import find_spec

import numpy as np

from tokenloom import Engine
from tokenloom._backends.runner import Span
from tokenloom._backends.shards import Meeting, join_shards, open_meeting
from tokenloom._graph.graph import Graph
from tokenloom._graph.ops import Columns, Gather, Supplied
from tokenloom._protocol.config import EngineConfig

_PATHS = ["shared_memory", *(["gloo"] if find_spec("torch") else [])]
_WIDTH = 576  # of a row that is gathered: SmolLM2-135M's
_GATHERS = 120  # in one of its steps
# Streams, prompt tokens and new tokens.
_WORKLOADS = {"decode, 1 stream": (1, 8, 128), "decode, 16 streams": (16, 8, 64), "prefill": (1, 1024, 1)}


def gather_seconds(config: EngineConfig, meeting: Meeting) -> float:
    """From a program that does nothing else."""
    half = _WIDTH // 2
    whole = Gather(Supplied(half), [half, half])
    for _ in range(_GATHERS - 1):
        whole = Gather(Columns(whole, meeting.shard * half, half), [half, half])
    runner = join_shards(config, meeting)(config, Graph(whole)).load(0, lambda done, total: None)
    times = []
    for step in range(20):
        spans = [Span([0], 0, [], supplied=np.full((1, _WIDTH // 2), step + meeting.shard, np.float32))]
        start = time.perf_counter()
        runner.forward(spans, [0])
        times.append(time.perf_counter() - start)
        assert runner.raw_states(0, 1)[0, [0, -1]].tolist() == [step, step + 1]
    return statistics.median(times) / _GATHERS


def report_gather(path: str) -> None:
    def shard(index: int) -> None:
        seconds = gather_seconds(config, Meeting(index, 2, descriptor))
        if index == 0:
            print(f"One gather of {_WIDTH} floats, {path}: {seconds * 1e6:.1f} us", flush=True)

    config = EngineConfig(model_path="", threads=1, tp_size=2, tp_backend=path)
    descriptor = open_meeting(config)
    shards = [multiprocessing.get_context("fork").Process(target=shard, args=(index,)) for index in range(2)]
    for process in shards:
        process.start()
    for process in shards:
        process.join()


def tokens_per_second(engine: Engine, streams: int, prompt_tokens: int, new_tokens: int) -> float:
    prompts = np.random.default_rng().integers(100, 300, (streams, prompt_tokens)).tolist()
    start = time.perf_counter()
    engine.generate(prompts, max_new_tokens=new_tokens, temperature=0, ignore_eos=True)
    return streams * max(prompt_tokens, new_tokens) / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--quantization")
    parser.add_argument("--threads", type=int, default=2, help="of all shards together")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--gathers-only", action="store_true")
    args = parser.parse_args()
    for path in _PATHS:
        report_gather(path)
    if args.gathers_only:
        return

    common = {"quantization": args.quantization, "threads": args.threads, "speculative_algorithm": "NONE"}
    layouts = {"one shard": {}} | {f"tp=2, {path}": {"tp_size": 2, "tp_backend": path} for path in _PATHS}
    with contextlib.ExitStack() as stack:
        engines = [stack.enter_context(Engine(args.model, **common, **own)) for own in layouts.values()]
        print(f"\n| Tokens a second | {' | '.join(layouts)} |\n|---|{'---|' * len(layouts)}")
        for name, shape in _WORKLOADS.items():
            rounds = [[tokens_per_second(engine, *shape) for engine in engines] for _ in range(args.rounds)]
            print(f"| {name} | {' | '.join(f'{rate:.0f}' for rate in np.median(rounds, axis=0))} |")


if __name__ == "__main__":
    main()
