"""schemathesis against the server's own description of itself."""

import contextlib
import json

import httpx
import pytest
import requests
import schemathesis
from schemathesis import GenerationMode

from tests.api.robustness.fuzzing import fuzz
from tests.support import start_server
from tokenloom._api.routes import ROUTES
from tokenloom._protocol.control import LIVE_SETTINGS

HI = [{"role": "user", "content": "Hi"}]
# A generated body nearly always fails on its first field, so each field is also tried on one of these.
VALID = {
    "/v1/completions": {"prompt": "Hi"},
    "/v1/chat/completions": {"messages": HI},
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": {"messages": HI},
    "/api/chat": {"messages": HI},
    "/api/generate": {"prompt": "Hi"},
    "/generate": {"text": "Hi"},
    "/tokenize": {"messages": HI},
    "/v1/score": {"query": "a", "items": ["b"], "label_token_ids": [5]},
}
UNDONE_BY = {
    "/pause_generation": "/continue_generation",
    "/release_memory_occupation": "/resume_memory_occupation",
    "/start_profile": "/stop_profile",
    "/begin_weight_update": "/end_weight_update",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzzed")


@pytest.fixture(scope="module")
def target(tiny_model, folder):
    """It reaches no hub, and as a text model with no peers it follows no URL."""
    with contextlib.ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(folder)
            patch.setenv("HF_HUB_OFFLINE", "1")
            for name in "HF_HOME", "HF_HUB_CACHE", "TMPDIR":
                patch.setenv(name, str(folder))
            flags = "--threads", 1, "--context-length", 48
            server = stack.enter_context(start_server(*flags, model=tiny_model))
        yield server


@pytest.fixture(scope="module")
def schema(target):
    return schemathesis.openapi.from_url(f"{target.url}/openapi.json")


def confined(body, folder):
    """Every path leads into `folder`, and no host is named."""
    if not isinstance(body, dict):
        return body
    body = {name: value for name, value in body.items() if not name.endswith(("_host", "_address"))}
    for name in body.keys() & {"model_path", "lora_path", "output_dir", "profile_id", "profile_prefix"}:
        if isinstance(body[name], str):
            leaf = body[name].replace("/", "_").replace(".", "_")
            body[name] = leaf if name.startswith("profile") else f"{folder}/{leaf}"
    return body


def variants(path, body):
    if path not in VALID or not isinstance(body, dict):
        return []
    changes = [{name: value} for name, value in body.items()]
    if isinstance(sampling := body.get("sampling_params"), dict):
        changes += [{"sampling_params": {name: value}} for name, value in sampling.items()]
    return [VALID[path] | change for change in changes]


@pytest.mark.parametrize("route", ROUTES, ids=lambda route: route.paths[0])
def test_no_generated_request_gets_a_server_error(target, schema, folder, route):
    path = route.paths[0].replace(":path", "")
    operation = schema[path]["POST" if "POST" in route.methods else route.methods[0]]
    cases = operation.as_strategy()
    if route.body_type.__struct_fields__ and not operation.path_parameters:
        cases |= operation.as_strategy(generation_mode=GenerationMode.NEGATIVE)

    @fuzz(25 if path in VALID else 6, cases)
    def check(case):
        case.body = confined(case.body, folder)
        response = case.call(session=session, timeout=120, allow_redirects=False)
        assert response.status_code < 500, (case.body, case.query, response.text, target.log()[-2000:])
        for body in variants(path, case.body):
            response = http.post(path, content=json.dumps(body))
            assert response.status_code < 500 and '"server_error"' not in response.text, (body, target.log())
        if path in UNDONE_BY:
            assert http.post(UNDONE_BY[path]).status_code < 500

    with requests.Session() as session, httpx.Client(base_url=target.url, timeout=120) as http:
        (settings,) = http.get("/get_internal_state").json()
        check()
        http.post(
            "/set_internal_state", json={"server_args": {name: settings[name] for name in LIVE_SETTINGS}}
        )
        assert http.get("/health_generate").status_code == 200
