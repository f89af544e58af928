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

from tests.cuda import graphs
from tokenloom._backends.cuda.backend import CudaBackend
from tokenloom._backends.cuda.interpreter import InterpretedDevice
from tokenloom._backends.cuda.runner import CudaRunner
from tokenloom._backends.graph import Expert, Heads, Mixture, Rope
from tokenloom._backends.runner import LowRank, Span
from tokenloom._protocol.config import EngineConfig

SIZES = {"INPUTS", "WIDTH", "PADDED_INPUTS", "PADDED_OUTPUTS"}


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


def llama_8b_layer(graph):
    parts, width, inner, vocab = Parts(), 4096, 14336, 128256
    x = graph.embed(parts.weight(vocab, width))
    qkv = graph.linear("qkv", x, [parts.projection(6144, width)], parts.norm(width))
    attended = graph.attention(qkv, Heads(32, 8, 128, Rope((1.0,) * 64)))
    graph.add_linear("out", x, attended, parts.projection(width, width))
    gate = parts.projection(inner, width)
    gated = graph.gated("gate/up", x, gate, gate, parts.norm(width), "silu")
    graph.add_linear("down", x, gated, parts.projection(width, inner))
    graph.head(x, parts.weight(vocab, width), parts.norm(width))


def every_option(graph):
    """The largest heads, and the branches that Llama leaves out."""
    parts, width = Parts(), 1024
    x = graph.embed(parts.weight(8, width))
    graph.add_lookup(x, parts.weight(8, width), "position")
    graph.retain(x)
    qkv = graph.linear(
        "qkv", x, [parts.projection(2048, width, "qkv", True)], parts.norm(width, True), "gelu"
    )
    heads = Heads(4, 2, 256, Rope((1.0,) * 32), window=512)
    attended = graph.attention(qkv, replace(heads, query_norm=parts.norm(256), key_norm=parts.norm(256)))
    graph.add(x, attended, parts.norm(width))
    expert = Expert(parts.projection(768, width), parts.projection(768, width), parts.projection(width, 768))
    graph.add_mixture(
        "experts", x, Mixture(parts.projection(12, width), [expert] * 12, 4, True), parts.norm(width)
    )
    graph.head(x, None, None)


def load(describe):
    backend = CudaBackend(CompilingDevice(describe.__name__), EngineConfig(model_path=""))
    describe(backend)
    return backend.load(1, lambda done, total: None)


def main(capability):
    triton.runtime.driver.set_active(AbsentDriver(capability))
    load(llama_8b_layer)
    with mock.patch.object(CudaRunner, "compile"):  # one tile will do
        runner = load(every_option)
    runner.add_adapter(1, {"qkv": LowRank(np.zeros((8, 1024), np.float32), np.zeros((2048, 8), np.float32))})
    runner.forward([Span([0], 0, [0], adapter=1)], [])


if __name__ == "__main__":
    main(int(sys.argv[1]))
