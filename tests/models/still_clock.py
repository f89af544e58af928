"""Makes the worker that imports it, as a logit processor's module, draft the same under any load."""

from tokenloom._executor.drafting.speculator import Speculator


def unused(logits, prompt_ids, output_ids, params):
    pass


def _create(self, drafter, create=Speculator.__init__):
    create(self, drafter, lambda: 0.0)


Speculator.__init__ = _create
