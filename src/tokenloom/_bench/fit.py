"""What `tokenloom fit` estimates from headers: a model's memory, context and speed on this machine."""

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tokenloom._backends.cpu import _core
from tokenloom._backends.cpu.packing import packed_bytes, packed_format
from tokenloom._backends.cpu.sizing import open_for_sizing
from tokenloom._backends.cpu.tuning import open_device
from tokenloom._bench.profile import read_rate
from tokenloom._graph.fusion import Mixture, Product, fuse
from tokenloom._graph.graph import Graph
from tokenloom._graph.weights import Weight
from tokenloom._models.footprint import footprint_of, row_bytes
from tokenloom._models.loader import open_model
from tokenloom._protocol.config import PAGE_TOKENS, EngineConfig
from tokenloom._protocol.footprint import LEAST_FURTHER_STATES, SERVER_BYTES, ModelTask

CHAT_TOKENS = 512  # the context at which the memory and speed are given
# What whole steps reach in `tokenloom profile`, and what Python adds to each.
_SHARE_OF_BANDWIDTH, _SHARE_OF_PEAK, _STEP_SECONDS = 0.85, 0.65, 0.0003
_PROBE_MIB = 1024  # far larger than any last-level cache in use
_ROUNDS = 5

_USEFUL_CONTEXT, _READING_SPEED, _FEWEST_GOOD_BITS = 8192, 15, 4


@dataclass(frozen=True)
class Estimate:
    choice: str  # a precision, or the label of a GGUF file
    task: ModelTask
    weight_bytes: int
    memory_bytes: int  # of all of the server's processes, with one short chat or input
    bytes_per_token: int  # of context
    bits_per_weight: float
    context: int  # that fits; 0 if the model does not
    full_context: int
    tokens_per_second: float  # that one stream is given, or that a model which gives vectors reads


class Machine:
    """Its limits are measured as `tokenloom profile` measures them."""

    def __init__(self, threads: int | None, free_bytes: int) -> None:
        self.device = device = open_device(threads)
        self.free_bytes = free_bytes
        memory = np.ones((min(_PROBE_MIB, max(free_bytes >> 22, 64)), 1 << 20), np.uint8)
        self.bytes_per_second = statistics.median(read_rate(device, memory) for _ in range(_ROUNDS))

    def operations_per_second(self, format: _core.Format) -> float:
        return statistics.median(self.device.multiply_rate(format) for _ in range(3))


def estimate(choice: str, config: EngineConfig, machine: Machine, room: int) -> Estimate:
    """`room` is the memory that the server may take."""
    opened = open_model(config, opener=open_for_sizing)
    size = footprint_of(config, opened)
    bfloat16 = config.dtype == "bfloat16"
    read_bytes, weights = 0.0, Counter[_core.Format]()
    for weight, share in _read_by_one_token(opened.graph):
        is_head = weight is opened.graph.output
        quantization = "int8" if is_head and config.quantization else config.quantization
        read_bytes += share * packed_bytes(weight, quantization, bfloat16)
        weights[packed_format(weight, quantization, bfloat16)] += int(
            share * weight.shape[0] * weight.shape[1]
        )
    cache_bytes = size.block_bytes * min(CHAT_TOKENS, size.context_length) // PAGE_TOKENS + size.state_bytes
    computing = sum(2 * count / machine.operations_per_second(format) for format, count in weights.items())
    seconds, memory = computing / _SHARE_OF_PEAK, SERVER_BYTES + size.process_bytes + size.weight_bytes
    if size.task == "generate":
        reading = (read_bytes + cache_bytes) / machine.bytes_per_second / _SHARE_OF_BANDWIDTH
        seconds = max(seconds, reading) + _STEP_SECONDS
        memory += (
            row_bytes(opened, CHAT_TOKENS) + LEAST_FURTHER_STATES * size.state_bytes
        )  # the prompt's snapshots
    return Estimate(
        choice=choice,
        task=size.task,
        weight_bytes=size.weight_bytes,
        memory_bytes=memory + cache_bytes,
        bytes_per_token=size.block_bytes // PAGE_TOKENS,
        bits_per_weight=round(8 * read_bytes / weights.total(), 1),
        context=size.tokens_in(room - SERVER_BYTES, size.context_length),
        full_context=size.context_length,
        tokens_per_second=round(1 / seconds, 1),
    )


def recommend(estimates: Sequence[Estimate]) -> tuple[Estimate, str] | None:
    """The choice, and the reason for it. None if nothing fits."""
    fitting = [each for each in estimates if each.context]
    roomy = [each for each in fitting if each.context >= min(each.full_context, _USEFUL_CONTEXT)]
    good = [each for each in roomy if each.bits_per_weight >= _FEWEST_GOOD_BITS]
    if quick := [each for each in good if each.tokens_per_second >= _READING_SPEED]:
        reason = f"the most precise that has room for a useful context and gives {_READING_SPEED} tokens/s"
        return max(quick, key=lambda each: each.bits_per_weight), reason
    if good:
        reason = (
            f"the fastest that has room for a useful context and at least {_FEWEST_GOOD_BITS} bits a weight"
        )
        return max(good, key=lambda each: each.tokens_per_second), reason
    if roomy:
        return max(roomy, key=lambda each: each.bits_per_weight), "the most precise with a useful context"
    return (
        (max(fitting, key=lambda each: each.context), "the one with the longest context") if fitting else None
    )


def _read_by_one_token(graph: Graph) -> list[tuple[Weight, float]]:
    """Each matrix, and the chance that a token is multiplied by it."""
    read: list[tuple[Weight, float]] = [] if graph.output is None else [(graph.output, 1)]
    for op in fuse(graph).ops:
        if isinstance(op, Product):
            read += [(part.weight, 1) for part in op.parts]
        elif isinstance(op, Mixture):
            share = op.routing.chosen / len(op.experts)
            read.append((op.routing.router.weight, 1))
            read += [(part.weight, share) for each in op.experts for part in (each.gate, each.up, each.down)]
    return read
