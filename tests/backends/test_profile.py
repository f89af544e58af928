import re
import subprocess

from tests.models.tiny import save_llama
from tests.support import TOKENLOOM


def test_profile_reports_every_op_against_the_limits(tmp_path):
    save_llama(tmp_path)
    options = ["--quantization", "int8", "--streams", "3", "--context", "300", "--prompt-tokens", "64"]
    report = subprocess.check_output([*TOKENLOOM, "profile", tmp_path, *options], text=True)
    assert "3 streams at 300 tokens" in report
    for op in ("qkv", "attention", "out", "gate/up", "down", "head", "step"):
        assert (
            len(re.findall(rf"^  {op} +[\d.]+ +[\d.]+% +[\d.]+ +\d+% +\d+ +\d+%$", report, re.MULTILINE)) == 3
        )
