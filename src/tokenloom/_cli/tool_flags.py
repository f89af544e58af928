"""What the command lines of `chat`, `batch`, `bench` and `verify` share."""

import argparse
import json
import math
import os
import sys
from typing import Any

from tokenloom._bench.client import Client
from tokenloom._cli.flags import _count, _key, engine_settings

count = _count


def non_negative(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number of at least 0, not {text!r}")


def positive(text: str) -> float:
    if not 1e-6 <= non_negative(text) <= 1e6:
        raise argparse.ArgumentTypeError(f"expected a number above 0 and up to 1000000, not {text!r}")
    return float(text)


def streams(text: str) -> int:
    """Each has a thread and a socket."""
    if count(text) > 1000:
        raise argparse.ArgumentTypeError(f"the limit is 1000, not {text}")
    return int(text)


def add_server_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("server").add_argument
    add("url", metavar="URL", help="an OpenAI-compatible server, with or without /v1")
    add("--api-key", type=_key, default=None, metavar="KEY", help="its bearer token")
    add("--model", default=None, metavar="NAME", help="(default: the first that the server lists)")
    add("--api", choices=["chat", "completions"], default="chat", help="where a prompt goes (default: chat)")
    add("--extra-body", type=_json_object, default={}, metavar="JSON", help="more fields for every request")
    add("--timeout", type=positive, default=300, metavar="SECONDS", help="the longest silence (default: 300)")


def connect(arguments: argparse.Namespace) -> Client:
    return Client(
        arguments.url,
        api_key=arguments.api_key,
        model=arguments.model,
        api=arguments.api,
        extra_body=arguments.extra_body,
        timeout=arguments.timeout,
    )


def local_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """Prepares this process as `serve` does, and returns the engine's settings."""
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    if "logit_processors" in arguments:
        sys.path.append(os.getcwd())
    return engine_settings(arguments)


def _json_object(text: str) -> dict[str, Any]:
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise argparse.ArgumentTypeError(f"expected a JSON object, not {text!r}")
    return fields
