"""Mean KL divergence per token from transformers in float32, for GGUF files under tokenloom and llama.cpp.

    python benchmarks/gguf_fidelity.py MODEL TEXTS.jsonl FILE.gguf... [--llama-perplexity PATH]

MODEL is the checkpoint that the files were made from, and each line of TEXTS.jsonl is {"text": ...}. Its
log-probabilities are computed once and stored as llama-perplexity reads them, so both engines are judged
against the same numbers, at the positions that llama-perplexity scores: the second half of each text.
--quantization also measures MODEL in our own formats. --kv-cache-dtype int8 gives llama.cpp its q8_0 cache.
Needs the `test` extra.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from tokenloom._backends.runner import MAX_LOGIT_ROWS, Span
from tokenloom._checkpoints.folder import model_folder
from tokenloom._checkpoints.tokenizer import Tokenizer
from tokenloom._files import read_text
from tokenloom._hub import resolve_model
from tokenloom._models.loader import load_model
from tokenloom._protocol.config import PAGE_TOKENS, EngineConfig

MAGIC = b"_logits_"
FLOOR = -16  # llama-perplexity leaves out tokens with a lower log-probability


def row_type(vocab_size: int) -> np.dtype:
    return np.dtype([("step", "<f4"), ("least", "<f4"), ("codes", "<u2", vocab_size + vocab_size % 2)])


def write_reference(path: Path, folder: Path, texts: np.ndarray) -> None:
    """Each layer is widened to float32 only while it runs, so a model needs little more than its files."""
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype="auto").requires_grad_(False)
    stored = {parameter: parameter.data for parameter in model.parameters()}

    def widen(module, *_):
        for parameter in module.parameters(recurse=False):
            parameter.data = stored[parameter].float()

    def narrow(module, *_):
        for parameter in module.parameters(recurse=False):
            parameter.data = stored[parameter]

    for module in model.modules():
        module.register_forward_pre_hook(widen)
        module.register_forward_hook(narrow)
    count, length = texts.shape
    logits = model(torch.tensor(texts), logits_to_keep=length - length // 2, use_cache=False).logits[:, :-1]
    with path.open("wb") as file:
        file.write(MAGIC + np.array([length, logits.shape[-1], count, *texts.ravel()], "<i4").tobytes())
        for text in logits:
            logprobs = text.double().log_softmax(-1).numpy()
            most = logprobs.max(1, keepdims=True)
            least = np.maximum(logprobs.min(1, keepdims=True), most + FLOOR)
            step = (most - least) / 65535
            rows = np.zeros(len(text), row_type(text.shape[1]))
            rows["step"], rows["least"] = step[:, 0], least[:, 0]
            rows["codes"][:, : text.shape[1]] = np.rint(np.maximum(logprobs - least, 0) / step)
            rows.tofile(file)


def read_reference(path: Path, texts: np.ndarray) -> np.ndarray:
    length, vocab_size, count, *tokens = np.fromfile(path, "<i4", 3 + texts.size, offset=len(MAGIC))
    if (count, length) != texts.shape or tokens != texts.ravel().tolist():
        sys.exit(f"{path} is of other tokens.")
    start = len(MAGIC) + 4 * (3 + texts.size)
    return np.memmap(path, row_type(vocab_size), "r", start).reshape(count, -1)


def tokenloom_kl(file: Path, texts: np.ndarray, reference: np.ndarray, **settings) -> float:
    length = texts.shape[1]
    config = EngineConfig(model_path=str(file), max_total_tokens=length, **settings)
    runner, found = load_model(config, lambda done, total: None).runner, []
    pages, scored = list(range(-(-length // PAGE_TOKENS))), list(range(length // 2, length - 1))
    for text, rows in zip(texts, reference, strict=True):
        runner.forward([Span(text.tolist(), 0, pages)], scored)
        for first in range(0, len(rows), MAX_LOGIT_ROWS):
            block = rows[first : first + MAX_LOGIT_ROWS]
            for logits, row in zip(runner.logits(first, len(block)), block, strict=True):
                ours = logits.astype(np.float64) - logits.max()
                ours -= np.log(np.exp(ours).sum())
                theirs = (row["step"] * row["codes"][: len(ours)] + row["least"]).astype(np.float64)
                found.append((np.exp(theirs) * (theirs - ours))[theirs > FLOOR].sum())
    return float(np.mean(found))


def llama_cpp_kl(
    program: Path, file: Path, reference: Path, length: int, threads: int, kv_cache_dtype: str
) -> float:
    command = [program, "-m", file, "-c", length, "-b", length, "-t", threads, "--offline"]
    command += ["--kl-divergence-base", reference, "--kl-divergence"]
    if kv_cache_dtype == "int8":
        command += ["-fa", "on", "-ctk", "q8_0", "-ctv", "q8_0"]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if not (mean := re.search(r"Mean +KLD: +(\S+)", done.stdout + done.stderr)):
        sys.exit(f"{program} gave no figure:\n{done.stderr[-2000:]}")
    return float(mean[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("texts_file", type=Path)
    parser.add_argument("files", type=Path, nargs="*")
    parser.add_argument("--llama-perplexity", type=Path, help="without it, only tokenloom is measured")
    parser.add_argument("--reference", type=Path, help="keeps MODEL's log-probabilities for later runs")
    parser.add_argument("--quantization", nargs="+", default=[], choices=["none", "int8", "int4"])
    parser.add_argument("--kv-cache-dtype", default="auto", choices=["auto", "int8"])
    parser.add_argument("--texts", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    args = parser.parse_args()
    folder = resolve_model(args.model)
    lines = [json.loads(line)["text"] for line in read_text(args.texts_file).split("\n") if line.strip()]

    def tokens_of(path: Path) -> list[list[int]]:
        return [
            each.ids[: args.tokens]
            for each in Tokenizer(model_folder(path)).encode_batch(lines[: args.texts])
        ]

    tokens = tokens_of(folder)
    if min(map(len, tokens)) < args.tokens:
        sys.exit(f"A text has only {min(map(len, tokens))} tokens; lower --tokens.")
    texts = np.array(tokens)
    with tempfile.TemporaryDirectory() as scratch:
        reference = args.reference or Path(scratch, "reference")
        if not reference.exists():
            write_reference(reference, folder, texts)
        expected = read_reference(reference, texts)
        settings = {"threads": args.threads, "kv_cache_dtype": args.kv_cache_dtype}
        for name in args.quantization:
            ours = tokenloom_kl(
                folder, texts, expected, quantization=None if name == "none" else name, **settings
            )
            print(f"{f'--quantization {name}':24} tokenloom {ours:.6f}", flush=True)
        for file in args.files:
            if tokens_of(file) != tokens:  # llama-perplexity would put its own first token in their place
                sys.exit(f"{file} does not give the tokens that {args.model} gives.")
            ours = tokenloom_kl(file, texts, expected, **settings)
            line = f"{file.name:24} tokenloom {ours:.6f}"
            if args.llama_perplexity:
                theirs = llama_cpp_kl(args.llama_perplexity, file, reference, args.tokens, **settings)
                line += f"  llama.cpp {theirs:.6f}  ratio {ours / theirs:.3f}"
            print(line, flush=True)


if __name__ == "__main__":
    main()
