"""Runs the CUDA back end's checks, then measures it against its targets. Needs no network.

python benchmarks/gpu.py                            # on a GPU, with tokenloom[test] and 16 GB of disk
TRITON_INTERPRET=1 python benchmarks/gpu.py --tiny  # anywhere; its speeds mean nothing
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers

from tokenloom import Engine, StartupError
from tokenloom._backends.registry import settle_device
from tokenloom._protocol.config import EngineConfig

_PROJECT = Path(__file__).parents[1]


class Workload(NamedTuple):
    vocab: int
    hidden: int
    inner: int
    layers: int
    heads: int
    kv_heads: int
    prompt: int  # tokens, which are read in one step
    context: int  # of a stream that decodes
    reply: int
    batch: int
    rounds: int

    @property
    def kv_width(self) -> int:
        return self.hidden // self.heads * self.kv_heads

    def shapes(self) -> dict[str, tuple[int, ...]]:
        hidden, inner = self.hidden, self.inner
        layer = {
            "input_layernorm": (hidden,),
            "self_attn.q_proj": (hidden, hidden),
            "self_attn.k_proj": (self.kv_width, hidden),
            "self_attn.v_proj": (self.kv_width, hidden),
            "self_attn.o_proj": (hidden, hidden),
            "post_attention_layernorm": (hidden,),
            "mlp.gate_proj": (inner, hidden),
            "mlp.up_proj": (inner, hidden),
            "mlp.down_proj": (hidden, inner),
        }
        ends = {
            "model.embed_tokens": (self.vocab, hidden),
            "model.norm": (hidden,),
            "lm_head": (self.vocab, hidden),
        }
        return ends | {f"model.layers.{i}.{name}": layer[name] for i in range(self.layers) for name in layer}

    def layer_weights(self) -> int:
        return sum(math.prod(shape) for name, shape in self.shapes().items() if "_proj" in name)


LLAMA_8B = Workload(128256, 4096, 14336, 32, 32, 8, prompt=4096, context=512, reply=256, batch=256, rounds=5)
TINY = Workload(128, 32, 64, 1, 2, 1, prompt=8, context=2, reply=3, batch=3, rounds=1)


def write_tokenizer(folder: Path, vocab: int) -> None:
    tokenizer = Tokenizer(models.WordLevel({f"w{index}": index for index in range(vocab)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))


def write_checkpoint(folder: Path, load: Workload) -> None:
    """Real-looking values matter: a GPU that multiplies zeros draws less power and clocks higher."""
    settings = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": load.vocab,
        "hidden_size": load.hidden,
        "intermediate_size": load.inner,
        "num_hidden_layers": load.layers,
        "num_attention_heads": load.heads,
        "num_key_value_heads": load.kv_heads,
        "max_position_embeddings": 8192,
        "rope_theta": 500000.0,
    }
    (folder / "config.json").write_text(json.dumps(settings))
    write_tokenizer(folder, load.vocab)
    entries, end = {}, 0
    for name, shape in load.shapes().items():
        start, end = end, end + 2 * math.prod(shape)
        entries[f"{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    random = np.random.default_rng(0)
    noise = _bfloats(random.standard_normal(min(end, 1 << 24), np.float32) * 0.02)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for shape in load.shapes().values():
            values = np.roll(noise, random.integers(len(noise))) if shape[1:] else _bfloats(np.ones(1))
            file.write(np.resize(values, math.prod(shape)).data)


def _bfloats(values: np.ndarray) -> np.ndarray:
    return (values.astype("<f4").view("<u4") >> 16).astype("<u2")


def _seconds(engine: Engine, load: Workload, prompt_tokens: int, new_tokens: int) -> float:
    """The median, after a round that warms up."""
    prompt = np.random.default_rng(0).integers(load.vocab, size=prompt_tokens).tolist()
    times = []
    for _ in range(load.rounds + 1):
        start = time.perf_counter()
        [reply] = engine.generate(prompt, max_new_tokens=new_tokens, temperature=0, ignore_eos=True)
        times.append(time.perf_counter() - start)
        assert len(reply.token_ids) == new_tokens, reply
    return float(np.median(times[1:]))


def decode_bytes_per_second(engine: Engine, load: Workload) -> float:
    """A step must read every weight but the embeddings, and the stream's KV."""
    steps = load.reply - 1
    seconds = _seconds(engine, load, load.context, load.reply) - _seconds(engine, load, load.context, 1)
    print(f"a step of one stream takes {1000 * seconds / steps:.3f} ms")
    kv = 2 * load.layers * load.kv_width * (load.context + steps / 2)
    return 2 * (load.layer_weights() + load.vocab * load.hidden + kv) * steps / seconds


def prefill_flops(engine: Engine, load: Workload) -> float:
    attention = load.layers * load.hidden * load.prompt  # a token's, over the half of the keys that it sees
    seconds = _seconds(engine, load, load.prompt, 1)
    print(f"a prompt of {load.prompt} tokens takes {1000 * seconds:.1f} ms")
    return 2 * (load.layer_weights() + attention) * load.prompt / seconds


def keeps_its_bits(engine: Engine, load: Workload) -> bool:
    """With logprobs, and without them, which lets the steps overlap."""
    random = np.random.default_rng(1)
    prompts = [random.integers(load.vocab, size=load.context + i % 7).tolist() for i in range(load.batch)]
    options = {"max_new_tokens": load.reply, "temperature": 1.0, "seed": 0, "ignore_eos": True}
    compared = sorted({0, load.batch // 2, load.batch - 1})
    # Only these ask for logprobs, each of which brings a whole row of logits to the host.
    scored = {i: {"input_ids": prompts[i], "return_logprob": True, "top_logprobs_num": 5} for i in compared}
    together = engine.generate([scored.get(i, prompt) for i, prompt in enumerate(prompts)], **options)
    plain = engine.generate(prompts, **options)
    alone = {index: engine.generate(prompt, **options)[0] for index, prompt in scored.items()}
    assert all(len(reply.logprobs) == load.reply for reply in alone.values())
    return [reply.token_ids for reply in plain] == [reply.token_ids for reply in together] and all(
        (reply.token_ids, reply.logprobs) == (together[index].token_ids, together[index].logprobs)
        for index, reply in alone.items()
    )


def _gpu_name() -> str:
    import torch

    return torch.cuda.get_device_name() if torch.cuda.is_available() else "Triton's interpreter"


def _report(passed: bool, claim: str) -> bool:
    print(f"{'pass' if passed else 'miss'}: {claim}", flush=True)
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tiny", action="store_true", help="a toy model instead of Llama-3.1-8B's shape")
    parser.add_argument("--bandwidth", type=float, default=3.35, help="TB/s (default: the H100 SXM's)")
    parser.add_argument(
        "--peak", type=float, default=989, help="dense bf16 TFLOP/s (default: the H100 SXM's)"
    )
    arguments = parser.parse_args()
    load = TINY if arguments.tiny else LLAMA_8B
    settle_device(EngineConfig(model_path="", device="cuda"))  # refuses before any time is spent
    print(
        f"{_gpu_name()}, judged against {arguments.bandwidth} TB/s and {arguments.peak} TFLOP/s", flush=True
    )

    checks = sorted(_PROJECT.glob("tests/backends/cuda/on_device/check_*.py"))
    pytest = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--durations=5"]
    results = [_report(subprocess.run([*pytest, *checks], cwd=_PROJECT).returncode == 0, "the checks")]
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(Path(folder), load)
        settings = {
            "speculative_algorithm": "NONE",
            "disable_radix_cache": True,
            "max_running_requests": load.batch,
        }
        with Engine(folder, device="cuda", chunked_prefill_size=load.prompt, **settings) as engine:
            print(f"numerics {engine.get_server_info()['numerics']}")
            share = decode_bytes_per_second(engine, load) / (arguments.bandwidth * 1e12)
            claim = f"one stream decodes at {share:.0%} of the memory-bandwidth limit; the target is 70%"
            results.append(_report(share >= 0.7, claim))
            share = prefill_flops(engine, load) / (arguments.peak * 1e12)
            claim = f"prefill reaches {share:.0%} of the bf16 peak; the target is 50%"
            results.append(_report(share >= 0.5, claim))
            claim = f"the same bits at batch 1 and {load.batch}"
            results.append(_report(keeps_its_bits(engine, load), claim))
    return 0 if all(results) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except StartupError as error:
        sys.exit(str(error))
