"""The engine's settings. Each field is an `Engine` argument and a `serve` flag."""

from typing import Annotated, Any, Literal

import msgspec

PAGE_TOKENS = 32
"""Tokens in one KV page: the width of the kernels' weight panel, so keys are multiplied as weights are."""

Quantization = Literal["int8", "int4"]
Seconds = Annotated[float, msgspec.Meta(gt=0, le=1e9)]


class EngineConfig(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    model_path: str
    revision: str | None = None
    tokenizer_path: str | None = None
    served_model_name: str | None = None
    weight_version: str = "default"
    context_length: int | None = None
    is_embedding: bool = False  # for a checkpoint that could also generate; other kinds are recognised
    dtype: Literal["auto", "bfloat16"] = "auto"  # of the matrices that are not quantized
    quantization: Quantization | None = None
    threads: int | None = None

    device: Literal["cpu", "cuda", "auto"] = "cpu"
    mem_fraction_static: Annotated[float, msgspec.Meta(gt=0, le=1)] | None = None
    cuda_graph_max_bs_decode: Annotated[int, msgspec.Meta(gt=0, le=4096)] | None = None
    disable_cuda_graph: bool = False
    disable_overlap_schedule: bool = False

    dp_size: Annotated[int, msgspec.Meta(gt=0, le=1024)] = 1
    load_balance_method: Literal["auto", "round_robin", "total_requests", "total_tokens", "cache_aware"] = (
        "auto"
    )
    tp_size: Annotated[int, msgspec.Meta(gt=0, le=64)] = 1
    tp_backend: Literal["auto", "shared_memory", "gloo", "nccl"] = "auto"
    ray_address: str | None = None
    cluster_secret: str | None = None  # left out of `public_settings`

    max_running_requests: int = 256
    max_total_tokens: int | None = None
    chunked_prefill_size: int = 512  # the most prompt tokens in one step; -1 for no limit
    disable_radix_cache: bool = False
    schedule_policy: Literal["fcfs", "lpm", "priority"] = "fcfs"
    max_num_partial_prefills: int | None = None
    max_long_partial_prefills: int | None = None
    long_prefill_token_threshold: int | None = None
    max_queued_requests: int | None = None
    queue_timeout: float | None = None  # seconds that a request may wait for its first step

    speculative_algorithm: Literal["NONE", "NGRAM", "STANDALONE", "EAGLE", "EAGLE3"] = "NGRAM"
    speculative_draft_model_path: str | None = None
    speculative_draft_model_quantization: Literal["int8", "int4", "unquant"] | None = None
    speculative_num_steps: int | None = None  # the most tokens on one path of a draft
    speculative_eagle_topk: int | None = None  # the most children of a token in a draft; 1 is a chain
    speculative_num_draft_tokens: int | None = None  # the most tokens in a draft, plus one

    disaggregation_mode: Literal["null", "prefill", "decode", "both"] = "null"
    disaggregation_bootstrap_host: str | None = None
    disaggregation_bootstrap_port: Annotated[int, msgspec.Meta(ge=0, le=65535)] = 8998
    disaggregation_timeout: Seconds | None = None

    enable_hierarchical_cache: bool = False
    hicache_size: Annotated[float, msgspec.Meta(ge=0, le=1e9)] | None = None  # GB of host memory
    hicache_ratio: Annotated[float, msgspec.Meta(ge=0, le=1e9)] | None = None  # to the KV pool's size
    hicache_storage_dir: str | None = None
    hicache_storage_size: Annotated[float, msgspec.Meta(gt=0, le=1e9)] | None = None  # GB

    watchdog_timeout: Seconds = 300.0
    slow_reader_timeout: Seconds = 300.0
    log_interval: Seconds = 10.0
    enable_trace: bool = False
    otlp_traces_endpoint: str | None = None
    crash_dump_folder: str | None = None

    allowed_media_domains: tuple[str, ...] = ()  # HOST or HOST:PORT
    allowed_local_media_path: str | None = None

    lora_paths: tuple[str, ...] | dict[str, str] = ()  # NAME=PATH or PATH, or each name's path
    max_lora_rank: Annotated[int, msgspec.Meta(gt=0)] | None = None
    max_loras_per_batch: Annotated[int, msgspec.Meta(gt=0)] | None = None

    chat_template: str | None = None
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    sampling_defaults: Literal["model", "openai"] = "model"
    logit_processors: tuple[str, ...] = ()  # NAME=module:attribute, or an entry point's name

    def public_settings(self) -> dict[str, Any]:
        """For whatever is shown or saved."""
        return {name: getattr(self, name) for name in self.__struct_fields__ if name != "cluster_secret"}

    @property
    def precision(self) -> str:
        return self.quantization or ("checkpoint precision" if self.dtype == "auto" else self.dtype)
