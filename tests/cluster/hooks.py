"""Logit processors with which a test ends or holds up the worker, which imports this module as it loads."""

import os
import signal
import time
from pathlib import Path


def trap(logits, prompt_ids, output_ids, params):
    """Strikes before the token `at`, and notes each time in `log`. With `once`, only the first time."""
    log = Path(params["log"])
    if len(output_ids) != params["at"] or (params.get("once") and log.exists()):
        return
    with log.open("a") as file:
        file.write(f"{os.getpid()}\n")
    if params["by"] == "hanging":
        time.sleep(600)
    time.sleep(0.05)  # so that the earlier steps' outputs have left
    if params["by"] == "exit":
        os._exit(70)
    os.kill(os.getpid(), signal.SIGKILL)


def echo(logits, prompt_ids, output_ids, params):
    """Depends on the whole reply so far."""
    logits[3 + sum(output_ids) % 250] += 4


def dawdle(logits, prompt_ids, output_ids, params):
    """Far slower while the file `brake` exists. The worker still answers calls between steps."""
    time.sleep(0.1 if params and Path(params["brake"]).exists() else 0.002)


if free_bytes := os.environ.get("FREE_BYTES"):
    from tokenloom._backends.cpu import machine

    machine.available_bytes = lambda: int(free_bytes)

if folder := os.environ.get("LOAD_CONTROLS"):
    while Path(folder, "hold").exists():
        time.sleep(0.01)
    if Path(folder, "refuse").exists():
        raise RuntimeError("the test forbids it")
