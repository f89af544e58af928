"""Small clients for the HTTP tests."""

import json
import re
from typing import Any

import httpx

COUNT = "1, 2, 3, 4, 5,"
HI = [{"role": "user", "content": "Hi"}]


def strict_json(text: str) -> Any:
    def refuse(constant: str) -> None:
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def post(http: httpx.Client, path: str, **body: Any) -> Any:
    response = http.post(path, json=body)
    assert response.status_code == 200, response.text
    return strict_json(response.text)


def generate(http: httpx.Client, sampling: dict[str, Any] | None = None, **body: Any) -> Any:
    """Greedy and short, unless `sampling` says otherwise."""
    params = {"temperature": 0, "max_new_tokens": 6, **(sampling or {})}
    return post(http, "/generate", sampling_params=params, **body)


def events(http: httpx.Client, path: str, **body: Any) -> list[Any]:
    response = http.post(path, json={**body, "stream": True})
    assert (response.status_code, response.headers["content-type"]) == (200, "text/event-stream"), (
        response.text
    )
    *data, done, end = response.text.split("\n\n")
    assert (done, end) == ("data: [DONE]", "")
    return [strict_json(event.removeprefix("data: ")) for event in data]


def refusal(response: httpx.Response, status: int = 400) -> str:
    """The message of an error, after checking its shape."""
    assert (response.status_code, response.headers["content-type"]) == (status, "application/json"), (
        response.text
    )
    error = strict_json(response.text)["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert error["code"] in (status, "context_length_exceeded")
    return error["message"]


def forced(text: str) -> dict[str, str]:
    """The field that makes the model write exactly this text."""
    return {"regex": re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text)}


def is_drained(http: httpx.Client) -> bool:
    """The worker flushes its cache only when it holds no request."""
    return http.post("/flush_cache").status_code == 200
