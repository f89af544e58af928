"""The command line. A flag that is not given is left out, so `EngineConfig` alone holds the defaults."""

from __future__ import annotations

import argparse
import sys

TYPE_CHECKING = False  # importing `typing` would delay the worker's start
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any, NoReturn


# Each is a module with `add_arguments`, imported only when it is the command.
_TOOLS = {
    "chat": "talk with a model in the terminal",
    "batch": "answer a file of requests",
    "bench": "measure the speed of any OpenAI-compatible server",
    "verify": "check that such a server always gives a request the same answer",
}


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, argument_default=argparse.SUPPRESS, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see --help).\n")


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = _Parser(prog="tokenloom", description="A fast LLM server for CPUs.")
    parser.add_argument("--version", action="store_true", help="print the version")
    commands = parser.add_subparsers(dest="command", title="commands", metavar="COMMAND")
    _add_serve(commands.add_parser("serve", help="serve a model over HTTP", usage="%(prog)s MODEL [flags]"))
    words = sys.argv[1:] if argv is None else argv
    for name, summary in _TOOLS.items():
        tool = commands.add_parser(name, help=summary)
        if words[:1] == [name]:
            from importlib import import_module

            import_module(f"tokenloom._cli.{name}").add_arguments(tool)
    _add_profile(
        commands.add_parser("profile", help="show where a step's time goes", usage="%(prog)s MODEL [flags]")
    )
    _add_replay(commands.add_parser("replay", help="run a crash dump's requests again"))
    if words and not words[0].startswith("-") and words[0] not in commands.choices:
        _refuse_unknown(parser, "command", words[0], commands.choices)
    if words[:1] == [
        "batch"
    ]:  # otherwise a flag after the optional MODEL makes argparse take it for the input
        named = argparse.Namespace(command="batch")
        arguments, unknown = commands.choices["batch"].parse_known_intermixed_args(words[1:], named)
    else:
        arguments, unknown = parser.parse_known_args(words)
    command = commands.choices.get(getattr(arguments, "command", ""), parser)
    if flags := [word.partition("=")[0] for word in unknown if word.startswith("-")]:
        _refuse_unknown(command, "flag", flags[0], command._option_string_actions)
    if unknown:
        command.error(f"unrecognized arguments: {' '.join(unknown)}")
    if "config" in arguments:
        from tokenloom._cli.config_file import read_defaults

        command.set_defaults(**read_defaults(command, arguments))
        arguments = parser.parse_args(words)
    if "version" in arguments:
        import tokenloom

        print(f"tokenloom {tokenloom.__version__}")
        parser.exit()
    if not getattr(arguments, "command", None):
        parser.print_help(sys.stderr)
        parser.exit(2)

    if arguments.command in ("replay", "bench", "verify"):
        return arguments
    if ("model" in arguments) == ("model_path" in arguments):
        parser.error("name the model once, as MODEL or with --model-path")
    if "model" in arguments:
        arguments.model_path = arguments.model
    if "disaggregation_mode" in arguments and arguments.command != "serve":
        command.error("--disaggregation-mode is only for serve")
    if getattr(arguments, "disaggregation_mode", None) == "prefill":
        vars(arguments).setdefault("disaggregation_bootstrap_host", arguments.host)
    if "enable_priority_scheduling" in arguments:
        policy = getattr(arguments, "schedule_policy", "fcfs")
        if policy == "lpm":
            parser.error("--enable-priority-scheduling excludes --schedule-policy lpm")
        arguments.schedule_policy = "priority"  # which is first-come among equals
    return arguments


def engine_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    from tokenloom._protocol.config import EngineConfig

    return {name: value for name, value in vars(arguments).items() if name in EngineConfig.__struct_fields__}


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    """Those of `serve`, for a command that runs a model and listens on no port."""
    _add_served_model(parser)
    _add_engine(parser)


def _refuse_unknown(parser: argparse.ArgumentParser, kind: str, word: str, known: Iterable[str]) -> NoReturn:
    from tokenloom._protocol.spelling import suggestion

    parser.error(f"there is no {kind} {word!r}{suggestion(word, known)}")


def _count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) < 2**63:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, not {text!r}")
    return int(text)


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"expected a number from 0 to 65535, not {text!r}")
    return int(text)


def _key(text: str) -> str:
    if not text:  # an unset shell variable must not open the server
        raise argparse.ArgumentTypeError("the key is empty")
    return text


def _add_model(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("model")
    add = group.add_argument
    add("model", nargs="?", metavar="MODEL", help="a hub id or a checkpoint's folder")
    add("--model-path", "--model", metavar="MODEL", help="the same as MODEL")
    add("--revision", metavar="REV", help="a branch, tag or commit on the hub (default: main)")
    add("--dtype", choices=["auto", "bfloat16"], help="round the weights while loading (default: auto)")
    add("--quantization", choices=["int8", "int4"], help="convert the weights while loading")
    add("--threads", type=_count, metavar="N", help="compute threads (default: the CPUs that are allowed)")
    return group


def _add_replay(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", help="a file from --crash-dump-folder")
    add("--parallel", type=_count, default=512, metavar="N", help="requests at once (default: 512)")
    add("--model-path", "--model", metavar="MODEL", help="the model, if it is not where the dump says")
    add("--threads", type=_count, metavar="N", help="compute threads (default: the CPUs that are allowed)")
    add("--logit-processors", action="extend", nargs="+", metavar="NAME=MODULE:ATTRIBUTE", help="as in serve")
    add("--allowed-media-domains", action="extend", nargs="+", metavar="HOST", help="as in serve")
    add("--allowed-local-media-path", metavar="FOLDER", help="as in serve")


def _add_profile(parser: argparse.ArgumentParser) -> None:
    _add_model(parser)
    add = parser.add_argument_group("workload").add_argument
    add("--streams", type=_count, default=16, metavar="N", help="sequences decoding together (default: 16)")
    add("--context", type=_count, default=512, metavar="N", help="tokens that each has read (default: 512)")
    add("--prompt-tokens", type=_count, default=512, metavar="N", help="the prompt's length (default: 512)")


def _add_serve(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE", help="flags in YAML, JSON or TOML; those given here win")
    _add_served_model(parser)
    _add_server(parser)
    _add_engine(parser)


def _add_served_model(parser: argparse.ArgumentParser) -> None:
    add = _add_model(parser).add_argument
    add("--tokenizer-path", metavar="PATH", help="a hub id or folder (default: the model's)")
    add("--served-model-name", metavar="NAME", help="the name that clients see (default: MODEL)")
    add("--weight-version", metavar="NAME", help="what replies call these weights (default: default)")
    add("--context-length", type=_count, metavar="N", help="tokens in a prompt and its reply together")
    add("--is-embedding", action="store_true", help="serve a generative checkpoint as an embedding model")


def _add_server(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    add("--port", type=_port, default=30000, help="0 picks a free one (default: 30000)")
    add("--grpc-port", type=_port, default=None, metavar="PORT", help="serve gRPC on this port")
    add(
        "--smg-grpc-mode",
        "--grpc-mode",
        dest="grpc_mode",
        action="store_true",
        default=False,
        help="serve gRPC on --port, and only health and metrics over HTTP, on the next port",
    )
    add("--api-key", type=_key, default=None, metavar="KEY", help="require this bearer token")
    add("--admin-api-key", type=_key, default=None, metavar="KEY", help="the token for files and weights")
    add("--log-level", type=str.lower, choices=["debug", "info", "warning", "error"], default="info")
    add(
        "--incremental-streaming-output",
        action="store_true",
        default=False,
        help="/generate streams what is new instead of everything so far",
    )


def _add_engine(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("operations").add_argument
    add("--watchdog-timeout", type=float, metavar="SECONDS", help="stuck after no step for (default: 300)")
    add("--slow-reader-timeout", type=float, metavar="SECONDS", help="abort an unread reply (default: 300)")
    add("--log-interval", type=float, metavar="SECONDS", help="between throughput lines (default: 10)")
    add("--enable-trace", action="store_true", help="send OpenTelemetry spans")
    add("--otlp-traces-endpoint", metavar="ADDRESS", help="their collector (default: localhost:4317)")
    add("--crash-dump-folder", metavar="FOLDER", help="save recent and running requests here after a crash")

    add = parser.add_argument_group("GPU").add_argument
    add("--device", choices=["cpu", "cuda", "auto"], help="auto takes a GPU if there is one (default: cpu)")
    add("--mem-fraction-static", type=float, metavar="F", help="for weights and the KV pool (default: 0.85)")
    add("--cuda-graph-max-bs-decode", type=_count, metavar="N", help="rows in a CUDA graph (default: 256)")
    add("--disable-cuda-graph", action="store_true", help="launch every step's kernels one by one")
    add("--disable-overlap-schedule", action="store_true", help="finish each step before planning the next")

    add = parser.add_argument_group("cluster").add_argument
    add(
        "--dp-size", "--data-parallel-size", type=_count, metavar="N", help="copies of the model (default: 1)"
    )
    add(
        "--load-balance-method",
        choices=["auto", "round_robin", "total_requests", "total_tokens", "cache_aware"],
        help="which copy gets a request (default: auto, which is cache_aware)",
    )
    add("--tp-size", "--tensor-parallel-size", type=_count, metavar="N", help="ranks that split each copy")
    add(
        "--tp-backend",
        choices=["auto", "shared_memory", "gloo", "nccl"],
        help="how they exchange rows (default: auto, which is shared_memory on CPUs and nccl on GPUs)",
    )
    add("--ray-address", metavar="ADDRESS", help="run the workers on this Ray cluster: HOST:PORT or auto")
    add("--cluster-secret", type=_key, metavar="KEY", help="for links between machines")

    add = parser.add_argument_group("scheduling").add_argument
    add("--max-running-requests", type=_count, metavar="N", help="sequences in a step (default: 256)")
    add("--max-total-tokens", type=_count, metavar="N", help="the KV pool's size (default: from free memory)")
    add("--chunked-prefill-size", type=int, metavar="N", help="prompt tokens a step, or -1 (default: 512)")
    add("--disable-radix-cache", action="store_true", help="do not reuse prompt prefixes")
    add("--schedule-policy", choices=["fcfs", "lpm", "priority"], help="who starts first (default: fcfs)")
    add("--enable-priority-scheduling", action="store_true", help="the same as --schedule-policy priority")
    add(
        "--max-num-partial-prefills", type=_count, metavar="N", help="prompts that may be partly read at once"
    )
    add("--max-long-partial-prefills", type=_count, metavar="N", help="how many may be long (default: 1)")
    add("--long-prefill-token-threshold", type=int, metavar="N", help="what counts as long (default: 512)")
    add("--max-queued-requests", type=int, metavar="N", help="refuse a request when this many are waiting")
    add("--queue-timeout", type=float, metavar="SECONDS", help="fail a request that waits this long to start")

    add = parser.add_argument_group("split prefill and decode").add_argument
    add("--disaggregation-mode", choices=["null", "prefill", "decode", "both"], help="(default: null)")
    add("--disaggregation-bootstrap-host", metavar="HOST", help="where prefill listens (default: --host)")
    add("--disaggregation-bootstrap-port", type=_port, metavar="PORT", help="its port (default: 8998)")
    add("--disaggregation-timeout", type=float, metavar="SECONDS", help="the wait for a peer (default: 60)")

    add = parser.add_argument_group("second cache tier").add_argument
    add("--enable-hierarchical-cache", action="store_true", help="keep prefixes that the KV pool evicts")
    add("--hicache-size", type=float, metavar="GB", help="host memory for them; overrides the ratio")
    add("--hicache-ratio", type=float, metavar="F", help="the same, in KV pools (default: 2, if it fits)")
    add("--hicache-storage-dir", metavar="FOLDER", help="also keep prefixes on disk, across restarts")
    add("--hicache-storage-size", type=float, metavar="GB", help="the folder's limit (default: 16)")

    add = parser.add_argument_group("speculative decoding").add_argument
    add(
        "--speculative-algorithm",
        type=str.upper,
        choices=["NONE", "NGRAM", "STANDALONE", "EAGLE", "EAGLE3"],
        help="what drafts tokens (default: NGRAM)",
    )
    add("--speculative-draft-model-path", metavar="MODEL", help="the draft model or EAGLE head")
    add(
        "--speculative-draft-model-quantization",
        choices=["int8", "int4", "unquant"],
        help="its precision (default for STANDALONE: int8)",
    )
    add("--speculative-num-steps", type=_count, metavar="N", help="the most tokens on a path of a draft")
    add("--speculative-eagle-topk", type=_count, metavar="N", help="branches at each token; 1 is a chain")
    add("--speculative-num-draft-tokens", type=_count, metavar="N", help="the most in a draft, plus one")

    add = parser.add_argument_group("images").add_argument
    add(
        "--allowed-media-domains",
        action="extend",
        nargs="+",
        metavar="HOST[:PORT]",
        help="hosts that image URLs may name (default: none)",
    )
    add("--allowed-local-media-path", metavar="FOLDER", help="where requests may read images (default: off)")

    add = parser.add_argument_group("LoRA adapters").add_argument
    add(
        "--lora-paths",
        action="extend",
        nargs="+",
        metavar="NAME=PATH",
        help="PEFT adapters' folders or hub ids",
    )
    add("--max-lora-rank", type=_count, metavar="N", help="refuse adapters of a higher rank")
    add("--max-loras-per-batch", type=_count, metavar="N", help="adapters in one step (default: no limit)")

    add = parser.add_argument_group("chat and sampling").add_argument
    add("--chat-template", metavar="FILE", help="a Jinja template to use instead of the checkpoint's")
    add("--tool-call-parser", metavar="NAME", help="hermes, llama3 or mistral (default: from the template)")
    add(
        "--reasoning-parser", metavar="NAME", help="such as qwen3 or deepseek-r1 (default: from the template)"
    )
    add(
        "--sampling-defaults",
        choices=["model", "openai"],
        help="whether generation_config.json fills in what a request leaves out (default: model)",
    )
    add(
        "--logit-processors",
        action="extend",
        nargs="+",
        metavar="NAME=MODULE:ATTRIBUTE",
        help="functions that a request may name; an entry point's name also works",
    )

    add = parser.add_argument_group("always on, accepted for SGLang's launch commands").add_argument
    add("--enable-deterministic-inference", action="store_true")
    add("--enable-lora", action="store_true")
    add("--enable-mixed-chunk", action="store_true")
    add("--enable-cache-report", action="store_true")
    add("--enable-metrics", action="store_true")
    add("--enable-return-hidden-states", action="store_true")
