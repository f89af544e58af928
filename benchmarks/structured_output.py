"""Checks that sampled replies obey their JSON schemas, and measures what the constraint costs.

    python benchmarks/structured_output.py http://127.0.0.1:30000

The same prompts then run unconstrained, each for as many tokens as its constrained reply took. Both
passes start from an empty prefix cache. Prints one JSON object, and exits with 1 if a reply is invalid.
"""

import argparse
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.request import Request, urlopen

import jsonschema

Json = dict[str, Any]

MAX_TOKENS = 1024  # every schema is bounded, and fits


def record(**properties: Json) -> Json:
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def text(longest: int) -> Json:
    return {"type": "string", "maxLength": longest}


def integer(lowest: int, highest: int) -> Json:
    return {"type": "integer", "minimum": lowest, "maximum": highest}


def array(items: Json, fewest: int, most: int) -> Json:
    return {"type": "array", "items": items, "minItems": fewest, "maxItems": most}


def pattern(expression: str) -> Json:
    return {"type": "string", "pattern": f"^{expression}$"}


BOOLEAN = {"type": "boolean"}
PLACE = {"$ref": "#/$defs/place"}
TASKS: dict[str, Json] = {
    "Invent a person": record(name=text(30), age=integer(0, 120), retired=BOOLEAN),
    "Review a film": record(title=text(40), verdict={"enum": ["good", "mixed", "bad"]}, summary=text(160)),
    "List some fruit": array(text(20), 3, 8),
    "Write a shop order": record(
        id=pattern("[A-Z]{3}-[0-9]{4}"), lines=array(record(item=text(24), count=integer(1, 99)), 1, 4)
    ),
    "Plan a journey": {
        **record(start=PLACE, end=PLACE, days=integer(1, 60)),
        "$defs": {"place": record(city=text(24), country=pattern("[A-Z]{2}"))},
    },
    "Describe a shape": {
        "anyOf": [
            record(kind={"const": "circle"}, radius=integer(1, 500)),
            record(kind={"const": "box"}, sides=array(integer(1, 500), 3, 3)),
        ]
    },
    "Schedule a meeting": record(
        day={"type": "string", "format": "date"},
        room={"anyOf": [text(16), {"type": "null"}]},
        guests=array(pattern("[a-z]{2,8}@[a-z]{2,8}\\.org"), 1, 3),
    ),
    "Write a settings file": {
        **record(host=text(24), port=integer(1, 65535), debug=BOOLEAN, level={"enum": [0, 1, "max", None]}),
        "required": ["host", "port"],
    },
    "Make a small matrix": array(array(integer(-99, 99), 3, 3), 2, 3),
    "Write a recipe": record(dish=text(30), minutes=integer(1, 240), steps=array(text(70), 2, 4)),
}


def post(url: str, body: Json) -> bytes:
    with urlopen(Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})) as response:
        return bytes(response.read())


def chat(number: int, task: str) -> Json:
    content = f"Request {number}. {task}. Answer in JSON."
    return {"messages": [{"role": "user", "content": content}], "temperature": 1, "seed": number}


def constrained(body: Json, schema: Json) -> Json:
    response_format = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
    return {**body, "max_tokens": MAX_TOKENS, "response_format": response_format}


def run(url: str, bodies: list[Json], clients: int) -> tuple[list[Json], float]:
    """The replies, and their tokens per second."""
    post(f"{url}/flush_cache", {})
    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        answers = list(pool.map(lambda body: post(f"{url}/v1/chat/completions", body), bodies))
    seconds = time.perf_counter() - start
    replies = [json.loads(answer) for answer in answers]
    return replies, sum(map(token_count, replies)) / seconds


def token_count(reply: Json) -> int:
    return int(reply["usage"]["completion_tokens"])


def is_valid(reply: Json, schema: Json) -> bool:
    content = reply["choices"][0]["message"]["content"]
    try:
        jsonschema.validate(json.loads(content), schema, format_checker=jsonschema.FormatChecker())
    except (ValueError, jsonschema.ValidationError) as error:
        print(f"invalid reply {content!r}: {str(error).splitlines()[0]}", file=sys.stderr)
        return False
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("url", help="a server that nothing else is using")
    parser.add_argument("--replies", type=int, default=200)
    parser.add_argument("--clients", type=int, default=8, help="requests in flight at once")
    arguments = parser.parse_args()
    url, clients = arguments.url.rstrip("/"), arguments.clients

    tasks = [list(TASKS)[number % len(TASKS)] for number in range(arguments.replies)]
    bodies = [chat(number, task) for number, task in enumerate(tasks)]
    schemas = [TASKS[task] for task in tasks]
    # The first grammar loads the grammar engine. Compiling the measured schemas stays in the measurement.
    run(url, [constrained(chat(0, "Warm up"), BOOLEAN)], 1)
    replies, constrained_rate = run(url, list(map(constrained, bodies, schemas)), clients)
    free_bodies = [
        {**body, "max_tokens": token_count(reply), "ignore_eos": True}
        for body, reply in zip(bodies, replies, strict=True)
    ]
    _, free_rate = run(url, free_bodies, clients)

    valid = sum(map(is_valid, replies, schemas))
    report = {
        "replies": len(replies),
        "valid": valid,
        "clients": clients,
        "tokens": sum(map(token_count, replies)),
        "constrained_tokens_per_second": round(constrained_rate, 1),
        "unconstrained_tokens_per_second": round(free_rate, 1),
        "ratio": round(constrained_rate / free_rate, 3),
    }
    print(json.dumps(report))
    return 0 if valid == len(replies) else 1


if __name__ == "__main__":
    sys.exit(main())
