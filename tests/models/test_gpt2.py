"""The real GPT-2, whose tensors have no prefix and whose tokenizer has no chat template."""

import httpx
import pytest
import torch
from transformers import AutoTokenizer

from tests.models.checker import check_logits
from tests.models.tiny import reference_of
from tests.support import PROJECT, download_model, start_server


@pytest.fixture(scope="module")
def folder():
    return download_model("openai-community/gpt2")


@pytest.fixture(scope="module")
def reference(folder):
    return reference_of(folder)


def test_logits_match_transformers(folder, reference):
    text = " ".join((PROJECT / "LICENSE").read_text().split()[:200])
    tokens = AutoTokenizer.from_pretrained(folder).encode(text)
    check_logits(reference, folder, tokens)
    check_logits(reference, folder, tokens, quantization="int8")


def test_it_completes_as_transformers_does_and_refuses_to_chat(folder, reference):
    tokenizer, prompt = AutoTokenizer.from_pretrained(folder), "The capital of France is"
    ids = torch.tensor([tokenizer.encode(prompt)])
    expected = tokenizer.decode(reference.generate(ids, max_new_tokens=10, do_sample=False)[0])
    with (
        start_server("--threads", 1, model=folder) as server,
        httpx.Client(base_url=server.url, timeout=120) as client,
    ):
        reply = client.post("/v1/completions", json={"prompt": prompt, "max_tokens": 10, "temperature": 0})
        assert prompt + reply.json()["choices"][0]["text"] == expected
        refusal = client.post("/v1/chat/completions", json={"messages": [{"role": "user", "content": "Hi"}]})
        assert refusal.status_code == 400
        assert "--chat-template" in refusal.json()["error"]["message"]
