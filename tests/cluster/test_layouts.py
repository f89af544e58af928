"""One set of requests gets the same bits from a real model on every layout."""

import pytest

from tests.cluster.helpers import bits
from tests.frontend.control.helpers import load
from tests.support import download_model, wait_until
from tokenloom import Engine

STORY = " ".join(f"On day {day} the keeper counted {day * 7 % 23} ships." for day in range(24))
PERSON = '{"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}'
# Each fills a page, so that there is one to send or to store.
REQUESTS = [
    {"text": STORY, "temperature": 0},
    {"text": "Seeded. " + STORY[:110], "top_p": 0.9, "top_k": 50, "n": 2, "return_hidden_states": "last"},
    {"text": "one two three " * 12, "frequency_penalty": 1, "presence_penalty": 1, "repetition_penalty": 1.3},
    {"text": "As JSON, name the keeper. " + STORY[:100], "json_schema": PERSON},
    {"text": "four five six " * 15, "temperature": 0, "logprob_start_len": 35},  # gets drafts
]


def open_layout(**settings):
    common = {"threads": 1, "max_total_tokens": 2048, "chunked_prefill_size": 128}
    return Engine(download_model(), **common | settings)


def ask(engine):
    return engine.generate(REQUESTS, max_new_tokens=10, seed=5, return_logprob=True, top_logprobs_num=3)


@pytest.fixture(scope="module")
def expected():
    with open_layout() as engine:
        replies = ask(engine)
    assert all(len(reply.logprobs) == len(reply.token_ids) > 1 for reply in replies)
    return bits(replies)


def test_two_replicas(expected):
    with open_layout(dp_size=2) as engine:
        replies = ask(engine)
    assert bits(replies) == expected and {reply.dp_rank for reply in replies} == {0, 1}


def test_two_replicas_that_share_three_kv_heads(expected):
    with open_layout(tp_size=2) as engine:
        assert bits(ask(engine)) == expected


def test_split_prefill_and_decode(expected):
    with open_layout(disaggregation_mode="both") as engine:
        assert bits(ask(engine)) == expected
        moved = load(engine)["disaggregation"]
    assert moved["recomputed_reqs"] == 0 and moved["transferred_tokens"] > 256


def test_the_second_tier(expected, tmp_path):
    with open_layout(enable_hierarchical_cache=True, hicache_storage_dir=str(tmp_path)) as engine:
        ask(engine)
        wait_until(lambda: not load(engine)["hicache"]["storage_pending_tokens"], "the disk has caught up")
        engine.release_memory_occupation(["kv_cache"])  # which leaves only the disk
        engine.resume_memory_occupation()
        replies = ask(engine)
    assert bits(replies) == expected and replies[0].cached_tokens > 256
