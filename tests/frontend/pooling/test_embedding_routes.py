"""Real embedding models against sentence-transformers, through the clients that people use."""

import base64
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from sentence_transformers import SentenceTransformer

from tests.frontend.pooling.samples import LONG, MINILM, TEXTS, assert_same_vectors, unit
from tests.support import download_model
from tokenloom import Engine


@pytest.fixture(scope="module")
def reference():
    return SentenceTransformer(str(download_model(MINILM)), device="cpu")


def embed(client, given, **options):
    reply = client.post("/v1/embeddings", json={"input": given, **options})
    assert reply.status_code == 200, reply.text
    return [entry["embedding"] for entry in reply.json()["data"]]


def test_the_openai_client_gets_what_sentence_transformers_gives(minilm, reference):
    with openai.OpenAI(base_url=f"{minilm.base_url}/v1", api_key="none", max_retries=0) as client:
        reply = client.embeddings.create(model=MINILM, input=TEXTS)
    assert [entry.index for entry in reply.data] == list(range(len(TEXTS)))
    assert_same_vectors([entry.embedding for entry in reply.data], reference.encode(TEXTS))
    assert reply.usage.total_tokens == sum(map(len, reference.tokenizer(TEXTS).input_ids))


@pytest.mark.parametrize(
    "name",
    [
        "intfloat/e5-small-v2",
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
        "sentence-transformers/all-mpnet-base-v2",
    ],
)
def test_other_real_encoders_match_sentence_transformers(name):
    folder = download_model(name)
    texts = [*TEXTS, " ".join(LONG.split()[:150])]  # the last spans every distance that MPNet tells apart
    expected = SentenceTransformer(str(folder), device="cpu").encode(texts, normalize_embeddings=True)
    with Engine(folder) as engine:
        assert_same_vectors(engine.embed(texts), expected)


def test_base64_holds_the_bits_of_the_floats_and_another_format_is_refused(minilm):
    [numbers], [text] = (embed(minilm, "cat", encoding_format=name) for name in ("float", "base64"))
    assert len(numbers) == 384
    assert np.frombuffer(base64.b64decode(text), "<f4").tolist() == numbers
    refusal = minilm.post("/v1/embeddings", json={"input": "cat", "encoding_format": "hex"})
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "encoding_format")


def test_an_input_has_the_same_bits_alone_in_a_batch_as_ids_and_on_other_settings(minilm, reference):
    alone = [embed(minilm, text)[0] for text in TEXTS]
    assert embed(minilm, TEXTS * 12) == alone * 12  # more than one slice, and more than one step
    with ThreadPoolExecutor(6) as threads:
        assert [rows[0] for rows in threads.map(lambda text: embed(minilm, text), TEXTS)] == alone
    ids = reference.tokenizer(TEXTS).input_ids
    assert embed(minilm, ids) == alone
    assert embed(minilm, ids[0]) == alone[:1]
    with Engine(download_model(MINILM), threads=2, chunked_prefill_size=7, max_total_tokens=64) as engine:
        assert engine.embed(TEXTS).tolist() == alone


def test_encode_answers_in_the_shape_of_its_input(minilm):
    one = minilm.post("/encode", json={"text": "cat", "rid": "mine"}).json()
    assert one["embedding"] == embed(minilm, "cat")[0]
    assert (one["meta_info"]["id"], one["meta_info"]["prompt_tokens"]) == ("mine", 3)
    batch = minilm.put("/encode", json={"input_ids": [[101, 4937, 102], [101, 102]]}).json()
    assert [entry["embedding"] for entry in batch] == embed(minilm, ["cat", ""])


def test_dimensions_keeps_the_first_and_normalises_them(minilm):
    [whole], [short] = embed(minilm, "cat"), embed(minilm, "cat", dimensions=32)
    np.testing.assert_allclose(short, unit(np.array(whole[:32])), atol=1e-6)


def test_long_input_is_refused_unless_it_may_be_cut(minilm, reference):
    ids, huge = reference.tokenizer(LONG).input_ids, LONG * 1000
    for given, count in (["cat", LONG], len(ids)), ([[101], ids], len(ids)), (["cat", huge], "more than"):
        refusal = minilm.post("/v1/embeddings", json={"input": given})
        assert refusal.status_code == 400
        assert f"Input 1 has {count}" in refusal.text
        assert "the limit is 256" in refusal.text
    cut = embed(minilm, LONG, truncate=True)
    assert_same_vectors(cut, reference.encode([LONG]))
    assert embed(minilm, ids, truncate=True) == embed(minilm, huge, truncate=True) == cut


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        ("/generate", {"text": "Hi"}, "does not generate"),
        ("/generate", {"text": "Hi", "stream": True}, "does not generate"),
        ("/v1/completions", {"prompt": "Hi"}, "does not generate"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}]}, "does not generate"),
        ("/v1/score", {"query": "a", "items": ["b"], "label_token_ids": [1]}, "does not generate"),
        ("/v1/classify", {"input": "Hi"}, "is an embedding model"),
        ("/classify", {"text": "Hi"}, "is an embedding model"),
        ("/v1/rerank", {"query": "a", "documents": ["b"]}, "is an embedding model"),
        ("/v1/embeddings", {"input": []}, "must hold 1 to"),
        ("/v1/embeddings", {"input": [[101], []]}, "Input 1 is empty"),
        ("/v1/embeddings", {"input": ["a", 1]}, "only texts"),
        ("/v1/embeddings", {"input": [[101]] * 70 + [[30522]]}, "outside the vocabulary"),
        ("/v1/embeddings", {"input": "a", "dimensions": 385}, "from 1 to 384"),
        ("/v1/embeddings", {"input": "a", "dimensions": 0}, "from 1 to 384"),
        ("/v1/embeddings", {"input": "a", "prompt_name": "query"}, "no prompt named"),
        ("/encode", {}, "exactly one"),
    ],
)
def test_a_request_that_does_not_suit_the_model_says_so(minilm, route, body, words):
    reply = minilm.post(route, json=body)
    assert reply.status_code == 400
    assert words in reply.json()["error"]["message"]


def test_the_server_describes_an_encoder(minilm):
    assert minilm.get("/health_generate").status_code == 200
    assert minilm.get("/model_info").json()["is_generation"] is False
    assert minilm.get("/server_info").json()["is_embedding"] is True
    assert minilm.get("/v1/models").json()["data"][0]["max_model_len"] == 256


def test_an_abort_ends_a_whole_call_and_harms_no_later_one(minilm):
    before = embed(minilm, "cat")
    with ThreadPoolExecutor(1) as thread:
        call = thread.submit(minilm.post, "/v1/embeddings", json={"input": [[101] * 256] * 2000})
        while not call.done():
            minilm.post("/abort_request", json={"abort_all": True})
    assert call.result().status_code == 409
    assert embed(minilm, "cat") == before
