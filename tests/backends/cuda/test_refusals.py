"""An op or an option that has no CUDA kernel is refused by name, before any device is used."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from tests.backends.oracle import Parts
from tests.graph.parts import attention, delta_net, mixture_of
from tests.models import recent
from tokenloom._backends.cuda.backend import CudaBackend
from tokenloom._graph.fusion import Heads
from tokenloom._graph.graph import Graph
from tokenloom._graph.ops import (
    Add,
    Clamp,
    ClampedGate,
    Expert,
    Linear,
    Lookup,
    Rope,
    Scale,
    ScaleByPosition,
    Supplied,
)
from tokenloom._models.loader import load_model
from tokenloom._protocol.cache_groups import CacheGroups
from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.errors import StartupError

X, PARTS, HEADS = Supplied(48), Parts(), Heads(1, 1, 16)
SQUARE = PARTS.projection(48, 48)
EXPERTS = mixture_of(X, PARTS.projection(2, 48), [Expert(SQUARE, SQUARE, SQUARE)] * 2, 1, True)


def routed(**options):
    return Graph(Add(X, replace(EXPERTS, route=replace(EXPERTS.route, **options))))


def open_cuda(graph):
    return CudaBackend(SimpleNamespace(isa="", numerics=""), graph, EngineConfig(model_path=""))


@pytest.mark.parametrize(
    ("graph", "cause"),
    [
        (Graph(X, logit_scale=0.5), "scales or caps"),
        (Graph(X, logit_cap=30), "scales or caps"),
        (Graph(delta_net(X, PARTS)), "Convolution op, whose state needs"),
        (Graph(attention(X, replace(HEADS, sinks=PARTS.floats(1)))), "sinks"),
        (Graph(attention(X, replace(HEADS, causal=False, window=8))), "both sides"),
        (routed(scoring="sigmoid"), "sigmoid"),
        (routed(choice_bias=PARTS.floats(2)), "choice bias"),
        (routed(epsilon=1e-6), "epsilon"),
        (routed(gains=PARTS.floats(2)), "gains"),
        (routed(x=Linear("f", X, [SQUARE])), "input of its own"),
        (Graph(Add(X, replace(EXPERTS, activation=ClampedGate(7, 1.702)))), "not silu"),
        (Graph(Add(X, Lookup(SQUARE.weight, "token"))), "Lookup"),
        (Graph(attention(X, replace(HEADS, causal=False, rope=Rope((1, 1), axes=(0, 1))))), "in an image"),
        (Graph(Clamp(X, 0, 1)), "Clamp"),
        (Graph(Scale(X, 2)), "Scale"),
        (Graph(ScaleByPosition(X, 2, 0.1)), "ScaleByPosition"),
    ],
)
def test_what_has_no_kernel_is_refused(graph, cause):
    with pytest.raises(StartupError, match=f"--device cuda cannot run .*{cause}"):
        open_cuda(graph)


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("gemma4 E", {}, "caps its logits"),
        ("gemma4_unified", {"final_logit_softcapping": None}, "Scale op"),
        ("lfm2_moe", {}, "Route op"),
        ("gpt_oss", {}, "sinks"),
        ("granite", {"logits_scaling": 1.0}, "Scale op"),
        ("ministral3", {}, "ScaleByPosition op"),
    ],
)
def test_a_family_that_needs_such_an_op_is_refused(tmp_path, family, changes, cause):
    recent.save(tmp_path, family, **changes)
    with pytest.raises(StartupError, match=f"--device cuda cannot run .*{cause}"):
        load_model(EngineConfig(model_path=str(tmp_path)), print, opener=lambda _, graph: open_cuda(graph))


def test_windowed_layers_stay_in_the_full_group():
    layers = Add(attention(X, HEADS), attention(X, replace(HEADS, window=8)))
    assert open_cuda(Graph(layers, frees_windows=True)).cache_groups() == CacheGroups()
