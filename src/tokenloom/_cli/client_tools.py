"""What `bench` and `verify` share: the flags that reach a server, and the writing of results."""

import argparse
import json
import os
import sys
from pathlib import Path
from typing import Any

from tokenloom._bench.client import Client
from tokenloom._cli.flag_types import json_object, key, positive
from tokenloom._cli.terminal import printable
from tokenloom._protocol.errors import StartupError


def add_server_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("server").add_argument
    add("url", metavar="URL", help="an OpenAI-compatible server, with or without /v1")
    add("--api-key", type=key, default=None, metavar="KEY", help="its bearer token")
    add("--model", default=None, metavar="NAME", help="(default: the first that the server lists)")
    add(
        "--api",
        choices=["chat", "completions"],
        default="chat",
        help="where a prompt goes (default: %(default)s)",
    )
    add("--extra-body", type=json_object, default={}, metavar="JSON", help="more fields for every request")
    add(
        "--timeout",
        type=positive,
        default=300,
        metavar="SECONDS",
        help="the longest silence (default: %(default)s)",
    )


def connect(arguments: argparse.Namespace) -> Client:
    return Client(
        arguments.url,
        api_key=arguments.api_key,
        model=arguments.model,
        api=arguments.api,
        extra_body=arguments.extra_body,
        timeout=arguments.timeout,
    )


_VERSION = 1


def check_destinations(prompts: str | None, *paths: str | None) -> None:
    """Before the run, so that a long one is not lost to a mistyped path."""
    taken = {Path(prompts).resolve()} if prompts else set()
    for path in (Path(name).resolve() for name in paths if name and name != "-"):
        if path in taken:
            raise StartupError(f"{path} is named twice, and would be overwritten.")
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise StartupError(f"Cannot write {path}: it must be a file in a writable folder.")
        taken.add(path)


def report(command: str, table: str, figures: dict[str, Any], json_path: str | None) -> None:
    """With a `json_path` of "-", the JSON is printed in place of the table."""
    if json_path != "-":
        encoding = sys.stdout.encoding  # the server's text may be beyond the locale
        print(printable(table).encode(encoding, "backslashreplace").decode(encoding))
    if json_path is not None:
        document = {"format": f"tokenloom-{command}", "version": _VERSION, **figures}
        save(json_path, json.dumps(document, indent=2) + "\n")


def save(path: str, text: str) -> None:
    if path == "-":
        print(text, end="")
        return
    try:
        Path(path).write_text(text, "utf-8")
    except OSError as error:
        raise StartupError(f"Cannot write {path}: {error.strerror}.") from None
