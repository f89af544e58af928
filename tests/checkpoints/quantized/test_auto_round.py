"""GPTQ and AWQ checkpoints that AutoRound writes, against the model that it rounded."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.checkpoints.quantized.oracle import check_served, check_values
from tests.models.tiny import save_llama

MIXED = {
    "model.layers.0.mlp.down_proj": {"bits": 8, "group_size": 64},
    "model.layers.0.self_attn.k_proj": {"bits": 16},
}
CASES = {
    "gptq": ("auto_gptq", {"group_size": 32, "layer_config": MIXED}),
    "gptq with zeros": ("auto_gptq", {"group_size": 64, "sym": False}),
    "awq": ("auto_awq", {"group_size": 32, "sym": False}),
    "its own": ("auto_round", {"group_size": 32, "layer_config": MIXED}),
    "its own with zeros": ("auto_round", {"scheme": "W2A16", "group_size": 32, "sym": False}),
}


@pytest.fixture(scope="module")
def written(tmp_path_factory, model_dir):
    root, script = tmp_path_factory.mktemp("auto-round"), Path(__file__).with_name("write_with_auto_round.py")
    save_llama(root / "source", intermediate_size=256, num_hidden_layers=1)
    command = [sys.executable, script, root / "source", model_dir, root, json.dumps(CASES)]
    subprocess.run(command, check=True, cwd=root, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    return root


@pytest.mark.parametrize("case", CASES)
def test_the_values_are_those_that_it_rounded_to(written, case):
    assert len(check_values(written / case, written / f"{case} plain")) >= 6


@pytest.mark.parametrize("case", ["gptq", "awq"])
def test_it_is_served_as_the_rounded_model(written, case):
    check_served(written / case, written / f"{case} plain")
