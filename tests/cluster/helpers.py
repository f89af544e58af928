"""Requests whose replies depend on all that a resumed stream must keep, and ways to end workers."""

import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx

from tests.support import start_server, wait_until, worker_processes
from tokenloom import Engine

HOOKS = [f"{name}=tests.cluster.hooks:{name}" for name in ("trap", "echo", "dawdle")]
PROMPT = [(7 * index) % 250 + 3 for index in range(70)]

_LONG = {"max_new_tokens": 60, "ignore_eos": True}
_SAMPLING = [
    _LONG | {"temperature": 0},
    _LONG | {"top_p": 0.9, "top_k": 40, "n": 2},
    _LONG | {"frequency_penalty": 1.5, "presence_penalty": 1, "repetition_penalty": 1.4, "temperature": 0.3},
    {"max_new_tokens": 60, "min_new_tokens": 40, "logit_bias": {2: 100}},
    {"max_new_tokens": 90, "regex": "([a-f]{3}[0-9]{2}-){12}", "min_new_tokens": 20},
    {"max_new_tokens": 60, "json_schema": '{"type": "array", "items": {"type": "boolean"}, "minItems": 9}'},
]
_SCORED = {"return_logprob": True, "top_logprobs_num": 2}

VARIED = [
    *({"input_ids": PROMPT[index:], "sampling": each, **_SCORED} for index, each in enumerate(_SAMPLING)),
    {"input_ids": PROMPT, "sampling": _LONG},
    {"input_ids": PROMPT, "sampling": _LONG, "custom_logit_processor": "echo"},
    {"input_ids": PROMPT[9:], "sampling": _LONG | {"n": 2}, "logprob_start_len": 0, **_SCORED},
    {"input_ids": PROMPT[:9], "sampling": _LONG, "return_hidden_states": True},
    {
        "input_embeds": [[(row * column % 7 - 3) / 9 for column in range(128)] for row in range(5)],
        "sampling": _LONG,
    },
]


def as_prompt(case):
    """For `Engine`."""
    return (
        {name: value for name, value in case.items() if name != "sampling"} | case["sampling"] | {"seed": 5}
    )


def as_body(case):
    """For /generate."""
    body = {name: value for name, value in case.items() if name != "sampling"}
    return body | {"sampling_params": case["sampling"] | {"sampling_seed": 5}}


def bits(replies):
    return [
        (
            each.token_ids,
            each.text,
            each.finish_reason,
            each.logprobs,
            each.prompt_logprobs,
            each.hidden_states,
        )
        for each in replies
    ]


def streamed(http, case):
    """What each sample's stream adds up to, and how often the streams were moved or retracted."""
    replies, moves = {}, 0
    with http.stream("POST", "/generate", json=as_body(case) | {"stream": True}) as response:
        assert response.status_code == 200, response.read()
        for line in filter(None, response.iter_lines()):
            if line == "data: [DONE]":
                return replies, moves
            event = json.loads(line.removeprefix("data: "))
            assert "error" not in event, event
            meta, reply = event["meta_info"], replies.setdefault(event.get("index"), {"text": ""})
            reply["text"] += event["text"]
            for name, value in (meta | {"output_ids": event["output_ids"]}).items():
                if name.endswith(("logprobs", "hidden_states", "output_ids")):
                    reply.setdefault(name, []).extend(value)
            reply["finish"] = meta["finish_reason"]
            moves += meta["num_retractions"]
    raise AssertionError("the stream broke off")


@contextlib.contextmanager
def busy_clients(http, expected):
    """Sixteen clients stream until the block ends, and check each reply. Yields each one's moves."""
    done, moves = threading.Event(), [[] for _ in range(16)]

    def client(number):
        own = moves[number]
        while not done.is_set():
            number = (number + 1) % len(VARIED)
            replies, moved = streamed(http, VARIED[number])
            assert replies == expected[number]
            own.append(moved)

    with ThreadPoolExecutor(16) as pool:
        clients = [pool.submit(client, number) for number in range(16)]
        try:
            yield moves
        finally:
            done.set()
            for each in clients:
                each.result()


def trapped(log, by="kill", at=20, once=True, **options):
    """A prompt that ends its worker."""
    params = {"log": str(log), "by": by, "at": at, "once": once}
    own = {"input_ids": PROMPT[:5], "custom_logit_processor": "trap", "custom_params": params, "seed": 5}
    return own | _LONG | options


def braked(brake):
    """Options for a reply that is still under way, however late the test acts, until `brake` is unlinked."""
    brake.touch()
    return {"custom_logit_processor": "dawdle", "custom_params": {"brake": str(brake)}}


def strikes(log):
    return len(log.read_text().split()) if log.exists() else 0


def open_engine(folder, **settings):
    return Engine(folder, **{"threads": 1, "max_total_tokens": 32_768, "logit_processors": HOOKS} | settings)


@contextlib.contextmanager
def serving(folder, *flags, wait=True, hooks=True):
    """A server with the hooks, and a client of it."""
    flags = "--threads", 1, "--max-total-tokens", 32_768, *(["--logit-processors", *HOOKS] * hooks), *flags
    with (
        start_server("--incremental-streaming-output", *flags, model=folder, wait=wait) as server,
        httpx.Client(base_url=server.url, timeout=120) as http,
    ):
        yield server, http


def workers_of(server):
    return worker_processes(server.process.pid)


def wait_for_replicas(engine, count):
    wait_until(lambda: len(engine.get_loads()) == count, f"{count} replicas serve")
