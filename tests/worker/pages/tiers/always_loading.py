"""Makes the worker that imports it, as a logit processor's module, load a page whatever it has measured."""

from tokenloom._worker.pages.tiers.costs import Costs


def unused(logits, prompt_ids, output_ids, params):
    pass


Costs.is_worth_loading = lambda self, from_disk: True
