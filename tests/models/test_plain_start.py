"""What a plain Llama costs to start, and the benchmark that starts a worker by hand."""

import re
import subprocess
import sys

import pytest

from tests.models.tiny import save_llama
from tests.support import PROJECT

LOAD = """
import sys
from tokenloom._models.loader import load_model
from tokenloom._protocol.config import EngineConfig
load_model(EngineConfig(model_path=sys.argv[1], threads=1, max_total_tokens=64), lambda done, total: None)
print(*sys.modules)
"""


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    save_llama(folder)
    return folder


def test_a_llama_imports_no_other_family_and_no_feature_that_is_off(llama):
    loaded = subprocess.check_output([sys.executable, "-c", LOAD, llama], text=True).split()
    ours = {name.rpartition(".")[2] for name in loaded if re.match(r"tokenloom\._(models|backends)\.", name)}
    assert "llama" in ours
    assert not ours & {"bert", "cuda", "eagle", "idefics3", "lora", "mistral", "pooled", "sharding"}


def test_the_benchmark_of_pythons_share_still_fits_the_worker(llama):
    script = PROJECT / "benchmarks/python_share.py"
    output = subprocess.check_output([sys.executable, script, llama], text=True)
    assert re.findall(r"(\d+) streams: \d+ us", output) == ["1", "16"]
