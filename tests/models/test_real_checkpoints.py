"""The families of 2026 that have a small published checkpoint, on real text."""

import torch
from transformers import AutoModel, AutoTokenizer

from tests.frontend.pooling.samples import assert_same_vectors, states_of, unit
from tests.models.checker import assert_logits_explained
from tests.models.tiny import load, logits_of, reference_of
from tests.support import PROJECT, download_model
from tokenloom import Engine

GRANITE, MODERNBERT = "ibm-granite/granite-4.0-350m", "answerdotai/ModernBERT-base"
TEXT = " ".join((PROJECT / "LICENSE").read_text().split()[:160])  # longer than ModernBERT's window


def test_granite_4_has_transformers_logits_and_chats_as_it_does():
    folder = download_model(GRANITE)
    reference, tokenizer = reference_of(folder), AutoTokenizer.from_pretrained(folder)
    tokens = tokenizer.encode(TEXT)[:128]
    assert_logits_explained(
        logits_of(load(folder, threads=1), tokens), reference, tokens, "bf16", trained=True
    )

    messages = [{"role": "user", "content": "What is the capital of France?"}]
    with Engine(folder, threads=1, max_total_tokens=256) as engine:
        [reply] = engine.chat(messages, temperature=0, max_new_tokens=30)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    picks = reference(torch.tensor([prompt + reply.token_ids[:-1]])).logits[0, len(prompt) - 1 :].argmax(-1)
    assert (reply.prompt_ids, reply.token_ids, reply.finish_reason) == (prompt, picks.tolist(), "stop")


def test_modernbert_gives_the_mean_of_transformers_states():
    folder = download_model(MODERNBERT)
    reference = AutoModel.from_pretrained(folder).requires_grad_(False)
    tokenizer, texts = AutoTokenizer.from_pretrained(folder), [TEXT, "Crème brûlée in 東京"]
    expected = [unit(states_of(reference, tokenizer.encode(text)).mean(0)) for text in texts]
    with Engine(folder, threads=1, is_embedding=True) as engine:
        assert_same_vectors(engine.embed(texts), expected)
