"""Tiny checkpoints with a tokenizer of bytes, and ways to look at an engine."""

import json
import os
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.models.tiny import save_llama
from tests.support import wait_until, worker_processes
from tokenloom import Engine

LONG = [(7 * index) % 250 + 3 for index in range(200)]
ENDLESS = {"max_new_tokens": 30_000, "ignore_eos": True}  # ends only when it is made to
NORM = "model.norm.weight"


def save_tiny(folder, **overrides):
    save_llama(folder, **{"max_position_embeddings": 32_768, "tie_word_embeddings": True} | overrides)
    symbols = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    symbols += [f"<{index}>" for index in range(len(symbols), 301)]
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(symbols[:3])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"eos_token": "</s>", "chat_template": "{% for m in messages %}{{ m.content }}{% endfor %}"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def tensors_of(folder):
    return {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}


def save_like(original, folder, tensors):
    folder.mkdir(exist_ok=True)
    for file in original.glob("*.j*"):
        (folder / file.name).write_bytes(file.read_bytes())
    save_file(tensors, folder / "model.safetensors")
    return folder


def perturbed(tensors):
    """In float32, as a trainer holds them."""
    noise = torch.Generator().manual_seed(1)
    return {
        name: each.float() + 0.03 * torch.randn(each.shape, generator=noise) for name, each in tensors.items()
    }


def save_trained(original, folder):
    """The checkpoint that a trainer would save from the perturbed tensors."""
    tensors = {name: each.bfloat16() for name, each in perturbed(tensors_of(original)).items()}
    return save_like(original, folder, tensors)


def open_engine(folder, **settings):
    return Engine(folder, **{"threads": 1, "max_total_tokens": 32_768} | settings)


def bits(reply):
    return [(entry.token, entry.logprob) for entry in reply.logprobs]


def answer(engine, prompt=LONG, **options):
    options = {"max_new_tokens": 12, "seed": 1, "ignore_eos": True, "return_logprob": True} | options
    return bits(engine.generate(prompt, **options)[0])


def load(engine):
    return engine.get_loads()[0]


def wait_for(engine, **fields):
    wait_until(lambda: fields.items() <= load(engine).items(), f"the load has {fields}")


def assert_no_page_is_held(engine):
    """Pages are used, cached or free, so with none of the first two kinds all are free."""
    wait_for(engine, num_running_reqs=0, num_waiting_reqs=0)
    engine.flush_cache()
    assert (load(engine)["num_used_tokens"], load(engine)["num_cached_tokens"]) == (0, 0)


def workers():
    """The ids of this process's worker processes."""
    return {worker.pid for worker in worker_processes()}


def last_replica(others):
    """The worker that started last, leaving out the ids in `others`."""
    return worker_processes(others=others)[-1]


def resident_bytes(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
