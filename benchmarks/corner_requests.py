"""Requests from the corners of docs/limits.md. Each takes several dimensions to their limits at once."""

import json
import random
from typing import Any, NamedTuple


class Model(NamedTuple):
    context: int
    vocabulary: int
    hidden: int
    long_token: int  # one of dashes


class Corner(NamedTuple):
    name: str
    path: str
    body: bytes


def named_corners(model: Model, scale: float) -> list[Corner]:
    """Each of these once stalled a server or took gigabytes."""
    draw = _Draw(random.Random(0), model, scale)
    ids = list(range(min(model.vocabulary, 1024)))
    many = {"n": 128, "max_new_tokens": 2}
    dashes = {"n": 16, "max_new_tokens": 20} | draw.stop_strings()
    logprobs = {"return_logprob": True, "top_logprobs_num": 128, "token_ids_logprob": ids}
    tokens = {"n": 128, "max_new_tokens": max(int(40 * scale), 1), "ignore_eos": True}
    longest = tokens | {"max_new_tokens": model.context - 64}  # more than the budget holds
    bodies = {
        "custom_params": {"text": "Hi", "sampling_params": many | draw.custom_params()},
        "stop_token_ids": {"text": "Hi", "sampling_params": many | draw.stop_ids()},
        "stop_strings": {"text": "Hi", "sampling_params": dashes},
        "logprobs": {"text": "Hi", "sampling_params": tokens, **logprobs},
        "longest_logprobs": {"text": "Hi", "sampling_params": longest, **logprobs},
    }
    emoji = _corner("emoji", "/tokenize", {"prompt": "\U0001f600" * int(2e6 * scale)})
    return [*(_corner(name, "/generate", body) for name, body in bodies.items()), emoji]


def drawn_corner(seed: int, number: int, model: Model, scale: float) -> Corner:
    """`scale` shrinks the bodies, for a server with a smaller budget."""
    draw = _Draw(random.Random(f"{seed} {number}"), model, scale)
    kinds = [draw.generate] * 4 + [draw.completion, draw.chat] * 2
    kinds += [draw.score, draw.tokenize, draw.detokenize, draw.embeds, draw.odd_json]
    path, body = draw.rng.choice(kinds)()
    return _corner(f"{number} {path} {' '.join(draw.notes)}", path, body)


def _corner(name: str, path: str, body: dict[str, Any]) -> Corner:
    return Corner(name, path, json.dumps(body, ensure_ascii=False, separators=(",", ":")).encode())


class _Draw:
    def __init__(self, rng: random.Random, model: Model, scale: float) -> None:
        self.rng, self.model, self.scale = rng, model, scale
        self.notes: list[str] = []

    def pick(self, name: str, *values: Any) -> Any:
        value = self.rng.choice(values)
        self.notes.append(f"{name}={value}")
        return value

    def size(self, name: str, *values: int) -> int:
        return max(int(self.pick(name, *values) * self.scale), 1)

    def ids(self, count: int) -> list[int]:
        some = self.rng.choices(range(3, self.model.vocabulary), k=min(count, 4096))
        return (some * (count // len(some) + 1))[:count]

    def text(self, size: int) -> str:
        unit = self.pick("text", "some words ", "a,", "\U0001f600", " ", "7")
        return unit * max(size // len(unit.encode()), 1)

    def prompts(self) -> tuple[list[list[int]], int]:
        """And `n`. A body holds a few million ids at most."""
        count, n = self.pick("prompts,n", (1, 1), (1, 16), (1, 128), (32, 128), (4096, 1))
        length = self.pick("length", 4, 200, self.model.context - 64)
        prompt = self.ids(max(min(length, int(4e6 * self.scale) // count), 1))
        return [[3 + index % 200, *prompt[1:]] for index in range(count)], n

    def options(self) -> dict[str, Any]:
        options = {"ignore_eos": True}
        makers = [self.stop_strings, self.stop_ids, self.biases, self.custom_params, self.penalties]
        for make in self.rng.sample([*makers, self.grammar, self.prediction], self.rng.randint(0, 4)):
            self.notes.append(make.__name__)
            options |= make()
        return options

    def stop_strings(self) -> dict[str, Any]:
        stops = ["-" * (1023 - index) + "x" + "-" * index for index in range(64)]
        return {"stop": stops, "logit_bias": {self.model.long_token: 100}}

    def stop_ids(self) -> dict[str, Any]:
        return {"stop_token_ids": list(range(100, self.model.vocabulary))}

    def biases(self) -> dict[str, Any]:
        return {"logit_bias": dict.fromkeys(range(self.model.vocabulary), 0.5)}

    def custom_params(self) -> dict[str, Any]:
        return {"custom_params": {"lists": [[]] * int(200_000 * self.scale)}}

    def penalties(self) -> dict[str, Any]:
        return {"repetition_penalty": 1.1, "frequency_penalty": 0.5, "top_p": 0.999, "temperature": 2}

    def prediction(self) -> dict[str, Any]:
        return {"prediction": {"type": "content", "content": "some words " * int(50_000 * self.scale)}}

    def grammar(self) -> dict[str, Any]:
        count = int(9000 * self.scale)
        chain = "".join(f'r{index} ::= "a" r{index + 1} | "b"\n' for index in range(count))
        grammars = {
            "chain": f'root ::= r0\n{chain}r{count} ::= "b"',
            "ambiguous": "root ::= s\ns ::= s s | [a-z ] | s s s",
            "plain": "root ::= [a-z -]+",
        }
        return {"ebnf": grammars[self.pick("grammar", *grammars)]}

    def length(self) -> int:
        return self.pick("tokens", 1, 40, self.model.context)

    def stream(self) -> bool:
        return self.pick("stream", False, True)

    def generate(self) -> tuple[str, dict[str, Any]]:
        prompts, n = self.prompts()
        sampling = self.options() | {"n": n, "max_new_tokens": self.length()}
        body = {"input_ids": prompts, "sampling_params": sampling, "stream": self.stream()}
        if self.pick("logprobs", False, True):
            body |= {
                "return_logprob": True,
                "return_text_in_logprobs": True,
                "top_logprobs_num": self.pick("top", 0, 128),
                "token_ids_logprob": self.ids(self.pick("named", 1, 1024)),
                "logprob_start_len": self.pick("start", -1, 0),
            }
        body["return_hidden_states"] = self.pick("states", False, False, True, "last")
        return "/generate", body | {"return_prompt_token_ids": True}

    def completion(self) -> tuple[str, dict[str, Any]]:
        prompts, n = self.prompts()
        body = {
            "prompt": prompts,
            "n": n,
            "max_tokens": self.length(),
            "echo": self.pick("echo", False, True),
        }
        body |= {"logprobs": self.pick("top", None, 128), "stream": self.stream()}
        return "/v1/completions", body | self.options()

    def chat(self) -> tuple[str, dict[str, Any]]:
        count = self.size("messages", 1, 1000, self.model.context)
        content = self.text(self.size("bytes", 40, 4000, 8 << 20) // count)
        body = {"messages": [{"role": "user", "content": content}] * count, "n": self.pick("n", 1, 128)}
        if self.pick("logprobs", False, True):
            body |= {"logprobs": True, "top_logprobs": 128}
        return "/v1/chat/completions", body | {
            "max_tokens": self.length(),
            "stream": self.stream(),
        } | self.options()

    def score(self) -> tuple[str, dict[str, Any]]:
        items = [[token] for token in self.ids(self.size("items", 16, 4096))]
        query = self.ids(self.pick("length", 4, self.model.context - 64))
        return "/v1/score", {"query": query, "items": items, "label_token_ids": self.ids(1024)}

    def tokenize(self) -> tuple[str, dict[str, Any]]:
        count = self.pick("texts", 1, 1, 4096)
        return "/tokenize", {
            "prompt": [self.text(self.size("bytes", 1 << 20, 4 << 20, 8 << 20) // count)] * count
        }

    def detokenize(self) -> tuple[str, dict[str, Any]]:
        count = self.size("ids", 1 << 20, 4_000_000)
        return "/detokenize", {
            "tokens": [self.model.long_token] * count if self.pick("long", False, True) else self.ids(count)
        }

    def embeds(self) -> tuple[str, dict[str, Any]]:
        rows = min(self.size("numbers", 100_000, 4_000_000) // self.model.hidden + 1, self.model.context - 64)
        sampling = {"n": self.pick("n", 1, 128), "max_new_tokens": self.length()}
        return "/generate", {"input_embeds": [[0.01] * self.model.hidden] * rows, "sampling_params": sampling}

    def odd_json(self) -> tuple[str, dict[str, Any]]:
        item, count = self.pick(
            "item,count", ([], 1_000_000), ("ab", 1_000_000), (0.5, 4_000_000), (0, 16_000_000)
        )
        return "/tokenize", {"prompt": "a", "custom_labels": [item] * int(count * self.scale)}
