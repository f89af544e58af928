import json
import subprocess
import sys

from tests.support import PROJECT

SOAK = PROJECT / "benchmarks/soak.py"


def test_a_short_soak_gives_the_right_bits_and_leaks_nothing(tiny_model):
    options = ["--seed", "1", "--requests", "300", "--cases", "35", "--both=--threads 1"]
    soak = subprocess.run([sys.executable, SOAK, tiny_model, *options], capture_output=True, text=True)
    assert soak.returncode == 0, soak.stdout + soak.stderr
    counts = json.loads(soak.stdout)["counts"]
    kinds = [f"exact {kind}" for kind in ("chat", "completion", "grpc", "native", "session", "tool")]
    assert all(counts[name] for name in [*kinds, "left", "retractions", "cached tokens"])
