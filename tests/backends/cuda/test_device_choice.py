import subprocess
import sys
from types import SimpleNamespace

import pytest

from tokenloom import Engine, StartupError
from tokenloom._backends import registry
from tokenloom._protocol.config import EngineConfig
from tokenloom._worker.stepping.overlap import may_overlap


def settle(**settings):
    return registry.settle_device(EngineConfig(model_path="", **settings))


@pytest.fixture
def machine(monkeypatch):
    def pretend(missing=(), cuda="13.0", has_gpu=True, capability=(9, 0)):
        gpu = SimpleNamespace(
            is_available=lambda: has_gpu,
            get_device_capability=lambda: capability,
            get_device_name=lambda: "T4",
        )
        torch = SimpleNamespace(__version__="2", version=SimpleNamespace(cuda=cuda), cuda=gpu)
        monkeypatch.setitem(sys.modules, "torch", torch)
        monkeypatch.setattr(registry, "find_spec", lambda name: None if name in missing else name)
        monkeypatch.delenv("TRITON_INTERPRET", raising=False)

    return pretend


@pytest.mark.parametrize(
    ("state", "advice"),
    [
        ({"missing": ["torch", "triton"]}, "pip install 'tokenloom[torch]'"),
        ({"missing": ["triton"]}, "triton must be installed"),
        ({"cuda": None}, "install a CUDA build"),
        ({"has_gpu": False}, "install NVIDIA's driver"),
        ({"capability": (7, 5)}, "T4 lacks bfloat16"),
    ],
)
def test_without_a_gpu_cuda_says_what_to_install_and_auto_takes_the_cpu(machine, capsys, state, advice):
    machine(**state)
    with pytest.raises(StartupError) as refusal:
        settle(device="cuda")
    assert advice in str(refusal.value)
    config = settle(device="auto", quantization="int8", mem_fraction_static=0.5)
    assert config.device == "cpu" and not may_overlap(config)
    log = capsys.readouterr().err
    assert "auto took cpu" in log and advice in log


def test_auto_takes_a_gpu_and_warns_of_recurrent_layers(machine, capsys):
    machine()
    config = settle(device="auto")
    assert config.device == "cuda" and may_overlap(config)
    log = capsys.readouterr().err
    assert "auto took cuda" in log and "not been shown to keep their bits" in log
    assert not may_overlap(settle(device="cuda", disable_overlap_schedule=True))
    assert not may_overlap(settle(device="cuda", speculative_algorithm="EAGLE"))


@pytest.mark.parametrize(
    ("device", "name", "value"),
    [
        ("cuda", "quantization", "int8"),
        ("auto", "quantization", "int4"),
        ("cuda", "speculative_draft_model_quantization", "int8"),
        ("cpu", "mem_fraction_static", 0.5),
        ("cpu", "cuda_graph_max_bs_decode", 8),
    ],
)
def test_what_a_device_cannot_do_is_refused_by_name(machine, device, name, value):
    machine()
    with pytest.raises(StartupError, match=f"--{name.replace('_', '-')} "):
        settle(device=device, **{name: value})


def test_an_engine_with_no_gpu_is_refused(model_dir, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(StartupError, match=r"--device cuda cannot run: .*install"):
        Engine(model_dir, device="cuda")


def test_the_cpu_needs_no_torch():
    code = """
import sys
import tokenloom._worker.process
from tokenloom._backends.registry import open_backend, return_device_memory, settle_device
from tokenloom._protocol.config import EngineConfig
from tokenloom._graph.graph import Graph
from tokenloom._graph.ops import Supplied
open_backend(settle_device(EngineConfig(model_path="", threads=1)), Graph(Supplied(1)))
return_device_memory()
assert not {"torch", "triton"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
