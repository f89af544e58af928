import re
import subprocess

import pytest

from tests.models.tiny import load, save_llama, save_model
from tests.support import TOKENLOOM
from tokenloom._backends.runner import Span
from tokenloom._bench import profile
from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.errors import StartupError


def test_profile_reports_every_op_against_the_limits(tmp_path):
    save_llama(tmp_path)
    options = ["--quantization", "int8", "--streams", "3", "--context", "300", "--prompt-tokens", "64"]
    report = subprocess.check_output([*TOKENLOOM, "profile", tmp_path, *options], text=True)
    assert "3 streams at 300 tokens" in report
    for op in ("qkv", "attention", "out", "gate/up", "down", "head", "step"):
        assert (
            len(re.findall(rf"^  {op} +[\d.]+ +[\d.]+% +[\d.]+ +\d+% +\d+ +\d+%$", report, re.MULTILINE)) == 3
        )


def test_only_chosen_experts_and_keys_in_the_window_count(tmp_path, monkeypatch, capsys):
    experts = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
    save_model(tmp_path, "qwen3_moe", **experts, use_sliding_window=True, sliding_window=50, head_dim=32)
    work = profile._work(load(tmp_path), [Span([1], 300, [])])
    layers, weights = 2, 2 * 3 * 48 * 128
    assert work["experts"].operations == layers * 2 * weights
    assert work["attention"].operations == layers * 4 * 50 * 128
    assert work["attention"].bytes == layers * 50 * 2 * 2 * 32 * 2

    monkeypatch.setattr(profile, "_ROUNDS", 1)
    monkeypatch.setattr(profile, "_SECONDS_PER_CASE", 0.2)
    profile.run(EngineConfig(model_path=str(tmp_path), threads=1), streams=2, context=64, prompt_tokens=8)
    assert len(re.findall(r"^  experts( +[\d.]+%?){6}$", capsys.readouterr().out, re.MULTILINE)) == 3


def test_an_estimate_says_so_and_shows_what_does_not_scale(tmp_path, monkeypatch, capsys):
    save_llama(tmp_path)
    monkeypatch.setattr(profile, "_SECONDS_PER_CASE", 0.1)
    monkeypatch.setattr(profile, "_COMPUTED_TOKENS", 64)
    profile.run(
        EngineConfig(model_path=str(tmp_path), threads=1), 2, context=300, prompt_tokens=64, cores=512
    )
    report = capsys.readouterr().out
    assert "an estimate for 512 cores, not a measurement" in report
    efficiencies = re.findall(r"^  step +[\d.]+ +[\d.]+ +100.0% +(\d+)%$", report, re.MULTILINE)
    assert len(efficiencies) == 3 and max(map(int, efficiencies)) < 25  # no op has a tenth as many tasks
    with pytest.raises(StartupError, match="--cores"):
        profile.run(EngineConfig(model_path=str(tmp_path)), cores=0)


def test_a_model_that_does_not_generate_is_refused(tmp_path):
    save_llama(tmp_path)
    with pytest.raises(StartupError, match="measures generation"):
        profile.run(EngineConfig(model_path=str(tmp_path), is_embedding=True))
