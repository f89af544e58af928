"""The command line: its commands, and the flags that are not the engine's."""

import argparse
import sys
from collections.abc import Iterable
from typing import Any, NoReturn

from tokenloom._cli.engine_flags import add_engine_flags, add_model, add_settings
from tokenloom._cli.flag_types import count, duration, key, port, positive

# Each is a module with `add_arguments`, imported only when it is the command, or else is in `_KEEPING`.
_TOOLS = {
    "chat": "talk with a model in the terminal",
    "batch": "answer a file of requests",
    "audit": "check saved replies against their receipts",
    "fit": "estimate a model's memory and speed on this machine, from its headers",
    "pull": "download a model",
    "list": "show the models that are on this machine",
    "remove": "delete a model, or its converted weights",
    "bench": "measure the speed of any OpenAI-compatible server",
    "verify": "check that such a server always gives a request the same answer",
}
_KEEPING = ("pull", "list", "remove")
_OF_SEVERAL_MODELS = ("models", "models_dir", "keep_alive", "max_memory")
_INPUTS = {"batch": "IN.jsonl", "audit": "REPLIES.jsonl"}


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, argument_default=argparse.SUPPRESS, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see --help).\n")


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = _Parser(prog="tokenloom", description="A fast LLM server for CPUs.")
    parser.add_argument("--version", action="store_true", help="print the version")
    commands = parser.add_subparsers(dest="command", title="commands", metavar="COMMAND")
    _add_serve(commands.add_parser("serve", help="serve models over HTTP", usage="%(prog)s MODEL... [flags]"))
    words = sys.argv[1:] if argv is None else argv
    for name, summary in _TOOLS.items():
        tool = commands.add_parser(name, help=summary)
        if words[:1] == [name]:
            from importlib import import_module

            module, adder = ("keeping", f"add_{name}") if name in _KEEPING else (name, "add_arguments")
            getattr(import_module(f"tokenloom._cli.{module}"), adder)(tool)
    _add_profile(
        commands.add_parser("profile", help="show where a step's time goes", usage="%(prog)s MODEL [flags]")
    )
    _add_replay(commands.add_parser("replay", help="run a crash dump's requests again"))
    if words and not words[0].startswith("-") and words[0] not in commands.choices:
        _refuse_unknown(parser, "command", words[0], commands.choices)
    # Otherwise a flag after the optional MODEL makes argparse take it for the input.
    if words and words[0] in _INPUTS:
        named = argparse.Namespace(command=words[0])
        arguments, unknown = commands.choices[words[0]].parse_known_intermixed_args(words[1:], named)
    else:
        arguments, unknown = parser.parse_known_args(words)
    command = commands.choices.get(getattr(arguments, "command", ""), parser)
    if flags := [word.partition("=")[0] for word in unknown if word.startswith("-")]:
        _refuse_unknown(command, "flag", flags[0], command._option_string_actions)
    if unknown and words[:1] != ["serve"]:  # to which they are further models
        command.error(f"unrecognized arguments: {' '.join(unknown)}")
    if "config" in arguments:
        from tokenloom._cli.config_file import read_defaults

        command.set_defaults(**read_defaults(command, arguments))
        arguments, _ = parser.parse_known_args(words)
    if "version" in arguments:
        import tokenloom

        print(f"tokenloom {tokenloom.__version__}")
        parser.exit()
    if not getattr(arguments, "command", None):
        parser.print_help(sys.stderr)
        parser.exit(2)

    if arguments.command in ("replay", "bench", "verify", *_KEEPING):
        return arguments
    # argparse would say so before a mistyped --output gets its suggestion.
    if arguments.command == "batch" and "output" not in arguments:
        command.error("name the output with -o")
    # A lone word is taken for the input.
    if arguments.command in _INPUTS and "model" not in arguments and "model_path" not in arguments:
        command.error(f"name both MODEL and {_INPUTS[arguments.command]}")
    if arguments.command == "serve" and (unknown or any(name in arguments for name in _OF_SEVERAL_MODELS)):
        from tokenloom._cli.several import settle_models

        settle_models(command, arguments, unknown)
    elif ("model" in arguments) == ("model_path" in arguments):
        command.error("name the model once, as MODEL or with --model-path")
    if "model" in arguments:
        arguments.model_path = arguments.model
    if "disaggregation_mode" in arguments and arguments.command != "serve":
        command.error("--disaggregation-mode is only for serve")
    if getattr(arguments, "disaggregation_mode", None) == "prefill":
        vars(arguments).setdefault("disaggregation_bootstrap_host", arguments.host)
    if "enable_priority_scheduling" in arguments:
        policy = getattr(arguments, "schedule_policy", "fcfs")
        if policy == "lpm":
            command.error("--enable-priority-scheduling excludes --schedule-policy lpm")
        arguments.schedule_policy = "priority"  # which is first-come among equals
    return arguments


def _refuse_unknown(parser: argparse.ArgumentParser, kind: str, word: str, known: Iterable[str]) -> NoReturn:
    from tokenloom._protocol.spelling import suggestion

    parser.error(f"there is no {kind} {word!r}{suggestion(word, known)}")


def _add_replay(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", help="a file from --crash-dump-folder")
    add("--parallel", type=count, default=512, metavar="N", help="requests at once (default: %(default)s)")
    add("--model-path", "--model", metavar="MODEL", help="the model, if it is not where the dump says")
    add_settings(parser, ["threads", "logit_processors", "allowed_media_domains", "allowed_local_media_path"])


def _add_profile(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add_settings(parser, ["revision", "dtype", "quantization", "kv_cache_dtype", "threads"])
    add = parser.add_argument_group("workload").add_argument
    add(
        "--streams",
        type=count,
        default=16,
        metavar="N",
        help="sequences decoding together (default: %(default)s)",
    )
    add(
        "--context",
        type=count,
        default=512,
        metavar="N",
        help="tokens that each has read (default: %(default)s)",
    )
    add(
        "--prompt-tokens",
        type=count,
        default=512,
        metavar="N",
        help="the prompt's length (default: %(default)s)",
    )
    add("--cores", type=count, default=None, metavar="N", help="also estimate each step on this many cores")


def _add_serve(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE", help="flags in YAML, JSON or TOML; those given here win")
    _add_server(parser)
    add = parser.add_argument_group("several models").add_argument
    add("--models-dir", metavar="FOLDER", help="offer every model in it, each loaded at its first request")
    add("--keep-alive", type=duration, metavar="TIME", help="unload a model that is idle this long, as in 5m")
    add(
        "--max-memory",
        type=positive,
        metavar="GB",
        help="the whole server's limit (default: from free memory)",
    )
    add_engine_flags(parser)


def _add_server(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=port, default=30000, help="0 picks a free one (default: %(default)s)")
    add("--grpc-port", type=port, default=None, metavar="PORT", help="serve gRPC on this port")
    add(
        "--smg-grpc-mode",
        "--grpc-mode",
        dest="grpc_mode",
        action="store_true",
        default=False,
        help="serve gRPC on --port, and only health and metrics over HTTP, on the next port",
    )
    add("--api-key", type=key, default=None, metavar="KEY", help="require this bearer token")
    add(
        "--api-keys",
        default=None,
        metavar="FILE",
        help="require one of these named keys, each with its limits",
    )
    add("--admin-api-key", type=key, default=None, metavar="KEY", help="the token for files and weights")
    add(
        "--cors-origins",
        action="extend",
        nargs="+",
        metavar="ORIGIN",
        help="web pages that may call the server",
    )
    add("--log-level", type=str.lower, choices=["debug", "info", "warning", "error"], default="info")
    add(
        "--incremental-streaming-output",
        action="store_true",
        default=False,
        help="/generate streams what is new instead of everything so far",
    )
