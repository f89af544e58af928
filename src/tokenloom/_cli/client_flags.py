"""The flags by which `bench` and `verify` reach a server."""

import argparse
import json
from typing import Any

from tokenloom._bench.client import Client
from tokenloom._cli.flag_types import key, positive


def add_server_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("server").add_argument
    add("url", metavar="URL", help="an OpenAI-compatible server, with or without /v1")
    add("--api-key", type=key, default=None, metavar="KEY", help="its bearer token")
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


def _json_object(text: str) -> dict[str, Any]:
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise argparse.ArgumentTypeError(f"expected a JSON object, not {text!r}")
    return fields
