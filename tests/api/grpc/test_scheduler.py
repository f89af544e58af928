import hashlib
import io
import json
import zipfile

import pytest

from tests.api.grpc.clients import failure
from tests.support import MODEL_ID, wait_until
from tokenloom._checkpoints.tokenizer import Tokenizer
from tokenloom._frontend.replies.detokenizer import ReasoningTokenCounter

ENDLESS = {"ignore_eos": True}


def generate(rpc, prompt, sampling, **fields):
    fields = {"logprob_start_len": -1} | fields
    return rpc.scheduler.Generate(tokenized={"input_ids": prompt}, sampling_params=sampling, **fields)


def rows(top_logprobs):
    return [list(zip(row.values, row.token_ids, strict=True)) for row in top_logprobs]


def http_rows(triples):
    return [[(logprob, token) for logprob, token, _ in row or ()] for row in triples]


def test_a_whole_reply_has_the_bits_of_http(rpc, prompt):
    sampling = {"max_new_tokens": 5, "temperature": 0, "frequency_penalty": 0.3, "logit_bias": {"28": -0.7}}
    options = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 2}
    options |= {"token_ids_logprob": [5, 9], "return_hidden_states": True}
    expected = rpc.post("/generate", input_ids=prompt, sampling_params=sampling, **options)
    (reply,) = generate(rpc, prompt, sampling, request_id="mine", **options)
    whole, meta = reply.complete, expected["meta_info"]
    assert (reply.request_id, whole.finish_reason, whole.output_ids) == (
        "mine",
        "length",
        expected["output_ids"],
    )
    assert (whole.prompt_tokens, whole.completion_tokens) == (len(prompt), 5)
    assert whole.output_logprobs.token_logprobs == [entry[0] for entry in meta["output_token_logprobs"]]
    assert rows(whole.output_logprobs.top_logprobs) == http_rows(meta["output_top_logprobs"])
    assert rows(whole.output_logprobs.token_ids_logprobs) == http_rows(meta["output_token_ids_logprobs"])
    assert rows(whole.input_logprobs.top_logprobs) == http_rows(meta["input_top_logprobs"])
    scored = [one.value if one.HasField("value") else None for one in whole.input_logprobs.token_logprobs]
    assert scored == [entry[0] for entry in meta["input_token_logprobs"]] and scored[0] is None
    prompt_states, *reply_states = meta["hidden_states"]
    assert [row.values for row in whole.all_hidden_states] == prompt_states + reply_states

    (scores,) = generate(rpc, prompt, {"max_new_tokens": 0}, return_logprob=True, token_ids_logprob=[5, 9])
    assert (scores.complete.output_ids, scores.complete.completion_tokens) == ([], 0)
    assert (
        rows(scores.complete.output_logprobs.token_ids_logprobs)
        == http_rows(meta["output_token_ids_logprobs"])[:1]
    )


def test_reasoning_is_counted_only_on_request(rpc, prompt):
    for stream in (False, True):
        for wanted, count in [(True, 3), (False, 0)]:
            *_, last = generate(rpc, prompt, {"max_new_tokens": 3}, require_reasoning=wanted, stream=stream)
            assert last.complete.reasoning_tokens == count


def test_a_thought_ends_with_the_token_that_completes_its_closer(model_dir):
    tokenizer = Tokenizer(model_dir)
    thinking, answer = tokenizer.encode("Well, </thin ice.\n</think>"), tokenizer.encode(" Yes.</think>")
    thought = ReasoningTokenCounter(tokenizer, "</think>")
    counts = [thought.add([token]) for token in thinking + answer]
    assert counts == [*range(1, len(thinking) + 1), *[len(thinking)] * len(answer)]


def test_samples_share_one_stream_and_chunks_hold_every_token(rpc, prompt):
    sampling = {"max_new_tokens": 6, "temperature": 1.5, "n": 3} | ENDLESS
    tokens, logprobs, ended = {0: [], 1: [], 2: []}, {0: [], 1: [], 2: []}, []
    for reply in generate(rpc, prompt, sampling, stream=True, return_logprob=True, request_id="seed=1"):
        if reply.HasField("chunk"):
            index = reply.chunk.index
            tokens[index] += reply.chunk.token_ids
            logprobs[index] += reply.chunk.output_logprobs.token_logprobs
            assert reply.chunk.completion_tokens == len(tokens[index])
        else:
            ended.append(index := reply.complete.index)
            assert reply.complete.output_ids == tokens[index] and len(tokens[index]) == 6
            assert reply.complete.output_logprobs.token_logprobs == logprobs[index]
    assert sorted(ended) == [0, 1, 2] and len({tuple(ids) for ids in tokens.values()}) > 1


def test_a_stop_says_what_matched(rpc, prompt):
    (by_text,) = generate(rpc, prompt, {"stop": ["7,"]})
    assert (by_text.complete.finish_reason, by_text.complete.matched_stop_str) == ("stop", "7,")
    comma = prompt[-1]
    (by_token,) = generate(rpc, prompt, {"stop_token_ids": [comma]})
    assert by_token.complete.matched_token_id == by_token.complete.output_ids[-1] == comma


def test_what_routers_add_is_accepted(rpc, prompt):
    added = {
        "timestamp": {"seconds": 1},
        "log_metrics": True,
        "data_parallel_rank": 0,
        "require_reasoning": True,
    }
    (plain,) = generate(rpc, prompt, {"max_new_tokens": 2})
    (routed,) = generate(rpc, prompt, {"max_new_tokens": 2, "spaces_between_special_tokens": True}, **added)
    assert routed.complete.output_ids == plain.complete.output_ids


@pytest.mark.parametrize(
    ("sampling", "fields", "named"),
    [
        ({"structural_tag": "{}"}, {}, "structural_tag"),
        ({"stream_interval": 4}, {}, "stream_interval"),
        ({"temperature": float("nan")}, {}, "temperature"),
        ({"top_p": 3.4028234e38}, {}, "top_p"),
        ({"logit_bias": {"word": 1}}, {}, "logit_bias"),
        ({"n": 2**32 - 1}, {}, "n must"),
        ({"regex": "a"}, {"require_reasoning": True}, "require_reasoning"),
        ({}, {"mm_inputs": {"pixel_values": {"dtype": "float32"}}}, "pixel_values"),
        ({}, {"mm_inputs": {"audio_urls": ["a"]}}, "audio_urls"),
        ({}, {"custom_logit_processor": "é" * 5000}, "logit processor"),
        ({}, {"input_embeds": [1.0]}, "input_embeds"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(rpc, prompt, sampling, fields, named):
    code, details = failure(lambda: generate(rpc, prompt, sampling, **fields))
    assert code == "INVALID_ARGUMENT" and named in details


def test_abort_ends_every_sample_with_a_normal_reply(rpc, prompt):
    stream = generate(rpc, prompt, {"n": 2} | ENDLESS, stream=True, request_id="doomed")
    next(stream)
    assert rpc.scheduler.Abort(request_id="doomed", reason="enough").success
    assert [reply.complete.finish_reason for reply in stream if reply.HasField("complete")] == ["abort"] * 2


@pytest.mark.parametrize("stream", [False, True])
def test_a_cancelled_call_aborts_its_request(rpc, prompt, stream):
    call = generate(rpc, prompt, ENDLESS, stream=stream)
    wait_until(lambda: rpc.running() == 1, "it runs")
    assert rpc.scheduler.GetServerInfo().active_requests == 1
    assert not rpc.scheduler.FlushCache().success
    call.cancel()
    wait_until(lambda: rpc.running() == 0, "it is aborted", seconds=10)
    assert rpc.scheduler.FlushCache(timeout_s=0.5).success


def test_the_router_learns_the_model_and_the_server(rpc, model_dir):
    assert rpc.scheduler.HealthCheck().healthy
    model, config = rpc.scheduler.GetModelInfo(), json.loads((model_dir / "config.json").read_text())
    assert (model.served_model_name, model.is_generation, model.weight_version) == (MODEL_ID, True, "default")
    assert (model.vocab_size, model.architectures) == (config["vocab_size"], config["architectures"])
    assert (model.eos_token_ids, model.bos_token_id) == ([config["eos_token_id"]], config["bos_token_id"])
    assert json.loads(model.default_sampling_params_json)["temperature"] == 1
    settings = rpc.scheduler.GetServerInfo().server_args
    assert (settings["tp_size"], settings["context_length"]) == (1, config["max_position_embeddings"])


def test_loads_come_by_section(rpc):
    everything = rpc.scheduler.GetLoads()
    assert everything.dp_rank_count == 1 and everything.loads[0].memory.weight_gb > 0.1
    (core,) = rpc.scheduler.GetLoads(include=["core", "queues"], dp_rank=0).loads
    assert core.max_running_requests == 256 and core.HasField("queues") and not core.HasField("memory")
    assert rpc.scheduler.GetLoads(include=["memory"]).loads[0].max_running_requests == 256
    code, details = failure(rpc.scheduler.GetLoads, include=["weather"])
    assert code == "INVALID_ARGUMENT" and "weather" in details


def test_the_tokenizer_comes_as_a_zip_with_its_digest(rpc, model_dir):
    *earlier, last = chunks = list(rpc.scheduler.GetTokenizer())
    data = b"".join(chunk.data for chunk in chunks)
    assert last.sha256 == hashlib.sha256(data).hexdigest() and {chunk.sha256 for chunk in earlier} == {""}
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        for name in ("tokenizer.json", "tokenizer_config.json", "config.json"):
            assert archive.read(name) == (model_dir / name).read_bytes()
