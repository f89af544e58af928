"""Compiles all that the back end launches, for a GPU that is not here. Prints JSON for each kernel."""

import json
import re
import sys
from dataclasses import replace
from unittest import mock

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from tests.backends.cuda import graphs
from tests.graph.parts import attention, mixture_of
from tokenloom._backends.cuda.backend import CudaBackend
from tokenloom._backends.cuda.interpreter import InterpretedDevice
from tokenloom._backends.cuda.runner import CudaRunner
from tokenloom._backends.runner import LowRank, Span
from tokenloom._graph.fusion import Heads
from tokenloom._graph.graph import Graph
from tokenloom._graph.ops import (
    Activate,
    Add,
    Embed,
    Expert,
    Linear,
    Lookup,
    Normalize,
    Retain,
    Rope,
    Supplied,
    gated,
)
from tokenloom._protocol.cache_groups import GroupPages
from tokenloom._protocol.config import EngineConfig

SIZES = {"INPUTS", "WIDTH", "PADDED_INPUTS", "PADDED_OUTPUTS"}


def carried_bounds(ttir):
    """The values that one loop carries from turn to turn and another takes as a bound."""
    carried = re.findall(r"(%\w+) = ", " ".join(re.findall(r"iter_args\((.*?)\)", ttir)))
    bounds = re.findall(r"scf\.for %\w+ = (\S+) to (\S+) step (\S+)", ttir)
    return sorted(set(carried).intersection(name for loop in bounds for name in loop))


class AbsentDriver:
    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


class CompilingDevice(InterpretedDevice):
    """Its tensors have no memory, so the shapes can be a real model's."""

    def __init__(self, model):
        super().__init__()
        self.place = torch.device("meta")
        self._model, self._seen = model, set()

    def launch(self, kernel, grid, *arguments, **constants):
        if kernel.__name__ == "_product":  # most of the time goes here, and sizes alone change little
            kind = [getattr(argument, "dtype", None) for argument in arguments]
            kind += [value for name, value in constants.items() if name not in SIZES]
            if tuple(kind) in self._seen:
                return
            self._seen.add(tuple(kind))
        compiled = kernel.warmup(*arguments, grid=grid, enable_fp_fusion=False, **constants)
        if compiled.hash not in self._seen:
            self._seen.add(compiled.hash)
            ptx = compiled.asm["ptx"]
            instructions = re.findall(r"\b(wgmma|mma)\.\S*?\.(m\d+)n\d+(k\d+)\S*bf16", ptx)
            facts = {
                "model": self._model,
                "name": kernel.__name__,
                "shared": compiled.metadata.shared,
                "instructions": sorted({" ".join(each) for each in instructions}),
                # A loop that waits for all of its copies loads nothing while it multiplies.
                "is_pipelined": bool(re.search(r"cp\.async\.wait_group\s+[1-9]", ptx)),
                "carried_bounds": carried_bounds(compiled.asm["ttir"]),
            }
            print(json.dumps(facts), flush=True)

    def upload(self, array, target=None):
        return torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), device="meta")


class Unread(graphs.RandomWeight):
    def read(self):
        return np.empty((self.shape[0], 2 * self.shape[1]), np.uint8)


class Parts(graphs.Parts):
    def weight(self, *shape):
        return Unread(shape, 0)


def llama_8b_layer():
    parts, width, inner, vocab = Parts(), 4096, 14336, 128256
    x = Embed(parts.weight(vocab, width))
    qkv = Linear("qkv", Normalize(x, parts.norm(width)), [parts.projection(6144, width)])
    attended = attention(qkv, Heads(32, 8, 128, Rope((1.0,) * 64)))
    x = Add(x, Linear("out", attended, [parts.projection(width, width)]))
    gate = parts.projection(inner, width)
    widened = gated("gate/up", Normalize(x, parts.norm(width)), gate, gate, "silu")
    x = Add(x, Linear("down", widened, [parts.projection(width, inner)]))
    return Graph(x, parts.norm(width), parts.weight(vocab, width))


def every_option():
    """The largest heads, and the branches that Llama leaves out."""
    parts, width = Parts(), 1024
    first = Add(Embed(parts.weight(8, width)), Lookup(parts.weight(8, width), "position"))
    qkv = Linear(
        "qkv", Normalize(first, parts.norm(width, True)), [parts.projection(2048, width, "qkv", True)]
    )
    heads = Heads(4, 2, 256, Rope((1.0,) * 32), window=512)
    heads = replace(heads, query_norm=parts.norm(256), key_norm=parts.norm(256))
    x = Add(first, Normalize(attention(Activate(qkv, "gelu"), heads), parts.norm(width)))
    expert = Expert(parts.projection(768, width), parts.projection(768, width), parts.projection(width, 768))
    mixed = mixture_of(Normalize(x, parts.norm(width)), parts.projection(12, width), [expert] * 12, 4, True)
    return Graph(Add(x, mixed), retain=Retain(first))


def qwen_layers():
    parts = Parts()
    x = Add(Embed(parts.weight(8, 2048)), Supplied(2048, optional=True))
    return Graph(graphs.qwen_layers(parts, x, (16, 32, 128, 128), Heads(16, 2, 256), 512))


def load(describe):
    backend = CudaBackend(CompilingDevice(describe.__name__), describe(), EngineConfig(model_path=""))
    return backend.load(128, lambda done, total: None)


def main(capability):
    triton.runtime.driver.set_active(AbsentDriver(capability))
    load(llama_8b_layer)
    with mock.patch.object(CudaRunner, "compile"):  # one tile will do
        runner, hybrid = load(every_option), load(qwen_layers)
    runner.add_adapter(1, {"qkv": LowRank(np.zeros((8, 1024), np.float32), np.zeros((2048, 8), np.float32))})
    runner.forward([Span([0], 0, [0], adapter=1)], [])
    # Recorded, too long for that, and accepted.
    state = list(range(hybrid._program.state_pages))
    for rows, is_draft in (1, False), (257, False), (17, True):
        hybrid.forward([Span([0] * rows, 0, [0] * 9, groups=GroupPages([], state, (), is_draft))], [])
    hybrid.accept([(0, 1)])


if __name__ == "__main__":
    main(int(sys.argv[1]))
