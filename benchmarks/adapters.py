"""Served throughput of 16 streams spread over four random LoRA adapters, against the base model's.

    python benchmarks/adapters.py MODEL [--quantization int8] [--rank 16] [--targets q_proj,v_proj]

The two take turns on one server. Prompts are random token ids and speculation is off.
Needs the `test` extra.
"""

import argparse
import asyncio
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from serving import complete, running

from tokenloom._checkpoints.checkpoint import Checkpoint
from tokenloom._hub import resolve_model

_ADAPTERS = ["a", "b", "c", "d"]
_STREAMS = 16
_PROMPT_TOKENS = 32
_ALL_LINEAR = "q_proj,k_proj,v_proj,o_proj,gate_proj,up_proj,down_proj"


def write_adapter(folder: Path, checkpoint: Checkpoint, targets: list[str], rank: int, seed: int) -> None:
    rng, tensors = np.random.default_rng(seed), {}
    for name in checkpoint:
        module = name.removesuffix(".weight")
        if module.rpartition(".")[2] in targets:
            outputs, inputs = checkpoint.shape(name)
            for factor, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
                values = rng.standard_normal(shape, np.float32) * 0.02
                tensors[f"base_model.model.{module}.lora_{factor}.weight"] = values
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": rank, "lora_alpha": rank}))


async def throughput(port: int, adapters: list[str | None], tokens: int) -> float:
    chosen = [adapters[stream % len(adapters)] for stream in range(_STREAMS)]
    start = time.perf_counter()
    await asyncio.gather(*(complete(port, _PROMPT_TOKENS, tokens, lora_path=name) for name in chosen))
    return _STREAMS * tokens / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--quantization")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--targets", default=_ALL_LINEAR)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    checkpoint = Checkpoint(resolve_model(args.model))
    command = [sys.executable, "-m", "tokenloom", "serve", args.model, "--speculative-algorithm", "NONE"]
    command += ["--quantization", args.quantization] if args.quantization else []
    with tempfile.TemporaryDirectory() as scratch:
        for seed, name in enumerate(_ADAPTERS):
            write_adapter(Path(scratch, name), checkpoint, args.targets.split(","), args.rank, seed)
            command += ["--lora-paths", f"{name}={Path(scratch, name)}"]
        with running(command) as (_, port):
            asyncio.run(throughput(port, [None, *_ADAPTERS], 4))
            shares = []
            for _ in range(args.rounds):
                base = asyncio.run(throughput(port, [None], args.tokens))
                adapted = asyncio.run(throughput(port, [*_ADAPTERS], args.tokens))
                shares.append(adapted / base)
                print(
                    f"base {base:6.0f} tokens/s, four adapters {adapted:6.0f}: {shares[-1]:.1%}", flush=True
                )
    print(f"median: {statistics.median(shares):.1%} of the base model's speed")


if __name__ == "__main__":
    main()
