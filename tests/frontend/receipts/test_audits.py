"""Receipts pass on any layout, and each kind of change to a reply is named."""

import base64
import copy
import dataclasses
import io
import json
import shutil
from pathlib import Path

import httpx
import pytest

from tests.cli.helpers import tokenloom
from tests.frontend.receipts import gguf_model
from tests.frontend.receipts.conftest import PARSERS
from tests.release import checkpoints
from tests.release.replies import LONG, PRECISIONS, SAMPLING, SHORT, open_engine, picture
from tests.support import start_server
from tokenloom import RequestError

RECORDED = Path(__file__).with_name("receipts-1.json")  # never regenerated: a failure is the product's
RECORDED_PRECISIONS = PRECISIONS | {"int8 KV": ("BF16", {"kv_cache_dtype": "int8"})}
WANTED = {"return_receipt": True, "max_new_tokens": 24, "temperature": 1.2, "seed": 3}
HELLO = [{"role": "user", "content": "Hello"}]
PARAMETERS = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "lamp", "parameters": PARAMETERS | {"additionalProperties": False}},
    }
]
THINKING = {"chat_template_kwargs": {"think": True}, "thinking_budget": 5}


def varied_replies(engine, **shared):
    cases = [
        *SAMPLING.values(),
        {"temperature": 0},
        {"seed": -5, "input_ids": LONG, "max_new_tokens": 150, "ignore_eos": True},
        {"regex": "[ab]{30}", "stop": "bab"},
        {"stop_token_ids": list(range(6, 60)), "no_stop_trim": True},
        {"max_new_tokens": 0},
    ]
    return engine.generate([{"input_ids": SHORT} | case for case in cases], **WANTED | shared)


def faults(verdicts):
    return [verdict for verdict in verdicts if not verdict.passed]


def test_receipts_pass_on_another_layout(engine, llama, adapter, tmp_path, monkeypatch):
    replies = varied_replies(engine) + varied_replies(engine, lora_path="tuned")
    replies += engine.chat(HELLO, **WANTED, **THINKING)
    replies += engine.chat(HELLO, **WANTED | {"max_new_tokens": 90}, tools=TOOLS, tool_choice="required")
    assert replies[-2].reasoning and replies[-1].tool_calls and replies[0].logprobs is None
    assert {reply.finish_reason for reply in replies} >= {"stop", "length"}
    assert len({reply.system_fingerprint for reply in replies}) == 2

    monkeypatch.setenv("TOKENLOOM_ISA", "scalar")
    layout = {"tp_size": 2, "threads": 2, "chunked_prefill_size": 157, "speculative_algorithm": "NONE"}
    adapters = {"renamed": str(shutil.copytree(adapter, tmp_path / "adapter"))}
    with open_engine(
        shutil.copytree(llama, tmp_path / "copy"), lora_paths=adapters, **layout, **PARSERS
    ) as other:
        verdicts = other.audit(replies)
    assert len(verdicts) == len(replies) and not faults(verdicts)


def test_a_hybrid_models_receipts_pass_without_its_drafts(llama, tmp_path):
    from tests.models import recent  # imports torch

    recent.save(tmp_path, "qwen3_5")
    for file in llama.glob("tokenizer*"):
        shutil.copy(file, tmp_path)
    with open_engine(tmp_path) as engine:
        replies = varied_replies(engine)
        assert not faults(engine.audit(replies))  # from snapshots in the cache
    with open_engine(tmp_path, speculative_algorithm="NONE", chunked_prefill_size=16) as other:
        assert not faults(other.audit(replies))


def test_each_change_is_named(engine):
    [reply] = engine.generate(SHORT, **WANTED, ignore_eos=True, return_logprob=True, frequency_penalty=0.5)
    tokens = reply.token_ids

    def found(**changes):
        [verdict] = engine.audit(reply.receipt | changes)
        return verdict.differs, verdict.position

    assert found() == (None, None)
    for position in 0, 11, 23:
        for wrong in (tokens[position] + 1) % checkpoints.VOCAB, 10**6:
            assert found(token_ids=[*tokens[:position], wrong, *tokens[position + 1 :]]) == (
                "token",
                position,
            )
    assert found(token_ids=[*tokens, 7]) == ("token", 24)
    assert found(token_ids=tokens[:9]) == ("ending", 9)
    assert found(seed=4)[0] == found(sample_index=1)[0] == "token"
    assert found(prompt_ids=SHORT[1:])[0] in ("token", "logprobs")
    assert found(logprobs_sha256="0" * 64)[0] == "logprobs"
    assert found(fingerprint="fp_0")[0] == found(adapter="0" * 32, fingerprint="fp_1")[0] == "fingerprint"
    assert found(adapter="0" * 32)[0] == "fingerprint"  # the base model's reply, passed off as an adapter's

    changed = {
        "text": {"text": reply.text + "!"},
        "token": {"token_ids": tokens[:-1]},
        "receipt": {"seed": 4},
        "logprobs": {"logprobs": reply.logprobs[::-1]},
        "fingerprint": {"system_fingerprint": "fp_0"},
    }
    verdicts = engine.audit(dataclasses.replace(reply, **change) for change in changed.values())
    assert [verdict.differs for verdict in verdicts] == list(changed)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 2}, "version 2"),
        ({"seed": "x"}, "damaged"),
        ({"sample_index": -1}, "damaged"),
        ({"finish_reason": "\ud800"}, "damaged"),
        ({"prompt_ids": [10**6]}, "vocabulary"),
        ({"token_ids": [7] * 600}, "context"),
        ({"images": [{"sha256": "ab"}]}, "not among the images"),
        ({"sampling": {"temperature": -1}}, "temperature"),
        ({"sampling": {"novelty": 1}}, "novelty"),
        ({"sampling": {"logit_processor": "mine"}}, "mine"),
    ],
)
def test_what_cannot_be_checked_is_refused(engine, change, cause):
    receipt = engine.generate(SHORT, **WANTED)[0].receipt
    if "sampling" in change:
        change = {"settings": receipt["settings"] | change}
    with pytest.raises(RequestError, match=cause):
        engine.audit(receipt | change)


def test_numbers_and_markers_that_no_request_could_have_reach_no_worker(engine):
    receipt = engine.chat(HELLO, **WANTED, **THINKING)[0].receipt
    settings, huge = receipt["settings"], 10**30

    def audit(**changes):
        sampling = settings["sampling"] | changes
        return engine.audit(receipt | {"settings": settings | {"sampling": sampling, "max_new_tokens": huge}})

    thinking = settings["sampling"]["thinking"]
    for change in {"top_k": huge}, {"min_new_tokens": huge}, {"thinking": thinking | {"tokens": huge}}:
        assert audit(**change)[0].differs in ("token", "ending")
    for marker in b" ", b"x" * 100_000:
        with pytest.raises(RequestError, match="damaged"):
            audit(thinking=thinking | {"closer": base64.b64encode(marker).decode()})
    assert engine.audit(receipt)[0].passed


@pytest.mark.parametrize("precision", RECORDED_PRECISIONS)
def test_recorded_receipts_pass(precision, tmp_path):
    recorded = json.loads(RECORDED.read_text())
    dtype, settings = RECORDED_PRECISIONS[precision]
    with open_engine(checkpoints.save(tmp_path / "llama", "llama", dtype), **settings) as engine:
        assert not faults(engine.audit(recorded.pop(precision)))
        others = [receipt for receipts in recorded.values() for receipt in receipts]
        assert {verdict.differs for verdict in engine.audit(others)} == {"fingerprint"}


def test_recorded_receipts_of_gguf_types_pass(llama, tmp_path):
    with open_engine(gguf_model.save(tmp_path / "model.gguf"), tokenizer_path=str(llama)) as engine:
        assert not faults(engine.audit(json.loads(RECORDED.read_text())["gguf"]))


def test_int4_passed_off_as_int8_fails(llama):
    with open_engine(llama, quantization="int4") as int4, open_engine(llama, quantization="int8") as int8:
        claimed = {"fingerprint": int8.generate(SHORT)[0].system_fingerprint}
        replies = int4.generate([SHORT, LONG], **WANTED | {"temperature": 0, "max_new_tokens": 1})
        verdicts = int8.audit([reply.receipt | claimed for reply in replies])
    assert all(verdict.differs in ("token", "logprobs") for verdict in verdicts)


def test_images_are_found_by_their_digests(tmp_path):
    picture().save(file := tmp_path / "picture.png")
    picture().rotate(90).save(other := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(other.getvalue()).decode()
    (tmp_path / "requests.jsonl").write_text(json.dumps({"image_data": url}))
    with open_engine(checkpoints.save(tmp_path / "model", "idefics3")) as engine:
        prompts = [
            {"text": "See <image>.", "image_data": each} for each in (file.read_bytes(), url, picture())
        ]
        replies = engine.generate(prompts, **WANTED)
        assert not faults(engine.audit(replies, images=[tmp_path, picture()]))
        swapped = replies[0].receipt | {"images": replies[1].receipt["images"]}
        assert faults(engine.audit(swapped, images=url))


def test_a_reply_that_spans_an_update_says_so(llama, tmp_path):
    with open_engine(llama) as engine:
        pieces = engine.stream(SHORT, **WANTED | {"max_new_tokens": 500, "ignore_eos": True})
        first = next(pieces)
        engine.pause_generation("in_place")
        engine.update_weights_from_disk(checkpoints.save(tmp_path / "other", "llama", "F16"))
        engine.continue_generation()
        *_, last = pieces
        [verdict] = engine.audit(last.receipt)
    spans_it = len(last.weight_versions) == 2  # or else it had ended before the pause
    assert (last.system_fingerprint != first.system_fingerprint) == spans_it
    assert verdict.differs == "fingerprint" and ("during the reply" in verdict.message) == spans_it


def replace_texts(value):
    """Adds a letter to every text that a reply shows."""
    for name, each in value.items() if isinstance(value, dict) else enumerate(value):
        if name in ("text", "content", "response") and isinstance(each, str):
            value[name] += "x"
        elif name != "receipt" and isinstance(each, dict | list):
            replace_texts(each)
    return value


def test_the_command_reads_every_kind_of_saved_reply(llama, engine, tmp_path):
    wanted = {"model": "default", "return_receipt": True}
    chat = wanted | {"messages": HELLO, "max_tokens": 20}
    requests = [
        ("/generate", wanted | {"text": ["a", "b"], "return_logprob": True}),
        ("/v1/completions", wanted | {"prompt": "Hi", "echo": True, "logprobs": 1, "n": 2}),
        ("/v1/chat/completions", chat | THINKING | {"logprobs": True, "temperature": 0.7}),
        ("/v1/messages", chat),
        ("/v1/responses", wanted | {"input": "Hi", "max_output_tokens": 20}),
        ("/api/chat", wanted | {"messages": HELLO, "stream": False, "options": {"num_predict": 20}}),
        ("/api/generate", wanted | {"prompt": "Hi", "stream": False, "options": {"num_predict": 20}}),
    ]
    flags = (
        "--threads",
        1,
        "--max-total-tokens",
        2048,
        "--tool-call-parser",
        "hermes",
        "--reasoning-parser",
        "qwen3",
    )
    with (
        start_server("--tempered-logprobs", *flags, model=llama) as server,
        httpx.Client(base_url=server.url) as http,
    ):
        answers = [http.post(path, json=body).raise_for_status().json() for path, body in requests]
        forced = chat | {"tools": TOOLS, "tool_choice": "required", "max_tokens": 90}
        called = http.post("/v1/chat/completions", json=forced).raise_for_status().json()
        assert http.get("/model_info").json()["system_fingerprint"] == called["system_fingerprint"]
    changed = [replace_texts(copy.deepcopy(answer)) for answer in answers] + [copy.deepcopy(called)]
    changed[-1]["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"] = '{"on": 1.5}'
    assert {verdict.differs for verdict in engine.audit(changed)} == {"text"}

    source, saved = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text(json.dumps(chat) + "\nbad\n")
    assert tokenloom("batch", llama, source, "-o", saved, *flags).returncode == 3
    good = saved.read_text() + "".join(json.dumps(answer) + "\n" for answer in [*answers, called])
    for extra, code, said in (
        ("", 0, "11 of 11 replies are this model's"),
        ('{"choices": [{"text": "a"}]}', 1, "Line 11, reply 0, cannot be checked: The reply has no receipt"),
        (json.dumps(changed[2]), 3, "Line 11, reply 0, differs: From character"),
    ):
        saved.write_text(good + extra, "utf-8-sig", newline="\r\n")
        result = tokenloom("audit", llama, saved, *flags)
        assert (result.returncode, said in result.stdout) == (code, True), result.stdout + result.stderr
