"""A back end that is only asked for sizes, and so is worth neither threads nor tuning."""

from tokenloom._backends.cpu import _core
from tokenloom._backends.cpu.backend import CpuBackend
from tokenloom._backends.cpu.tuning import open_device
from tokenloom._graph.graph import Graph
from tokenloom._protocol.config import EngineConfig


def open_for_sizing(config: EngineConfig, graph: Graph) -> CpuBackend:
    bfloat16, kv_format = config.dtype == "bfloat16", _core.KvFormat[config.kv_format]
    return CpuBackend(open_device(1), graph, config.quantization, bfloat16=bfloat16, kv_format=kv_format)
