"""The engine's settings, each declared once: its `EngineConfig` field, `Engine` argument and flag follow.

The command line reads this module before the worker starts, so it must not import msgspec, which is slow.
"""

from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

if TYPE_CHECKING:
    from msgspec import Struct as _Base  # `config.py` makes a struct of the same fields
else:

    class _Base:
        def __init_subclass__(cls, **struct_options: bool) -> None:
            pass


Quantization = Literal["int8", "int4"]

# What some settings mean when they are None. They stay None, so that checks can tell that none was given.
DEFAULT_MEM_FRACTION = 0.85  # the rest holds a step's rows, its logits and the CUDA graphs
DEFAULT_CUDA_GRAPH_ROWS = 256
DEFAULT_CHUNK_TOKENS = 512
DEFAULT_LONG_PARTIAL_PREFILLS = 1
DEFAULT_LONG_PROMPT_TOKENS = 512
DEFAULT_BOOTSTRAP_PORT = 8998
DEFAULT_DISAGGREGATION_SECONDS = 60.0
DEFAULT_IMAGE_TOKENS = 1024  # of Qwen, whose own limit is far higher
DEFAULT_REQUEST_MEMORY_GB = 1
DEFAULT_HICACHE_RATIO = 2
DEFAULT_HICACHE_STORAGE_GB = 16


class Flag(NamedTuple):
    """The field's type decides the rest: a `bool` is a switch, a `Literal` has choices, a tuple is a list."""

    section: str
    default: object
    help: str
    metavar: str | None = None
    unset: object = None  # what --help shows as the default, where that is None or empty
    bounds: dict[str, Any] | None = None  # as `msgspec.Meta` takes them: gt, ge, le
    parse: str | None = None  # a function in `_cli/flag_types.py`; an `int` has `count` unless this is set
    aliases: tuple[str, ...] = ()
    is_path: bool = False  # so a leading ~ is the home folder
    replayed: bool = True  # `tokenloom replay` takes it from a crash dump


_flag: Any = Flag  # to a type checker, a declaration stands for its default
_model = partial(_flag, "model")
_gpu = partial(_flag, "GPU")
_cluster = partial(_flag, "cluster")
_scheduling = partial(_flag, "scheduling")
_speculation = partial(_flag, "speculative decoding")
_operations = partial(_flag, "operations")
_lora = partial(_flag, "LoRA adapters")
_chat = partial(_flag, "chat and sampling")
# A crash dump must not choose code to import or places to reach, and a replay needs no limit on waiting.
_split = partial(_flag, "split prefill and decode", replayed=False)
_tier = partial(_flag, "second cache tier", replayed=False)
_images = partial(_flag, "images", replayed=False)

_POSITIVE = {"gt": 0, "le": 1e9}
_NOT_NEGATIVE = {"ge": 0, "le": 1e9}


class Settings(_Base, frozen=True, kw_only=True):
    model_path: str
    revision: str | None = _model(None, "a branch, tag or commit on the hub", "REV", unset="main")
    tokenizer_path: str | None = _model(None, "a hub id or folder", "PATH", unset="the model's")
    served_model_name: str | None = _model(None, "the name that clients see", "NAME", unset="MODEL")
    model_aliases: tuple[str, ...] = _model((), "other names that it answers to; '*' is any name", "NAME")
    weight_version: str = _model("default", "what replies call these weights", "NAME")
    context_length: int | None = _model(None, "tokens in a prompt and its reply", unset="the checkpoint's")
    is_embedding: bool = _model(False, "serve a generative checkpoint as an embedding model")
    truncate_inputs: bool = _model(False, "cut an input to embed, classify or rerank that is too long")
    rerank_format: Literal["sglang", "cohere"] = _model("sglang", "the shape of /v1/rerank's reply")
    dtype: Literal["auto", "bfloat16"] = _model("auto", "round the unquantized matrices while loading")
    quantization: Quantization | None = _model(None, "convert the weights while loading")
    kv_cache_dtype: Literal["auto", "bf16", "bfloat16", "int8"] = _model(
        "auto", "how keys and values are kept; auto is bfloat16", parse="kv_cache_dtype"
    )
    threads: int | None = _model(None, "compute threads", unset="the CPUs that are allowed", replayed=False)

    device: Literal["cpu", "cuda", "auto"] = _gpu("cpu", "auto takes a GPU if there is one")
    mem_fraction_static: float | None = _gpu(
        None,
        "the share of memory for weights and the KV pool",
        "F",
        unset=DEFAULT_MEM_FRACTION,
        bounds={"gt": 0, "le": 1},
    )
    cuda_graph_max_bs_decode: int | None = _gpu(
        None, "the most rows in a CUDA graph", unset=DEFAULT_CUDA_GRAPH_ROWS, bounds={"gt": 0, "le": 4096}
    )
    disable_cuda_graph: bool = _gpu(False, "launch every step's kernels one by one")
    disable_overlap_schedule: bool = _gpu(False, "finish each step before planning the next")

    dp_size: int = _cluster(
        1,
        "replicas of the model",
        bounds={"gt": 0, "le": 1024},
        aliases=("--dp", "--data-parallel-size"),
        replayed=False,
    )
    load_balance_method: Literal["auto", "round_robin", "total_requests", "total_tokens", "cache_aware"] = (
        _cluster("auto", "which replica gets a request; auto is cache_aware")
    )
    tp_size: int = _cluster(
        1, "shards of each replica", bounds={"gt": 0, "le": 64}, aliases=("--tp", "--tensor-parallel-size")
    )
    tp_backend: Literal["auto", "shared_memory", "gloo", "nccl"] = _cluster(
        "auto", "how shards exchange rows; auto is shared_memory on CPUs and nccl on GPUs"
    )
    ray_address: str | None = _cluster(
        None, "run the workers on this Ray cluster: HOST:PORT or auto", "ADDRESS", replayed=False
    )
    cluster_secret: str | None = _cluster(
        None, "authenticates links between machines", "KEY", parse="key", replayed=False
    )

    max_running_requests: int = _scheduling(256, "the most sequences in a step")
    max_total_tokens: int | None = _scheduling(None, "the KV pool's size", unset="from free memory")
    chunked_prefill_size: int | None = _scheduling(
        None,
        "the most prompt tokens in a step, or -1 for no limit",
        unset=f"{DEFAULT_CHUNK_TOKENS}, or fewer while streams run",
        parse="integer",
    )
    disable_radix_cache: bool = _scheduling(False, "do not reuse prompt prefixes")
    schedule_policy: Literal["fcfs", "lpm", "priority"] = _scheduling("fcfs", "which request starts first")
    max_num_partial_prefills: int | None = _scheduling(
        None, "prompts that may be partly read at once", unset="no limit"
    )
    max_long_partial_prefills: int | None = _scheduling(
        None, "how many of those may be long", unset=DEFAULT_LONG_PARTIAL_PREFILLS
    )
    long_prefill_token_threshold: int | None = _scheduling(
        None, "the length above which a prompt is long", unset=DEFAULT_LONG_PROMPT_TOKENS, parse="integer"
    )
    max_queued_requests: int | None = _scheduling(
        None, "refuse a request when this many are waiting", unset="no limit", parse="integer", replayed=False
    )
    request_memory: float | None = _scheduling(
        None,
        "the memory that all requests share, outside the KV pool",
        "GB",
        unset=DEFAULT_REQUEST_MEMORY_GB,
        bounds=_POSITIVE,
        replayed=False,
    )
    queue_timeout: float | None = _scheduling(
        None, "fail a request that waits this long for its first step", "SECONDS", replayed=False
    )

    speculative_algorithm: Literal["NONE", "NGRAM", "STANDALONE", "EAGLE", "EAGLE3", "NEXTN", "MTP"] = (
        _speculation("NGRAM", "what drafts tokens; NEXTN or MTP is the model's own head", parse="upper_case")
    )
    speculative_draft_model_path: str | None = _speculation(None, "the draft model or head", "MODEL")
    speculative_draft_model_quantization: Literal["int8", "int4", "unquant"] | None = _speculation(
        None, "its precision", unset="by algorithm"
    )
    speculative_draft_vocab_size: int | None = _speculation(
        None, "draft only the tokens with ids below this, which is quicker", unset="all"
    )
    speculative_num_steps: int | None = _speculation(
        None, "the most tokens on one path of a draft", unset="by algorithm"
    )
    speculative_eagle_topk: int | None = _speculation(
        None, "branches at each token; 1 is a chain", unset="by algorithm"
    )
    speculative_num_draft_tokens: int | None = _speculation(
        None, "the most tokens in a draft, plus one", unset="by algorithm"
    )

    disaggregation_mode: Literal["null", "prefill", "decode", "both"] = _split("null", "this server's role")
    disaggregation_bootstrap_host: str | None = _split(None, "where prefill listens", "HOST", unset="--host")
    disaggregation_bootstrap_port: int = _split(
        DEFAULT_BOOTSTRAP_PORT, "its port", "PORT", bounds={"ge": 0, "le": 65535}, parse="port"
    )
    disaggregation_timeout: float | None = _split(
        None, "the wait for the other side", "SECONDS", unset=DEFAULT_DISAGGREGATION_SECONDS, bounds=_POSITIVE
    )

    enable_hierarchical_cache: bool = _tier(False, "keep prefixes that the KV pool evicts")
    hicache_size: float | None = _tier(
        None, "host memory for them; overrides the ratio", "GB", bounds=_NOT_NEGATIVE
    )
    hicache_ratio: float | None = _tier(
        None, "the same, in KV pools", "F", unset=f"{DEFAULT_HICACHE_RATIO}, if it fits", bounds=_NOT_NEGATIVE
    )
    hicache_storage_dir: str | None = _tier(
        None, "also keep prefixes on disk, across restarts", "FOLDER", is_path=True
    )
    hicache_storage_size: float | None = _tier(
        None, "the folder's limit", "GB", unset=DEFAULT_HICACHE_STORAGE_GB, bounds=_POSITIVE
    )

    watchdog_timeout: float = _operations(
        300.0, "replace a worker that has work and makes no step for this long", "SECONDS", bounds=_POSITIVE
    )
    slow_reader_timeout: float = _operations(
        300.0, "abort a reply that nobody reads for this long", "SECONDS", bounds=_POSITIVE
    )
    log_interval: float = _operations(10.0, "the time between throughput lines", "SECONDS", bounds=_POSITIVE)
    enable_memory_saver: bool = _operations(False, "only reported; memory can always be released")
    enable_trace: bool = _operations(False, "send OpenTelemetry spans", replayed=False)
    otlp_traces_endpoint: str | None = _operations(
        None, "their collector", "ADDRESS", unset="localhost:4317", replayed=False
    )
    crash_dump_folder: str | None = _operations(
        None, "save recent and running requests here after a crash", "FOLDER", is_path=True, replayed=False
    )

    mmproj: str | None = _images(
        None,
        "the GGUF file of the vision tower",
        "FILE",
        unset="the one beside the model",
        is_path=True,
        replayed=True,
    )
    image_max_tokens: int | None = _images(
        None,
        "the most tokens that an image is scaled to; 0 loads no tower",
        unset=f"the checkpoint's, up to {DEFAULT_IMAGE_TOKENS} for Qwen",
        bounds={"ge": 0, "le": 16384},
        parse="integer",
        replayed=True,
    )
    allowed_media_domains: tuple[str, ...] = _images((), "hosts that image URLs may name", "HOST[:PORT]")
    allowed_local_media_path: str | None = _images(
        None, "where requests may read images", "FOLDER", is_path=True
    )

    lora_paths: tuple[str, ...] | dict[str, str] = _lora((), "PEFT adapters' folders or hub ids", "NAME=PATH")
    max_lora_rank: int | None = _lora(
        None, "refuse adapters of a higher rank", unset="no limit", bounds={"gt": 0}
    )
    max_loras_per_batch: int | None = _lora(None, "adapters in one step", unset="no limit", bounds={"gt": 0})

    chat_template: str | None = _chat(
        None, "a Jinja template", "FILE", unset="the checkpoint's", is_path=True
    )
    tool_call_parser: str | None = _chat(
        None, "such as hermes, llama3 or mistral", "NAME", unset="from the template"
    )
    reasoning_parser: str | None = _chat(
        None, "such as qwen3 or deepseek-r1", "NAME", unset="from the template"
    )
    sampling_defaults: Literal["model", "openai"] = _chat(
        "model", "whether generation_config.json fills in what a request leaves out"
    )
    preferred_sampling_params: dict[str, Any] | None = _chat(
        None,
        "sampling options for requests that leave them out",
        "JSON",
        parse="json_object",
        aliases=("--default-sampling-params",),
    )
    default_chat_template_kwargs: dict[str, Any] | None = _chat(
        None, "template variables for requests that leave them out", "JSON", parse="json_object"
    )
    tempered_logprobs: bool = _chat(
        False, "report a sampled reply's logprobs after penalties and temperature"
    )
    logit_processors: tuple[str, ...] = _chat(
        (),
        "functions that a request may name; an entry point's name also works",
        "NAME=MODULE:ATTRIBUTE",
        replayed=False,
    )


FLAGS = {name: flag for name, flag in vars(Settings).items() if isinstance(flag, Flag)}
"""Every setting but `model_path`, which has no default."""
