"""Trains an EAGLE head for a small Llama model in minutes, on a CPU and with no data set.

tokenloom answers prompts that this script makes up, and reports its final hidden states as it does. The
head learns to predict each state from the one before and the token between them. Needs torch.

    python examples/train_eagle.py eagle-head
"""

import argparse
import itertools
import json
import random
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional

from tokenloom import Completion, Engine
from tokenloom._backends.runner import Span
from tokenloom._executor.drafting.eagle import load_eagle
from tokenloom._executor.drafting.interface import Draft, DraftRequest
from tokenloom._hub import resolve_model
from tokenloom._models.loader import load_model
from tokenloom._protocol.config import EngineConfig

TASKS = [
    "Explain {} in simple words.",
    "Write a short story about {}.",
    "List five facts about {}.",
    "What is the history of {}?",
    "Why do people care about {}?",
    "Write a poem about {}.",
    "Write an email to a friend about {}.",
    "What are the pros and cons of {}?",
    "How can I learn about {}?",
    "Give me some advice on {}.",
    "Describe {} to a child.",
    "What is the future of {}?",
]
TOPICS = [
    "the ocean", "volcanoes", "chess", "gardening", "electric cars", "ancient Rome", "the moon", "jazz",
    "baking bread", "sleep", "the internet", "bees", "running", "photography", "climate change",
    "saving money", "vaccines", "trains", "coffee", "democracy", "robots", "painting", "the desert",
    "football", "libraries", "recycling", "Python programming", "dogs", "meditation", "bridges",
    "remote work", "dinosaurs", "solar power", "camping", "the stock market", "languages", "rivers",
    "cinema", "friendship", "mathematics", "farming", "airplanes", "museums", "the human heart",
    "video games", "winter", "maps", "databases",
]  # fmt: skip
UNSEEN_TOPICS = ["lighthouses", "tea", "earthquakes", "the violin", "cycling", "owls", "Egypt", "passwords"]
REPLY_TOKENS = 96
GREEDY = (0.0, -1, 1.0, 0.0, 0, 0)

Sample = tuple[Tensor, Tensor]  # tokens, and the state of the model just before each


class Head(nn.Module):
    """One decoder layer without its first norm. Its parameters have the published names."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        hidden, inner = config["hidden_size"], config["intermediate_size"]
        self.dim = config.get("head_dim") or hidden // config["num_attention_heads"]
        self.theta = config["rope_theta"]
        queries, keys = config["num_attention_heads"] * self.dim, config["num_key_value_heads"] * self.dim

        def projections(**shapes: tuple[int, int]) -> nn.ModuleDict:
            return nn.ModuleDict({f"{name}_proj": nn.Linear(*size, False) for name, size in shapes.items()})

        self.fc = nn.Linear(2 * hidden, hidden)
        layer = nn.Module()
        layer.self_attn = projections(
            q=(hidden, queries), k=(hidden, keys), v=(hidden, keys), o=(queries, hidden)
        )
        layer.mlp = projections(gate=(hidden, inner), up=(hidden, inner), down=(inner, hidden))
        layer.post_attention_layernorm = nn.RMSNorm(hidden, config["rms_norm_eps"])
        self.layers = nn.ModuleList([layer])

    def forward(self, embeddings: Tensor, states: Tensor) -> Tensor:
        layer = self.layers[0]
        x = self.fc(torch.cat([embeddings, states], -1)).float()
        q, k, v = (
            layer.self_attn[f"{name}_proj"](x).unflatten(-1, (-1, self.dim)).transpose(1, 2) for name in "qkv"
        )
        mixed = functional.scaled_dot_product_attention(
            self.rotate(q), self.rotate(k), v, is_causal=True, enable_gqa=True
        )
        x = x + layer.self_attn.o_proj(mixed.transpose(1, 2).flatten(2))
        y = layer.post_attention_layernorm(x)
        return x + layer.mlp.down_proj(functional.silu(layer.mlp.gate_proj(y)) * layer.mlp.up_proj(y))

    def rotate(self, x: Tensor) -> Tensor:
        frequencies = self.theta ** (-torch.arange(0, self.dim, 2) / self.dim)
        angles = torch.arange(x.shape[-2])[:, None] * frequencies
        a, b = x.chunk(2, -1)
        return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1)


def make_prompt(task: str, topic: str) -> str:
    return f"<|im_start|>user\n{task.format(topic)}<|im_end|>\n<|im_start|>assistant\n"


def collect(model: str, seconds: float) -> list[Sample]:
    prompts = [make_prompt(task, topic) for task in TASKS for topic in TOPICS]
    random.shuffle(prompts)
    endless, samples = itertools.cycle(prompts), []
    with Engine(model, speculative_algorithm="NONE") as engine:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            batch = [{"text": next(endless), "seed": len(samples) + index} for index in range(48)]
            for reply in engine.generate(
                batch, max_new_tokens=REPLY_TOKENS, temperature=0.5, return_hidden_states=True
            ):
                tokens = torch.tensor(reply.prompt_ids + reply.token_ids)
                samples.append((tokens[1:], torch.tensor(reply.hidden_states)))
    return samples


def batches(samples: list[Sample], size: int) -> Iterator[list[Tensor]]:
    """Tokens, states, and which positions are not padding."""
    while True:
        random.shuffle(samples)
        for first in range(0, len(samples), size):
            rows = [(*sample, sample[0] >= 0) for sample in samples[first : first + size]]
            yield [nn.utils.rnn.pad_sequence(list(column), True) for column in zip(*rows, strict=True)]


def train(head: Head, samples: list[Sample], embeddings: Tensor, output: Tensor, seconds: float) -> int:
    """Returns the number of steps. The loss is the paper's: the next state, and the tokens it implies."""
    # Scoring only the tokens that occur makes a step several times cheaper.
    output = output[torch.cat([tokens for tokens, _ in samples]).unique()]
    # Embeddings are far smaller than states. Train on equal sizes, and fold the factor into fc afterwards.
    gain = samples[0][1].std() / embeddings.std()
    matrices = [parameter for parameter in head.parameters() if parameter.dim() == 2]
    vectors = [parameter for parameter in head.parameters() if parameter.dim() == 1]
    optimizer = torch.optim.AdamW(
        [{"params": matrices, "weight_decay": 0.2}, {"params": vectors, "weight_decay": 0}],
        betas=(0.9, 0.95),
        fused=True,
    )
    has_bfloat16 = torch.cpu._is_avx512_bf16_supported()
    start = time.monotonic()
    for step, (tokens, states, real) in enumerate(batches(samples, 4)):
        progress = (time.monotonic() - start) / seconds
        if progress >= 1:
            break
        for group in optimizer.param_groups:
            group["lr"] = 2e-3 * min((step + 1) / 20, 1 - progress)
        with torch.autocast("cpu", torch.bfloat16, has_bfloat16):
            guessed = head(embeddings[tokens[:, :-1]] * gain, states[:, :-1])[real[:, 1:]]
            wanted = states[:, 1:][real[:, 1:]]
            token_loss = functional.cross_entropy(guessed @ output.T, (wanted @ output.T).softmax(-1))
            loss = functional.smooth_l1_loss(guessed, wanted) + 0.3 * token_loss
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(head.parameters(), 0.5)
        optimizer.step()
        if step % 100 == 0:
            print(f"step {step}: token loss {token_loss.item():.2f}", flush=True)
    head.fc.weight.data[:, : embeddings.shape[1]] *= gain
    return step


def save(head: Head, config: dict[str, Any], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 1, "bias": True}, indent=2))
    weights = {name: tensor.bfloat16() for name, tensor in head.state_dict().items()}
    save_file(weights, folder / "model.safetensors")


def report(title: str, model: str, folder: Path, replies: list[Completion]) -> None:
    """Replays replies through tokenloom's drafter, to see how much of each draft would be accepted.

    An `Engine` would give figures that depend on the machine: it drafts only as deep as it finds to pay.
    """
    for shape, topk, draft_tokens in (("chain", 1, 4), ("tree", 4, 13)):
        config = EngineConfig(
            model_path=str(resolve_model(model)),
            max_total_tokens=1024,
            speculative_algorithm="EAGLE",
            speculative_draft_model_path=str(folder),
            speculative_num_steps=3,
            speculative_eagle_topk=topk,
            speculative_num_draft_tokens=draft_tokens,
        )
        target = load_model(config, lambda done, total: None)
        drafter, pages, accepted = load_eagle(config, target), list(range(target.page_count)), []
        for reply in replies:
            tokens = reply.prompt_ids + reply.token_ids
            target.runner.forward([Span(tokens, 0, pages)], [])
            known = len(reply.prompt_ids) + 1
            while known + drafter.max_depth < len(tokens):
                request = DraftRequest(0, tokens[:known], pages, drafter.max_depth, GREEDY, 0, None)
                accepted.append(count_accepted(drafter.propose([request], lambda _: [])[0], tokens[known:]))
                known += accepted[-1] + 1
            drafter.remove(0, tokens)
        hits, length = sum(map(bool, accepted)) / len(accepted), 1 + sum(accepted) / len(accepted)
        print(f"{title} head, {shape}: {hits:.0%} of steps accept a draft, {length:.2f} tokens a step")


def count_accepted(draft: Draft, actual: list[int]) -> int:
    node, count = -1, 0
    for index, parent in enumerate(draft.parents or range(-1, len(draft.tokens) - 1)):
        if parent == node and draft.tokens[index] == actual[count]:
            node, count = index, count + 1
    return count


def compare(model: str, folder: Path, config: dict[str, Any]) -> None:
    prompts = [make_prompt(task, topic) for task, topic in zip(TASKS, itertools.cycle(UNSEEN_TOPICS))]
    with Engine(model, speculative_algorithm="NONE") as engine:
        replies = engine.generate(prompts, max_new_tokens=64, temperature=0)
    report("trained", model, folder, replies)
    with tempfile.TemporaryDirectory() as untrained:
        save(Head(config), config, Path(untrained))
        report("untrained", model, Path(untrained), replies)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="where to save the head")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="any SmolLM2-Instruct")
    parser.add_argument("--generate-seconds", type=float, default=100)
    parser.add_argument("--train-seconds", type=float, default=100)
    arguments = parser.parse_args()
    random.seed(0)
    torch.manual_seed(0)

    checkpoint = resolve_model(arguments.model)
    config = json.loads((checkpoint / "config.json").read_text())
    with safe_open(checkpoint / "model.safetensors", "pt") as weights:
        embeddings = weights.get_tensor("model.embed_tokens.weight").float()
        output = embeddings if config["tie_word_embeddings"] else weights.get_tensor("lm_head.weight").float()

    samples = collect(arguments.model, arguments.generate_seconds)
    print(f"{len(samples)} replies, {sum(len(tokens) for tokens, _ in samples)} tokens", flush=True)
    head = Head(config)
    steps = train(head, samples, embeddings, output, arguments.train_seconds)
    save(head, config, arguments.folder)
    print(f"saved to {arguments.folder} after {steps} steps", flush=True)
    compare(arguments.model, arguments.folder, config)


if __name__ == "__main__":
    main()
