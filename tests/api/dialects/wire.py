"""Reads the dialects' streams strictly."""

from tests.api.helpers import strict_json

KEYS = {"ann": "key-of-ann", "bob": "key-of-bob"}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "The weather now.", "parameters": CITY}


def named_events(api, path, **body):
    response = api.post(path, json={**body, "stream": True})
    assert (response.status_code, response.headers["content-type"]) == (200, "text/event-stream"), (
        response.text
    )
    *blocks, end = response.text.split("\n\n")
    assert end == ""
    found = []
    for block in blocks:
        name, data = block.split("\n")
        found.append(strict_json(data.removeprefix("data: ")))
        assert name == f"event: {found[-1]['type']}"
    return found


def lines(api, path, **body):
    response = api.post(path, json=body)
    assert (response.status_code, response.headers["content-type"]) == (200, "application/x-ndjson"), (
        response.text
    )
    return [strict_json(line) for line in response.text.removesuffix("\n").split("\n")]
