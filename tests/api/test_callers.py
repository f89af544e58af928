"""A server with named keys."""

import contextlib
import json
import time

import grpc
import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.api.grpc.clients import connect
from tests.api.helpers import COUNT, generate, post, refusal
from tests.support import start_server, wait_until
from tokenloom._api.access import Access
from tokenloom._cli.api_keys import read_api_keys
from tokenloom._frontend import callers
from tokenloom._frontend.callers import Caller, OverLimit, admit_call, calling
from tokenloom._protocol.errors import RequestError, StartupError

KEYS = """
ann: ann-secret
bob: bob-secret
narrow: {key: narrow-secret, max_concurrent_requests: 1}
slow:
  key: slow-secret
  tokens-per-minute: 2
counted: counted-secret
"""
ENDLESS = {"max_new_tokens": 8000, "ignore_eos": True}


@pytest.fixture(scope="module")
def keyed(tmp_path_factory):
    (path := tmp_path_factory.mktemp("keys") / "keys.yaml").write_text(KEYS)
    flags = ("--api-keys", path, "--admin-api-key", "admin-secret", "--grpc-port", 0, "--threads", 1)
    with start_server(*flags, "--max-running-requests", 4) as server:
        yield server
        assert "Traceback" not in server.log() and "secret" not in server.log()


@pytest.fixture(scope="module")
def user(keyed):
    with contextlib.ExitStack() as clients:
        yield lambda name: clients.enter_context(
            httpx.Client(base_url=keyed.url, headers={"authorization": f"Bearer {name}-secret"}, timeout=120)
        )


@contextlib.contextmanager
def streaming(http, n=1, **fields):
    """A reply that has begun, and that goes on until it is aborted."""
    body = {"text": COUNT, "sampling_params": ENDLESS | {"n": n}, "stream": True, **fields}
    with http.stream("POST", "/generate", json=body) as response:
        assert response.status_code == 200
        lines = (line for line in response.iter_lines() if line.startswith("data: {"))
        next(lines)
        yield lines


def ending(lines):
    return json.loads(list(lines)[-1].removeprefix("data: "))["meta_info"]["finish_reason"]["type"]


def unfinished(http):
    return http.get("/v1/loads").json()["num_unhandled_reqs"]


def test_a_key_comes_in_either_header_and_opens_no_admin_route(keyed, user):
    def status(**headers):
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        return httpx.get(f"{keyed.url}/v1/models", headers=named, timeout=120).status_code

    assert [status(), status(x_api_key="ann"), status(authorization="ann-secret")] == [401] * 3
    assert status(x_api_key="ann-secret") == status(x_api_key="bob-secret", authorization="Bearer x") == 200
    assert status(x_api_key="x", authorization="Bearer admin-secret", origin="http://a.test") == 200
    assert "admin key" in refusal(user("ann").post("/pause_generation"), 401)
    assert "secret" not in user("ann").get("/server_info").text
    with pytest.raises(RequestError, match="--admin-api-key"):
        Access(None, None, "127.0.0.1", {"key": Caller("ann")}).check("Bearer key", admin=True)


def test_cached_tokens_show_nothing_of_another_keys_prompt(keyed, user):
    def cached(name, **fields):
        return generate(user(name), {"max_new_tokens": 1}, text="My PIN is 4821.", **fields)["meta_info"][
            "cached_tokens"
        ]

    assert [cached("ann"), cached("bob"), cached("admin")] == [0, 0, 0]
    assert cached("ann") > 0
    assert [cached("bob", cache_salt=salt) for salt in ("ann", "3:ann:")] == [0, 0]
    with connect(keyed, "narrow-secret") as rpc:
        sampling = {"max_new_tokens": 1}
        replies = [
            list(rpc.runtime.TextGenerate(text="My PIN is 4821.", sampling_params=sampling)) for _ in "12"
        ]
    assert [int(reply[-1].meta_info["cached_tokens"]) > 0 for reply in replies] == [False, True]


def test_a_key_aborts_only_its_own_requests_and_the_admin_all(user):
    ann, bob = user("ann"), user("bob")
    with streaming(ann, rid="same") as hers:
        for abort in ({"rid": "same"}, {"abort_all": True}):
            with streaming(bob, rid="same") as his:
                bob.post("/abort_request", json=abort).raise_for_status()
                assert ending(his) == "abort" and unfinished(ann) == 1
        user("admin").post("/abort_request", json={"abort_all": True}).raise_for_status()
        assert ending(hers) == "abort"


def test_sessions_and_stored_responses_are_each_keys_own(user):
    ann, bob = user("ann"), user("bob")
    post(ann, "/open_session", session_id="talk")
    assert bob.post("/generate", json={"text": "a", "session_params": {"id": "talk"}}).is_client_error
    bob.post("/close_session", json={"session_id": "talk"})
    generate(ann, {"max_new_tokens": 1}, text="a", session_params={"id": "talk"})
    assert post(bob, "/open_session", session_id="talk") == "talk"

    id = post(ann, "/v1/responses", input="Hi", max_output_tokens=1)["id"]
    assert bob.get(f"/v1/responses/{id}").status_code == bob.delete(f"/v1/responses/{id}").status_code == 404
    assert bob.post("/v1/responses", json={"input": "Hi", "previous_response_id": id}).is_client_error
    assert ann.get(f"/v1/responses/{id}").status_code == 200


def test_concurrent_requests_are_limited_over_both_transports(keyed, user):
    narrow = user("narrow")
    with streaming(narrow) as lines, connect(keyed, "narrow-secret") as rpc:
        assert "max_concurrent_requests is 1" in refusal(narrow.post("/generate", json={"text": "a"}), 429)
        with pytest.raises(grpc.RpcError) as refused:
            list(rpc.runtime.TextGenerate(text="a"))
        assert refused.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        generate(user("bob"), {"max_new_tokens": 1}, text="a")
        narrow.post("/abort_request", json={"abort_all": True}).raise_for_status()
        assert ending(lines) == "abort"
    with streaming(narrow):
        pass  # a client that leaves gives its place back too
    short = {"text": "a", "sampling_params": {"max_new_tokens": 1}}
    wait_until(lambda: narrow.post("/generate", json=short).is_success, "the key has a place again")


def test_a_key_that_has_used_its_tokens_is_told_how_long_to_wait(user):
    began = time.monotonic()
    generate(user("slow"), {"max_new_tokens": 6, "ignore_eos": True}, input_ids=[5, 6, 7, 8])
    refused = user("slow").post("/generate", json={"text": "a"})
    assert "tokens_per_minute is 2" in refusal(refused, 429)
    assert 240 - (time.monotonic() - began) <= int(refused.headers["retry-after"]) <= 240


def test_tokens_come_back_at_the_keys_rate_and_are_not_saved_up(monkeypatch):
    now = 1000.0
    monkeypatch.setattr(callers, "monotonic", lambda: now)
    caller, served = Caller("ann", tokens_per_minute=600), 0
    for _ in range(6000):
        now += 0.1
        with contextlib.suppress(OverLimit), calling(caller):
            assert admit_call() == admit_call()
            caller.spend(50)
            served += 50
    assert abs(served - 11 * 600) <= 50 and caller.open_calls == 0


def test_a_flood_that_holds_every_place_gives_one_up(user):
    with streaming(user("ann"), n=64):
        assert len(generate(user("bob"), {"max_new_tokens": 2}, text=COUNT)["output_ids"]) == 2
        assert unfinished(user("bob")) == 64


def test_metrics_count_by_name(keyed, user):
    for _ in range(2):
        generate(user("counted"), {"max_new_tokens": 3, "ignore_eos": True}, input_ids=[5, 6, 7, 8])
    text = httpx.get(f"{keyed.url}/metrics", timeout=120).text
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    assert {one.name: one.value for one in samples if one.labels.get("key") == "counted"} == {
        "tokenloom:key_requests_total": 2,
        "tokenloom:key_prompt_tokens_total": 8,
        "tokenloom:key_cached_tokens_total": 3,
        "tokenloom:key_generation_tokens_total": 6,
        "tokenloom:key_refused_calls_total": 0,
        "tokenloom:key_open_calls": 0,
    }
    assert "secret" not in text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("keys", "ann: 0123\nbób:\n  key: b\n  tokens_per_minute: 5\n"),
        ("keys.json", '{"ann": "0123",\n"bób": {"key": "b", "tokens_per_minute": 5}}'),
        ("keys.toml", 'ann = "0123"\n["bób"]\nkey = "b"\ntokens_per_minute = 5\n'),
    ],
)
def test_the_file_is_read_as_people_save_it(tmp_path, name, text, encoding):
    (tmp_path / name).write_text(text, encoding, newline="\r\n")
    found = read_api_keys(str(tmp_path / name))
    assert {key: (one.name, one.tokens_per_minute) for key, one in found.items()} == {
        "0123": ("ann", None),
        "b": ("bób", 5),
    }


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("# nobody yet", "holds no key"),
        ("- secret", "must map"),
        ("ann:", "'ann' needs a key"),
        ("ann: secret\nann: other", "name that is taken"),
        ("ann: secret\nbob: secret", "'bob' has the same key"),
        ("ann: admin-secret", "'ann' has the same key"),
        ("ann: {key: secret, tpm: 5}", "'tpm', which is none of"),
        ("ann: {key: secret, tokens_per_minute: 0}", "at least 1 for tokens_per_minute"),
    ],
)
def test_a_bad_file_is_refused_without_showing_a_key(tmp_path, text, cause):
    (path := tmp_path / "keys.yaml").write_text(text)
    with pytest.raises(StartupError, match=cause) as refused:
        read_api_keys(str(path), (None, "admin-secret"))
    assert "secret" not in str(refused.value).replace(str(path), "")
