"""The flags of `EngineConfig`. One that is not given is left out, so the config alone holds the defaults."""

from __future__ import annotations

import argparse
import os
import sys

from tokenloom._cli.flag_types import count, key, port

TYPE_CHECKING = False  # importing `typing` would delay the worker's start
if TYPE_CHECKING:
    from typing import Any


def prepare_process(arguments: argparse.Namespace) -> None:
    """Call it before a worker starts, which inherits both the environment and the import path."""
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the cores are for the kernels
    if "logit_processors" in arguments:
        sys.path.append(os.getcwd())


def engine_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    from tokenloom._protocol.config import EngineConfig

    return {name: value for name, value in vars(arguments).items() if name in EngineConfig.__struct_fields__}


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    """Those of `serve`, for a command that runs a model and listens on no port."""
    add_served_model(parser)
    add_runtime(parser)


def add_model(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("model")
    add = group.add_argument
    add("model", nargs="?", metavar="MODEL", help="a hub id or a checkpoint's folder")
    add("--model-path", "--model", metavar="MODEL", help="the same as MODEL")
    add("--revision", metavar="REV", help="a branch, tag or commit on the hub (default: main)")
    add("--dtype", choices=["auto", "bfloat16"], help="round the weights while loading (default: auto)")
    add("--quantization", choices=["int8", "int4"], help="convert the weights while loading")
    add("--threads", type=count, metavar="N", help="compute threads (default: the CPUs that are allowed)")
    return group


def add_served_model(parser: argparse.ArgumentParser) -> None:
    add = add_model(parser).add_argument
    add("--tokenizer-path", metavar="PATH", help="a hub id or folder (default: the model's)")
    add("--served-model-name", metavar="NAME", help="the name that clients see (default: MODEL)")
    add("--weight-version", metavar="NAME", help="what replies call these weights (default: default)")
    add("--context-length", type=count, metavar="N", help="tokens in a prompt and its reply together")
    add("--is-embedding", action="store_true", help="serve a generative checkpoint as an embedding model")


def add_runtime(parser: argparse.ArgumentParser) -> None:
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
    add("--cuda-graph-max-bs-decode", type=count, metavar="N", help="rows in a CUDA graph (default: 256)")
    add("--disable-cuda-graph", action="store_true", help="launch every step's kernels one by one")
    add("--disable-overlap-schedule", action="store_true", help="finish each step before planning the next")

    add = parser.add_argument_group("cluster").add_argument
    add(
        "--dp-size",
        "--dp",
        "--data-parallel-size",
        type=count,
        metavar="N",
        help="copies of the model (default: 1)",
    )
    add(
        "--load-balance-method",
        choices=["auto", "round_robin", "total_requests", "total_tokens", "cache_aware"],
        help="which copy gets a request (default: auto, which is cache_aware)",
    )
    add(
        "--tp-size",
        "--tp",
        "--tensor-parallel-size",
        type=count,
        metavar="N",
        help="ranks that split each copy",
    )
    add(
        "--tp-backend",
        choices=["auto", "shared_memory", "gloo", "nccl"],
        help="how they exchange rows (default: auto, which is shared_memory on CPUs and nccl on GPUs)",
    )
    add("--ray-address", metavar="ADDRESS", help="run the workers on this Ray cluster: HOST:PORT or auto")
    add("--cluster-secret", type=key, metavar="KEY", help="for links between machines")

    add = parser.add_argument_group("scheduling").add_argument
    add("--max-running-requests", type=count, metavar="N", help="sequences in a step (default: 256)")
    add("--max-total-tokens", type=count, metavar="N", help="the KV pool's size (default: from free memory)")
    add("--chunked-prefill-size", type=int, metavar="N", help="prompt tokens a step, or -1 (default: 512)")
    add("--disable-radix-cache", action="store_true", help="do not reuse prompt prefixes")
    add("--schedule-policy", choices=["fcfs", "lpm", "priority"], help="who starts first (default: fcfs)")
    add("--enable-priority-scheduling", action="store_true", help="the same as --schedule-policy priority")
    add("--max-num-partial-prefills", type=count, metavar="N", help="prompts that may be partly read at once")
    add("--max-long-partial-prefills", type=count, metavar="N", help="how many may be long (default: 1)")
    add("--long-prefill-token-threshold", type=int, metavar="N", help="what counts as long (default: 512)")
    add("--max-queued-requests", type=int, metavar="N", help="refuse a request when this many are waiting")
    add("--queue-timeout", type=float, metavar="SECONDS", help="fail a request that waits this long to start")

    add = parser.add_argument_group("split prefill and decode").add_argument
    add("--disaggregation-mode", choices=["null", "prefill", "decode", "both"], help="(default: null)")
    add("--disaggregation-bootstrap-host", metavar="HOST", help="where prefill listens (default: --host)")
    add("--disaggregation-bootstrap-port", type=port, metavar="PORT", help="its port (default: 8998)")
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
    add("--speculative-num-steps", type=count, metavar="N", help="the most tokens on a path of a draft")
    add("--speculative-eagle-topk", type=count, metavar="N", help="branches at each token; 1 is a chain")
    add("--speculative-num-draft-tokens", type=count, metavar="N", help="the most in a draft, plus one")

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
    add("--max-lora-rank", type=count, metavar="N", help="refuse adapters of a higher rank")
    add("--max-loras-per-batch", type=count, metavar="N", help="adapters in one step (default: no limit)")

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
