"""Mean KL divergence per token from transformers in float32, for our formats and for llama.cpp's.

    python benchmarks/fidelity.py MODEL TEXTS.jsonl [--texts 4] [--tokens 512]

Each line of TEXTS.jsonl is {"text": ...}. llama.cpp's formats are reproduced by rounding in torch.
Needs the `test` extra.
"""

import argparse
import json
from collections.abc import Callable
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tokenloom._backends.runner import MAX_LOGIT_ROWS, Span
from tokenloom._files import read_text
from tokenloom._hub import resolve_model
from tokenloom._models.loader import load_model
from tokenloom._protocol.config import PAGE_TOKENS, EngineConfig, Quantization

Texts = list[list[int]]
Rounding = Callable[[torch.Tensor], torch.Tensor]


def q8_0(values: torch.Tensor) -> torch.Tensor:
    blocks = values.reshape(-1, 32)
    scales = (blocks.abs().amax(1, keepdim=True) / 127).clamp_min(1e-30)
    return ((blocks / scales).round() * scales).view(values.shape)


def q4_0(values: torch.Tensor) -> torch.Tensor:
    blocks = values.reshape(-1, 32)
    scales = blocks.gather(1, blocks.abs().argmax(1, keepdim=True)) / -8
    scales[scales == 0] = 1
    return ((blocks / scales).round().clamp(-8, 7) * scales).view(values.shape)


@torch.no_grad()
def torch_logits(folder: Path, texts: Texts, rounding: Rounding | None = None) -> torch.Tensor:
    """With `rounding` for the layers' weights, activations and the output head are rounded as Q8_0."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for name, module in model.named_modules():
        if rounding and isinstance(module, torch.nn.Linear):
            module.weight = torch.nn.Parameter((q8_0 if name == "lm_head" else rounding)(module.weight))
            module.register_forward_pre_hook(lambda _, inputs: q8_0(inputs[0]))
    return torch.cat([model(torch.tensor([text])).logits[0] for text in texts])


def tokenloom_logits(folder: Path, texts: Texts, quantization: Quantization | None) -> torch.Tensor:
    config = EngineConfig(
        model_path=str(folder), quantization=quantization, max_total_tokens=max(map(len, texts))
    )
    model = load_model(config, lambda done, total: None)
    blocks = []
    for text in texts:
        model.runner.forward(
            [Span(text, 0, list(range(-(-len(text) // PAGE_TOKENS))))], list(range(len(text)))
        )
        for first in range(0, len(text), MAX_LOGIT_ROWS):
            blocks.append(torch.tensor(model.runner.logits(first, min(MAX_LOGIT_ROWS, len(text) - first))))
    return torch.cat(blocks)


def mean_kl(reference: torch.Tensor, logits: torch.Tensor) -> float:
    expected, found = reference.log_softmax(1), logits.log_softmax(1)
    return (expected.exp() * (expected - found)).sum(1).mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("file", type=Path)
    parser.add_argument("--texts", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=512)
    args = parser.parse_args()
    folder = resolve_model(args.model)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    lines = [line for line in read_text(args.file).split("\n") if line.strip()][: args.texts]
    texts = [tokenizer.encode(json.loads(line)["text"])[: args.tokens] for line in lines]
    reference = torch_logits(folder, texts)
    for quantization in (None, "int8", "int4"):
        kl = mean_kl(reference, tokenloom_logits(folder, texts, quantization))
        print(f"tokenloom {quantization or 'default':8}{kl:.5f}", flush=True)
    for rounding in (q8_0, q4_0):
        kl = mean_kl(reference, torch_logits(folder, texts, rounding))
        print(f"llama.cpp {rounding.__name__.upper():8}{kl:.5f}", flush=True)


if __name__ == "__main__":
    main()
