"""Logit processors with which a test holds up or breaks the worker, which imports this module as it loads."""

import os
import time
from pathlib import Path


def _wait_for(path):
    while not Path(path).exists():
        time.sleep(0.01)


def hold(logits, prompt_ids, output_ids, params):
    """Stops the worker before a reply's third token, until the file `gate` exists."""
    if len(output_ids) == 2:
        Path(params["gate"]).with_suffix(".reached").touch()
        _wait_for(params["gate"])


def dawdle(logits, prompt_ids, output_ids, params):
    time.sleep(0.02)


def crash(logits, prompt_ids, output_ids, params):
    if len(output_ids) == 3 and not os.environ.get("CRASH_IS_FIXED"):
        os._exit(70)


def _slow_down_prompts(seconds):
    from tokenloom._worker.stepping.stepper import Stepper

    def step(self, step=Stepper.step):
        outputs = step(self)
        if any(len(chunk.tokens) > 1 for chunk in self.last_chunks):
            time.sleep(seconds)
        return outputs

    Stepper.step = step


if "LOAD_GATE" in os.environ:
    _wait_for(os.environ["LOAD_GATE"])
if "PROMPT_STEP_SECONDS" in os.environ:
    _slow_down_prompts(float(os.environ["PROMPT_STEP_SECONDS"]))
