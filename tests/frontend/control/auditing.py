"""Makes the worker that imports it, as a logit processor's module, audit every page after each command."""

import os
from pathlib import Path

from tokenloom._scheduler.scheduler import Scheduler
from tokenloom._worker.commands import Commands

_schedulers = []


def unused(logits, prompt_ids, output_ids, params):
    pass


def _create(self, *arguments, create=Scheduler.__init__):
    create(self, *arguments)
    _schedulers.append(self)


def _run(self, call, run=Commands.run):
    result, verdict = run(self, call), "sound"
    try:
        _schedulers[-1].audit()
    except AssertionError as error:  # if it ended the worker, a restart would hide it
        verdict = f"after {call.command}: {error}"
    with Path(os.environ["AUDIT_LOG"]).open("a") as log:
        print(verdict, file=log)
    return result


Scheduler.__init__, Commands.run = _create, _run
