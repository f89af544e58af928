import subprocess
import sys

import pytest

from tests.checkpoints.quantized.packers import quantize
from tests.models.tiny import load, logits_of, save_llama
from tokenloom._checkpoints.tensor import Tensor
from tokenloom._protocol.errors import StartupError


@pytest.fixture
def folder(tmp_path):
    save_llama(tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture
def entries(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENLOOM_CACHE_DIR", str(tmp_path / "cache"))
    return lambda: {path: path.read_bytes() for path in sorted((tmp_path / "cache").glob("weights/*"))}


def bits(folder):
    return logits_of(load(folder, quantization="int4"), [1, 2, 3]).tobytes()


def test_a_second_load_reads_no_matrix(folder, entries, monkeypatch):
    expected, read, shapes = bits(folder), Tensor.read, []
    assert len(entries()) == 10
    monkeypatch.setattr(Tensor, "read", lambda tensor: shapes.append(tensor.shape) or read(tensor))
    assert bits(folder) == expected
    assert set(shapes) == {(128,)}


@pytest.mark.parametrize(
    ("case", "count"), [("awq", 8), ("gptq desc_act", 14)]
)  # unlike orders are not joined
def test_rearranged_codes_are_kept_and_rebuilt_if_damaged(folder, entries, monkeypatch, case, count):
    save_llama(folder, intermediate_size=224)
    quantize(folder, case)

    def bits():
        return logits_of(load(folder), [1, 2, 3]).tobytes()

    expected, kept = bits(), entries()
    assert len(kept) == count
    with monkeypatch.context() as patch:
        patch.setattr("tokenloom._checkpoints.quantized.codes.transposed", None)
        assert bits() == expected
    for path, data in kept.items():
        path.write_bytes(data[:40] + b"\xff" * (len(data) - 40))
    assert bits() == expected
    assert entries() == kept


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-1],
        lambda data: data + b"\0",
        lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
        lambda data: data.replace(b"weights 1", b"weights 2"),
        lambda data: b"",
    ],
)
def test_damaged_entries_are_rebuilt(folder, entries, damage):
    expected, clean = bits(folder), entries()
    for path, data in list(clean.items())[::2]:
        path.write_bytes(damage(data))
    assert bits(folder) == expected
    assert entries() == clean


def test_a_checkpoint_rewritten_in_place_is_converted_again(folder, entries, monkeypatch):
    before = bits(folder)
    save_llama(folder, edit=lambda model: model.model.layers[1].mlp.down_proj.weight.neg_())
    after = bits(folder)
    monkeypatch.setenv("TOKENLOOM_CACHE_GIB", "0")
    assert before != after == bits(folder)


@pytest.mark.parametrize("limit", [100_000, 400_000])
def test_the_cache_stays_within_its_limit(folder, entries, monkeypatch, limit):
    monkeypatch.setenv("TOKENLOOM_CACHE_GIB", str(limit / 2**30))
    for _ in range(3):
        before = set(entries())
        save_llama(folder)
        bits(folder)
        assert sum(map(len, entries().values())) <= limit
        assert set(entries()) - before


def test_an_unwritable_cache_costs_only_time(folder, entries, monkeypatch):
    expected = bits(folder)
    monkeypatch.setenv("TOKENLOOM_CACHE_DIR", str(folder / "config.json"))
    assert bits(folder) == expected


def test_a_bad_limit_is_refused(folder, monkeypatch):
    monkeypatch.setenv("TOKENLOOM_CACHE_GIB", "lots")
    with pytest.raises(StartupError, match="TOKENLOOM_CACHE_GIB"):
        bits(folder)


MEASURE_PEAK = """
import sys
from tokenloom._backends.cpu import backend
from tokenloom._models.loader import load_model
from tokenloom._protocol.config import EngineConfig
def peak():
    return next(int(line.split()[1]) for line in open("/proc/self/status") if "VmHWM" in line) * 1024
before = peak()
runner = load_model(EngineConfig(model_path=sys.argv[1], quantization="int4"), lambda *_: None).runner
print(peak() - before, sum(matrix.bytes.size for group in runner.matrices.values() for matrix in group))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_converting_holds_little_more_than_the_packed_weights(model_dir, entries):
    peak, packed = map(int, subprocess.check_output([sys.executable, "-c", MEASURE_PEAK, model_dir]).split())
    largest_tensor = 49152 * 576 * 2
    assert packed <= peak <= 1.2 * packed + largest_tensor
