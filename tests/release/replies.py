"""The requests whose answers are recorded, and their digests. Nothing here may change."""

import hashlib
import json
import struct
from pathlib import Path

from PIL import Image

from tests.release import checkpoints
from tokenloom import Engine

RECORDED = Path(__file__).with_name("recorded")
PRECISIONS = {
    "bf16": ("BF16", {}),
    "f16": ("F16", {}),
    "f32": ("F32", {}),
    "rounded": ("F32", {"dtype": "bfloat16"}),
    "int8": ("BF16", {"quantization": "int8"}),
    "int4": ("F16", {"quantization": "int4"}),
}
SHORT, LONG = checkpoints.tokens("short", 9), checkpoints.tokens("long", 301)
REPLY = {"max_new_tokens": 10, "ignore_eos": True, "return_logprob": True, "top_logprobs_num": 3}
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 5}, "on": {"type": "boolean"}},
    "required": ["name", "on"],
    "additionalProperties": False,
}
SAMPLING = {
    "temperature": {"temperature": 2.5, "n": 3},
    "top_k": {"top_k": 5},
    "top_p": {"top_p": 0.7},
    "min_p": {"min_p": 0.1},
    "all filters": {"top_k": 40, "top_p": 0.9, "min_p": 0.02},
    "repetition": {"repetition_penalty": 0.6},
    "frequency": {"frequency_penalty": -1.5},
    "presence": {"presence_penalty": -2.0},
    "bias": {"logit_bias": {40: 4.0, 41: 5.5, 42: -100.0}},
    "minimum": {"logit_bias": {2: 50.0}, "min_new_tokens": 7, "ignore_eos": False},
    "regex": {"regex": "[a-f]{5}-[0-9]{4}"},
    "regex with top_k": {"regex": "[a-z]{12}", "top_k": 4},
    "ebnf": {"ebnf": 'root ::= ("yes" | "no" | "maybe") " " [A-Z] [A-Z]'},
    "json_schema": {"json_schema": SCHEMA, "max_new_tokens": 60},
    "chosen logprobs": {"token_ids_logprob": [11, 200]},
    "hidden states": {"return_hidden_states": True},
}


def recorded(name):
    return json.loads((RECORDED / f"{name}.json").read_text())


def open_engine(folder, **settings):
    return Engine(folder, **{"threads": 1, "max_total_tokens": 2048} | settings)


def digest(data):
    return hashlib.sha256(data).hexdigest()[:16]


def _logprobs(entries):
    return digest(
        json.dumps([[each.token, each.logprob, each.top, each.chosen] for each in entries]).encode()
    )


def summary(reply):
    parts = {"tokens": " ".join(map(str, reply.token_ids)), "logprobs": _logprobs(reply.logprobs)}
    if reply.prompt_logprobs:
        parts["prompt logprobs"] = _logprobs(reply.prompt_logprobs)
    if reply.hidden_states:
        parts["states"] = digest(b"".join(struct.pack(f"<{len(row)}f", *row) for row in reply.hidden_states))
    return parts


def picture():
    """One tile exactly, so that no resampling by Pillow is recorded."""
    return Image.frombytes(
        "RGB", (32, 32), bytes((checkpoints.hashed("picture", 32 * 32 * 3) % 256).tolist())
    )


def generated(engine, with_image=False, **options):
    prompts = {
        "greedy": {"input_ids": SHORT, "temperature": 0},
        "sampled": {"input_ids": SHORT, "temperature": 3.0, "seed": 7},
        "long": {"input_ids": LONG, "temperature": 1.0, "seed": 8, "logprob_start_len": 0},
    }
    if with_image:
        prompts["image"] = {"text": "See <image> here.", "image_data": picture(), "temperature": 0}
    replies = engine.generate(list(prompts.values()), **REPLY, **options)
    return dict(zip(prompts, map(summary, replies), strict=True))


def answers(engine, family):
    if family in checkpoints.DECODERS:
        return generated(engine, with_image=family == "idefics3")
    inputs = [SHORT, LONG]
    if family in ("bert", "roberta", "qwen3_embedder"):
        return {"embeddings": digest(engine.embed(inputs).tobytes())}
    found = {"logits": digest(engine.classify(inputs, logits=True).tobytes())}
    if family == "xlm-roberta":
        found["pairs"] = digest(engine.rerank("Which?", ["This one.", "Or that one."]).tobytes())
    return found


def sampled(engine, name):
    options = REPLY | {"max_new_tokens": 24, "temperature": 1.2, "seed": 3} | SAMPLING[name]
    return [summary(reply) for reply in engine.generate(SHORT, **options)]
