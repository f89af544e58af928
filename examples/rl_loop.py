"""Trains a model by policy gradient in torch, on rollouts from tokenloom.

Each token that is a digit earns a reward, which a small model learns in minutes.
After each update the engine's answers are checked, bit for bit, against a fresh engine on the same weights.

    pip install torch transformers
    python examples/rl_loop.py
"""

import argparse
import shutil
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from tokenloom import Completion, Engine

PROMPTS = ["The answer is", "It happened in", "The price was", "Turn to page"]
DISCOUNT = 0.7


def reward(engine: Engine, replies: list[Completion]) -> torch.Tensor:
    """A row for each reply, with a score for each of its tokens."""
    texts = [[engine.detokenize([token]) for token in reply.token_ids] for reply in replies]
    return torch.tensor([[float(text.isdigit()) for text in row] for row in texts])


def learn_from(policy: torch.nn.Module, group: list[Completion], rewards: torch.Tensor) -> None:
    """Adds the policy gradient of the replies to one prompt."""
    returns = rewards.clone()  # a token shares in the rewards that follow it
    for position in reversed(range(rewards.shape[1] - 1)):
        returns[:, position] += DISCOUNT * returns[:, position + 1]
    advantages = returns - returns.mean(0)
    tokens = torch.tensor([reply.prompt_ids + reply.token_ids for reply in group])
    length = len(group[0].token_ids)
    logits = policy(tokens[:, :-1], logits_to_keep=length).logits
    logprobs = logits.log_softmax(-1).gather(-1, tokens[:, -length:, None]).squeeze(-1)
    (-advantages * logprobs).mean().backward()


def answers(engine: Engine) -> list[tuple[list[int], list[float | None]]]:
    replies = engine.generate(PROMPTS, max_new_tokens=8, seed=0, return_logprob=True)
    return [(reply.token_ids, [entry.logprob for entry in reply.logprobs or []]) for reply in replies]


def fresh_answers(policy: torch.nn.Module, original: Path) -> list[tuple[list[int], list[float | None]]]:
    dtype = AutoConfig.from_pretrained(original).dtype
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(original / "config.json", folder)
        weights = {name: tensor.detach().to(dtype) for name, tensor in policy.named_parameters()}
        save_file(weights, Path(folder, "model.safetensors"))
        with Engine(folder, tokenizer_path=original, sampling_defaults="openai") as fresh:
            return answers(fresh)


def train(model: str, steps: int, samples: int, tokens: int, learning_rate: float) -> list[float]:
    """Returns each step's mean reward."""
    history = []
    with Engine(model, sampling_defaults="openai") as engine:  # so that rollouts are plain samples
        original = Path(engine.get_model_info()["model_path"])
        policy = AutoModelForCausalLM.from_pretrained(original, dtype=torch.float32)
        optimizer = torch.optim.Adam(policy.parameters(), learning_rate, fused=True)
        started, before = time.monotonic(), answers(engine)
        for step in range(1, steps + 1):
            rollouts = engine.generate(PROMPTS, n=samples, max_new_tokens=tokens, ignore_eos=True, seed=step)
            rewards = reward(engine, rollouts)
            history.append(rewards.mean().item())

            engine.release_memory_occupation(["kv_cache"])
            for first in range(0, len(rollouts), samples):
                group = slice(first, first + samples)
                learn_from(policy, rollouts[group], rewards[group])
            torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            engine.update_weights_from_tensor(policy.named_parameters(), weight_version=f"step-{step}")
            engine.resume_memory_occupation()

            after = answers(engine)
            assert after == fresh_answers(policy, original), "a fresh engine answers differently"
            assert after != before, "the update changed nothing"
            before, seconds = after, time.monotonic() - started
            print(
                f"step {step:2}  {seconds:4.0f} s  reward {history[-1]:.2f}  {rollouts[0].text!r}", flush=True
            )
    return history


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--samples", type=int, default=6, help="replies to each prompt in a step")
    parser.add_argument("--tokens", type=int, default=8, help="the length of a reply")
    # Much smaller steps would vanish when the weights are rounded to bfloat16.
    parser.add_argument("--learning-rate", type=float, default=5e-4)
    history = train(**vars(parser.parse_args()))
    print(f"The mean reward went from {history[0]:.2f} to {history[-1]:.2f}.")


if __name__ == "__main__":
    main()
