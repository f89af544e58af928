"""Real classifiers, a real cross-encoder and label scores, against transformers."""

import httpx
import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from tests.frontend.pooling.samples import CROSS_ENCODER, LONG, SST2, TEXTS
from tests.support import download_model

QUERY = "How many people live in Berlin?"


def test_a_classifier_with_only_a_word_list_matches_transformers(sst2):
    folder = download_model(SST2)
    assert not (folder / "tokenizer.json").exists()
    tokenizer = AutoTokenizer.from_pretrained(folder)
    assert sst2.post("/tokenize", json={"prompt": TEXTS}).json()["tokens"] == tokenizer(TEXTS).input_ids
    model = AutoModelForSequenceClassification.from_pretrained(folder).requires_grad_(False)
    logits = model(**tokenizer(TEXTS, padding=True, return_tensors="pt")).logits

    ours = [entry["embedding"] for entry in sst2.post("/classify", json={"text": TEXTS}).json()]
    np.testing.assert_allclose(ours, logits, atol=0.03)
    assert [sst2.post("/classify", json={"text": text}).json()["embedding"] for text in TEXTS] == ours
    data = sst2.post("/v1/classify", json={"input": TEXTS, "model": SST2}).json()["data"]
    np.testing.assert_allclose([entry["probs"] for entry in data], logits.softmax(-1), atol=0.01)
    assert [entry["label"] for entry in data[2:4]] == ["POSITIVE", "NEGATIVE"]
    assert sst2.get("/model_info").json()["id2label"] == {"0": "NEGATIVE", "1": "POSITIVE"}


def test_a_classifier_refuses_other_work(sst2):
    assert "is a classifier" in sst2.post("/v1/embeddings", json={"input": "a"}).text
    assert "is a classifier" in sst2.post("/generate", json={"text": "a"}).text
    assert "one label" in sst2.post("/v1/rerank", json={"query": "a", "documents": ["b"]}).text
    assert "dimensions applies" in sst2.post("/classify", json={"text": "a", "dimensions": 1}).text


def test_reranking_matches_sentence_transformers(cross_encoder):
    documents = [*TEXTS, LONG]
    body = {"query": QUERY, "documents": documents}
    assert "Input 6 has" in cross_encoder.post("/v1/rerank", json=body).text
    ranked = cross_encoder.post("/v1/rerank", json=body | {"truncate": True}).json()
    reference = CrossEncoder(str(download_model(CROSS_ENCODER)), device="cpu")
    expected = reference.predict([(QUERY, document) for document in documents])
    scores = [entry["score"] for entry in ranked]
    assert scores == sorted(scores, reverse=True)
    np.testing.assert_allclose(scores, expected[[entry["index"] for entry in ranked]], atol=0.03)
    assert (len(ranked), ranked[0]["document"]) == (7, TEXTS[5])

    body = {"query": QUERY, "documents": TEXTS[4:], "top_n": 1, "return_documents": False, "model": "unknown"}
    [best] = cross_encoder.post("/v1/rerank", json=body).json()
    assert (best["index"], best["score"], "document" in best) == (1, scores[0], False)


def test_label_scores_are_the_next_tokens_probabilities(server, model_dir):

    tokenizer = AutoTokenizer.from_pretrained(model_dir)
    model = AutoModelForCausalLM.from_pretrained(model_dir, dtype=torch.float32).requires_grad_(False)
    query, items = "The capital of", [" France is", " Italy is"]
    labels = [tokenizer.encode(word)[0] for word in (" Paris", " Rome", " the")]
    logits = model(torch.tensor(tokenizer([query + item for item in items]).input_ids)).logits[:, -1]

    def score(**changes):
        body = {"query": query, "items": items, "label_token_ids": labels} | changes
        return httpx.post(f"{server.url}/v1/score", json=body, timeout=120).json()

    scores = score()["scores"]
    np.testing.assert_allclose(np.log(scores), logits.log_softmax(-1)[:, labels], atol=0.15)
    relative = score(apply_softmax=True, temperature=2)["scores"]
    np.testing.assert_allclose(relative, (torch.tensor(scores).log() / 2).softmax(-1), rtol=1e-4)
    assert score(query=tokenizer.encode(query), items=tokenizer(items).input_ids)["scores"] == scores
    assert score(query=items[1], items=query, item_first=True)["scores"] == scores[1:]
    assert "all be text" in score(items=[[1]])["error"]["message"]
    assert "label_token_ids" in score(label_token_ids=[10**6])["error"]["message"]


@pytest.mark.parametrize("route", ["/v1/embeddings", "/encode", "/classify", "/v1/classify"])
def test_a_generative_model_refuses_to_pool(server, route):

    reply = httpx.post(server.url + route, json={"input" if "v1" in route else "text": "a"}, timeout=120)
    assert (reply.status_code, "This model generates text" in reply.text) == (400, True)
