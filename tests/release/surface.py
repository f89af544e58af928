"""Describes the public names, flags and routes as flat mappings, so that additions are easy to allow."""

import argparse
import contextlib
import dataclasses
import inspect
import runpy
import sys
import typing
from unittest import mock

import tokenloom

COMMANDS = ("serve", "chat", "batch", "bench", "verify", "profile", "replay")


def python_names():
    found = {name: "exported" for name in tokenloom.__all__ if hasattr(tokenloom, name)}
    for name in ("RequestError", "StartupError", "TokenloomError"):
        bases = getattr(tokenloom, name).__mro__[1:]
        found |= {f"{name} is a {base.__name__}": "base" for base in bases}
    for field in dataclasses.fields(tokenloom.Completion):
        found[f"Completion.{field.name}"] = "field"
    for name, method in inspect.getmembers(tokenloom.Engine, inspect.isfunction):
        if not name.startswith("_") or name in ("__init__", "__enter__", "__exit__"):
            is_async = inspect.iscoroutinefunction(method) or inspect.isasyncgenfunction(method)
            found[f"Engine.{name}"] = "async" if is_async else "plain"
            found |= {f"Engine.{name}({each})": about for each, about in _arguments(method)}
    return found


def _arguments(method):
    for position, each in enumerate(inspect.signature(method).parameters.values()):
        if typing.get_origin(each.annotation) is typing.Unpack:
            yield from ((key, "option") for key in typing.get_args(each.annotation)[0].__annotations__)
        elif each.kind is each.VAR_KEYWORD:
            yield "**", "any"
        elif each.kind is not each.VAR_POSITIONAL:
            place = "keyword" if each.kind is each.KEYWORD_ONLY else f"argument {position}"
            yield each.name, place if each.default is each.empty else f"{place} = {each.default!r}"


def _parser_of(command):
    with (
        mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as print_help,
        mock.patch.object(sys, "argv", ["tokenloom", command, "--help"]),
        contextlib.suppress(SystemExit),
    ):
        runpy.run_module("tokenloom", run_name="__main__")
    return print_help.call_args.args[0]


def flags():
    """An engine flag's default is not the parser's: `/server_info` shows it."""
    found = {}
    for command in COMMANDS:
        for action in _parser_of(command)._actions:
            takes = {None: "a value", 0: "nothing", "?": "a value"}.get(action.nargs, "values")
            for flag in action.option_strings:
                found[f"{command} {flag}"] = takes
                found |= {f"{command} {flag} {choice}": "choice" for choice in action.choices or ()}
                if action.default not in (argparse.SUPPRESS, None, False):
                    found[f"{command} {flag} default"] = repr(action.default)
    return found


def routes(openapi):
    """Each route, and each field of its request, however deep, with its default."""
    found = {}

    def walk(name, schema, seen):
        if reference := schema.get("$ref"):
            if reference not in seen:
                walk(name, openapi["components"]["schemas"][reference.split("/")[-1]], {*seen, reference})
            return
        for option in [*schema.get("anyOf", ()), schema.get("items")]:
            if isinstance(option, dict):
                walk(name, option, seen)
        found.update({f"{name} = {value}": "choice" for value in schema.get("enum", ())})
        for key, field in schema.get("properties", {}).items():
            default = field.get("default")
            found[f"{name}.{key}"] = "field"
            if default not in (None, [], {}):
                found[f"{name}.{key} default"] = repr(default)
            walk(f"{name}.{key}", field, seen)

    for path, methods in openapi["paths"].items():
        found |= {f"{path}?{each['name']}": each["in"] for each in methods.get("parameters", ())}
        for method in sorted(methods.keys() - {"parameters"}):
            found[f"{method.upper()} {path}"] = "route"
            body = methods[method].get("requestBody", {}).get("content", {}).get("application/json", {})
            walk(f"{path} body", body.get("schema", {}), set())
    return found


def keys(name, value):
    if isinstance(value, list):
        return keys(name, value[0]) if value else {}
    found = {}
    for key, inner in value.items() if isinstance(value, dict) else ():
        found |= {f"{name}.{key}": "key"} | keys(f"{name}.{key}", inner)
    return found
