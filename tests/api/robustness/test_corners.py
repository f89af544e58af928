import json
import subprocess
import sys

from tests.support import PROJECT


def test_requests_from_the_corners_of_the_limits_stay_within_the_budget(tiny_model):
    options = "--requests 40 --scale 0.1 --patience 0.5 --no-timings"
    # The cap also takes in a step's memory, which does not shrink with the budget.
    flags = "--threads 1 --context-length 1024 --request-memory 0.5"
    command = [sys.executable, PROJECT / "benchmarks/corners.py", tiny_model, *f"{options} {flags}".split()]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    outcomes = json.loads(run.stdout)["outcomes"]
    assert outcomes["served"] >= 5 and outcomes["400"]
