"""Each family's kind of tokenizer streams exactly what the library's `decode` adds to the prompt."""

import json
import random

import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from tests.models.tiny import save_llama
from tokenloom import Engine
from tokenloom._checkpoints.tokenizer import Tokenizer
from tokenloom._frontend.replies.detokenizer import Detokenizer
from tokenloom._hub import resolve_tokenizer

WORDS = ["the", "cat", "sat", " ", "  ", "\n", "\t", "🦉", "żółw", "語", " .", "n't", "42", "▁", "\ufffd"]
SPACES = decoders.Replace("▁", " ")


def with_byte_fallback(folder, kind):
    """The pipelines of Llama 2 and Phi-3, of Mistral, and of Gemma, which puts no space before a text."""
    pieces = [
        "<s>",
        "</s>",
        *(f"<0x{byte:02X}>" for byte in range(256)),
        "▁",
        *"thecas.",
        "▁▁",
        "▁t",
        "he",
        "▁the",
    ]
    merges = [("▁", "▁"), ("▁", "t"), ("h", "e"), ("▁t", "he")]
    built = tokenizers.Tokenizer(
        models.BPE({piece: id for id, piece in enumerate(pieces)}, merges, byte_fallback=True)
    )
    built.add_special_tokens(["<s>", "</s>"])
    built.add_tokens(["<think>"])
    steps = [SPACES, decoders.ByteFallback(), decoders.Fuse()]
    if kind == "mistral":
        built.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        prepending = [normalizers.Prepend("▁")] if kind == "phi3" else []
        built.normalizer = normalizers.Sequence([*prepending, normalizers.Replace(" ", "▁")])
    built.decoder = decoders.Sequence(steps if kind == "gemma" else [*steps, decoders.Strip(" ", 1, 0)])
    built.save(str(folder / "tokenizer.json"))
    return folder


@pytest.mark.parametrize(
    "kind", ["phi3", "mistral", "gemma", "openai-community/gpt2", "FacebookAI/xlm-roberta-base"]
)
def test_a_reply_streams_as_decode_continues_its_prompt(tmp_path, kind):
    folder = resolve_tokenizer(kind) if "/" in kind else with_byte_fallback(tmp_path, kind)
    tokenizer, rng = Tokenizer(folder), random.Random(0)
    markers = [*map(tokenizer.token_text, tokenizer.special_ids), "<think>"]
    prompt = tokenizer.encode("the cat")
    for _ in range(300):
        reply = tokenizer.encode("".join(rng.choices(WORDS + markers, k=rng.randrange(15))), False)
        for skip in (True, False):
            streamed = "".join(map(Detokenizer(tokenizer, skip).add, reply))
            assert tokenizer.decode(prompt, skip) + streamed == tokenizer.decode(prompt + reply, skip)


@pytest.mark.parametrize("kind", ["phi3", "mistral", "gemma"])
def test_grammars_work_though_the_model_lacks_the_last_added_token(tmp_path, kind):
    """As gemma-3-1b lacks <image_soft_token>."""
    lacking = Tokenizer(with_byte_fallback(tmp_path, kind)).token_id("<think>")
    save_llama(tmp_path, vocab_size=lacking, eos_token_id=1)
    schema = {"properties": {"the cat": {"const": "sat 語"}}, "required": ["the cat"]}
    schema |= {"type": "object", "additionalProperties": False}
    with Engine(tmp_path, threads=1, max_total_tokens=256) as engine:
        [reply] = engine.generate("the", json_schema=json.dumps(schema), max_new_tokens=60, seed=0)
    assert json.loads(reply.text) == {"the cat": "sat 語"}
