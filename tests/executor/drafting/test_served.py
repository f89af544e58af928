"""Speculation as a client sees it."""

import json
from urllib.request import Request, urlopen

import openai

import tokenloom

VERSE = "The fox ran over the hill, and the dog ran after it. " * 3 + "The fox"


def call(server, path, body=None):
    data = None if body is None else json.dumps(body).encode()
    with urlopen(Request(server.url + path, data, {"Content-Type": "application/json"})) as response:
        return json.loads(response.read())


def test_counts_are_reported_for_a_request_in_total_and_in_the_log(start_server):
    with start_server() as server:
        body = {"text": VERSE, "sampling_params": {"temperature": 0, "max_new_tokens": 24}}
        meta = call(server, "/generate", body)["meta_info"]
        info = call(server, "/server_info")
        server.process.terminate()
        server.process.wait()
        log = server.log()
    steps, accepted = meta["spec_verify_ct"], meta["spec_num_correct_drafts"]
    assert accepted > 0 and 1 + steps + accepted == 24
    assert sum(meta["spec_correct_drafts_histogram"]) == steps
    assert meta["spec_accept_rate"] == accepted / meta["spec_num_proposed_drafts"]
    assert meta["spec_accept_length"] == 24 / steps
    assert info["speculative_algorithm"] == "NGRAM"
    assert info["internal_states"][0]["avg_spec_accept_length"] == 1 + accepted / steps
    assert f"{accepted} of {meta['spec_num_proposed_drafts']} drafted tokens accepted" in log


def test_a_stop_string_inside_an_accepted_run(model_dir):
    options = {
        "temperature": 0,
        "stop": "he do",
        "n": 2,
        "return_logprob": True,
        "return_hidden_states": True,
    }
    results = []
    for algorithm in ("NONE", "NGRAM"):
        with tokenloom.Engine(model_dir, speculative_algorithm=algorithm) as engine:
            results.append(engine.generate(VERSE, seed=0, rid="one", **options))
            predicted = engine.generate(
                VERSE, seed=0, rid="one", prediction=results[0][0].token_ids, **options
            )
            assert [each.token_ids for each in predicted] == [each.token_ids for each in results[0]]
            assert predicted[0].prediction.rejected == 0 and predicted[0].drafts.accepted > 0
    assert results[0] == results[1]
    assert results[0][0].matched == "he do"
    assert results[0][0].drafts is None and results[1][0].drafts.accepted > 0


def test_a_prediction_is_counted_on_every_route_and_changes_no_reply(server):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    chat = {"model": "default", "messages": [{"role": "user", "content": "Name some rivers."}]}
    chat |= {"max_tokens": 24, "temperature": 0}
    plain = client.chat.completions.create(**chat)
    text = plain.choices[0].message.content
    parts = [{"type": "text", "text": part} for part in (text[:20], text[20:], " Zebras zigzag.")]
    prediction = {"type": "content", "content": parts}
    whole = client.chat.completions.create(**chat, prediction=prediction)
    *_, last = client.chat.completions.create(
        **chat, prediction=prediction, stream=True, stream_options={"include_usage": True}
    )
    details = whole.usage.completion_tokens_details
    assert whole.choices[0].message.content == text
    assert details == last.usage.completion_tokens_details
    assert details.accepted_prediction_tokens >= plain.usage.completion_tokens - 1
    assert 0 < details.rejected_prediction_tokens < 10

    body = {"text": VERSE, "sampling_params": {"temperature": 0, "max_new_tokens": 24, "stop": "dog"}}
    tokens = call(server, "/generate", body)["output_ids"]
    meta = call(server, "/generate", body | {"prediction": [*tokens, *tokens]})["meta_info"]
    assert meta["accepted_prediction_tokens"] == meta["rejected_prediction_tokens"] == len(tokens)
