"""Makes flags of the engine's settings. One that is not given is left out, so `EngineConfig` fills it in."""

import argparse
import os
import sys
from collections.abc import Iterable
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

from tokenloom._cli import flag_types
from tokenloom._protocol.settings import FLAGS, Settings

# SGLang's launch commands ask for these, which tokenloom always does.
_ALWAYS_ON = (
    "--enable-deterministic-inference",
    "--enable-lora",
    "--enable-mixed-chunk",
    "--enable-cache-report",
    "--enable-metrics",
    "--enable-return-hidden-states",
)


def prepare_process(arguments: argparse.Namespace) -> None:
    """Call it before a worker starts, which inherits both the environment and the import path."""
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the cores are for the kernels
    if "logit_processors" in arguments:
        sys.path.append(os.getcwd())


def engine_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name, value in vars(arguments).items() if name in Settings.__annotations__}


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    """The model, and every setting."""
    add_model(parser)
    add_settings(parser, FLAGS)
    _section(parser, "scheduling").add_argument(
        "--enable-priority-scheduling", action="store_true", help="the same as --schedule-policy priority"
    )
    accepted = _section(parser, "always on, accepted for SGLang's launch commands")
    for switch in _ALWAYS_ON:
        accepted.add_argument(switch, action="store_true")


def add_model(parser: argparse.ArgumentParser) -> None:
    add = _section(parser, "model").add_argument
    add("model", nargs="?", metavar="MODEL", help="a hub id, a checkpoint's folder or a GGUF file")
    add("--model-path", "--model", metavar="MODEL", help="the same as MODEL")


def add_settings(parser: argparse.ArgumentParser, names: Iterable[str]) -> None:
    for name in names:
        flag = FLAGS[name]
        _section(parser, flag.section).add_argument(
            f"--{name.replace('_', '-')}", *flag.aliases, help=_help(name), **_value_options(name)
        )


def _section(parser: argparse.ArgumentParser, title: str) -> argparse._ArgumentGroup:
    existing = next((group for group in parser._action_groups if group.title == title), None)
    return existing or parser.add_argument_group(title)


def _help(name: str) -> str:
    flag = FLAGS[name]
    shown = flag.default if flag.unset is None else flag.unset
    if shown is None or shown is False or shown == ():
        return flag.help
    return f"{flag.help} (default: {format(shown, 'g' if isinstance(shown, float) else '')})"


def _value_options(name: str) -> dict[str, Any]:
    flag = FLAGS[name]
    kind: Any = Settings.__annotations__[name]
    if get_origin(kind) in (Union, UnionType):
        kind = get_args(kind)[0]  # the others are None, or for `Engine` alone
    if kind is bool:
        return {"action": "store_true"}
    options: dict[str, Any] = {"metavar": flag.metavar}
    if get_origin(kind) is tuple:
        options |= {"action": "extend", "nargs": "+"}
    elif get_origin(kind) is Literal:
        options["choices"] = get_args(kind)
    elif kind is int:
        options = {"type": flag_types.count, "metavar": flag.metavar or "N"}
    elif kind is float:
        options["type"] = float
    return options | {"type": getattr(flag_types, flag.parse)} if flag.parse else options
