"""An answer that is sent as it is made says what the small answers of its parts say."""

from tests.api.helpers import events, generate, post, strict_json

GREEDY = {"temperature": 0, "max_new_tokens": 3}
WIDE = {
    "text": "One two",
    "return_logprob": True,
    "logprob_start_len": 0,
    "top_logprobs_num": 128,
    "token_ids_logprob": list(range(1024)),
    "return_hidden_states": True,
}


def numbers(result):
    meta = result["meta_info"]
    return {name: value for name, value in meta.items() if name.endswith(("logprobs", "states"))}


def test_logprobs_and_hidden_states_are_the_same_whole_in_pieces_and_streamed(http):
    body = {**WIDE, "sampling_params": GREEDY | {"n": 6}}
    small, large = (
        http.post("/generate", json=body | {"sampling_params": GREEDY}),
        http.post("/generate", json=body),
    )
    assert "content-length" in small.headers and "content-length" not in large.headers
    expected = numbers(small.json())
    assert len(expected) == 7 and len(expected["output_token_ids_logprobs"][2]) == 1024
    assert list(map(numbers, strict_json(large.text))) == [expected] * 6
    last = {event["index"]: event for event in events(http, "/generate", **body)}
    assert list(map(numbers, last.values())) == [expected] * 6


def test_a_long_text_comes_back_from_its_tokens(http):
    text = "some words \U0001f600 " * 10_000
    tokens = post(http, "/tokenize", prompt=[text, "a"])["tokens"]
    assert post(http, "/detokenize", tokens=tokens)["text"] == [text, "a"]


def test_samples_that_share_their_options_all_obey_them(http):
    options = {"n": 3, "logit_bias": {"1000": 100}, "stop_token_ids": list(range(1000, 49_000))}
    replies = generate(http, options | {"custom_params": {"unread": [[]] * 1000}}, text=["a", "b"])
    assert [reply["output_ids"] for reply in replies] == [[1000]] * 6
