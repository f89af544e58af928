"""Opens the back end that a configuration asks for, so that models need not know any."""

import os
import sys
from importlib.util import find_spec

from msgspec.structs import replace

from tokenloom._backends.backend import Backend
from tokenloom._graph.graph import Graph
from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.errors import StartupError

_GPU_ONLY = ("mem_fraction_static", "cuda_graph_max_bs_decode")


def settle_device(config: EngineConfig) -> EngineConfig:
    """The settings with `auto` decided, which the log is told. Refuses what the device cannot do."""
    return _settle_shards(_settle_device(config))


def _settle_device(config: EngineConfig) -> EngineConfig:
    if config.device == "cpu":
        for name in _GPU_ONLY:
            if getattr(config, name) is not None:
                raise StartupError(f"--{name.replace('_', '-')} needs --device cuda or auto.")
        return config
    obstacle = _why_no_gpu(may_interpret=config.device == "cuda")
    if config.device == "auto":
        _log(f"--device auto took cpu: {obstacle}." if obstacle else "--device auto took cuda.")
        if obstacle:
            return replace(config, device="cpu")
    elif obstacle:
        raise StartupError(f"--device cuda cannot run: {obstacle}.")
    for name in ("quantization", "speculative_draft_model_quantization"):
        if getattr(config, name) not in (None, "unquant"):
            raise StartupError(f"--{name.replace('_', '-')} does not work with --device cuda.")
    if config.kv_format != "bfloat16":
        raise StartupError(f"--kv-cache-dtype {config.kv_format} does not work with --device cuda.")
    _log("Models with recurrent layers, such as Qwen3.5, have not been shown to keep their bits on a GPU.")
    return replace(config, device="cuda")


def _settle_shards(config: EngineConfig) -> EngineConfig:
    if config.tp_size == 1:
        if config.tp_backend != "auto":
            raise StartupError("--tp-backend needs a --tp-size above 1.")
        return config
    has_gpus = config.device == "cuda" and os.environ.get("TRITON_INTERPRET") != "1"
    usable = ("shared_memory", "gloo") if config.device == "cpu" else ("nccl",) if has_gpus else ("gloo",)
    chosen = usable[0] if config.tp_backend == "auto" else config.tp_backend
    if chosen not in usable:
        raise StartupError(f"--tp-backend {chosen} does not work on this device; {usable[0]} does.")
    if chosen == "gloo" and find_spec("torch") is None:
        raise StartupError("--tp-backend gloo needs torch: pip install 'tokenloom[torch]'.")
    if config.device == "cuda" and config.cuda_graph_max_bs_decode is not None:
        raise StartupError("--cuda-graph-max-bs-decode does not work with --tp-size, which uses no graphs.")
    if has_gpus:
        import torch

        if (count := torch.cuda.device_count()) < config.tp_size:
            raise StartupError(f"--tp-size {config.tp_size} needs a GPU for each shard, and sees {count}.")
    return replace(config, tp_backend=chosen)


def open_backend(config: EngineConfig, graph: Graph) -> Backend:
    """`config` has been through `settle_device`."""
    if config.device == "cuda":
        from tokenloom._backends.cuda.backend import CudaBackend
        from tokenloom._backends.cuda.startup import open_gpu

        return CudaBackend(open_gpu(config.threads), graph, config)

    from tokenloom._backends.cpu.backend import CpuBackend

    return CpuBackend.open(config, graph)


def available_bytes(config: EngineConfig) -> int:
    if config.device == "cuda":
        from tokenloom._backends.cuda import backend
        from tokenloom._backends.cuda.startup import open_gpu

        return backend.available_bytes(open_gpu(config.threads), config)
    from tokenloom._backends.cpu import machine

    return machine.available_bytes()


def return_device_memory() -> None:
    """torch keeps the memory of a model that has been dropped until it is asked for it."""
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()


def _why_no_gpu(may_interpret: bool) -> str | None:
    if missing := [name for name in ("torch", "triton") if find_spec(name) is None]:
        return f"{' and '.join(missing)} must be installed, with pip install 'tokenloom[torch]'"
    if may_interpret and os.environ.get("TRITON_INTERPRET") == "1":
        return None
    import torch

    if torch.version.cuda is None:
        return f"torch {torch.__version__} is built without CUDA, so install a CUDA build from pytorch.org"
    if not torch.cuda.is_available():
        return "torch sees no GPU, so install NVIDIA's driver and check CUDA_VISIBLE_DEVICES"
    if torch.cuda.get_device_capability() < (8, 0):
        return f"the {torch.cuda.get_device_name()} lacks bfloat16, which needs compute capability 8.0"
    return None


def _log(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
