"""What every family must show: transformers' logits, and the same bits however a request is scheduled."""

import torch

from tests.executor.harness import Harness
from tests.models.tiny import TOKENS, load, logits_of, reference_of
from tokenloom._executor.drafting.factory import load_drafter
from tokenloom._executor.drafting.speculator import Speculator
from tokenloom._models.loader import load_model
from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.worker import LogprobOptions

MAX_DIVERGENCE = 3e-4  # keys, values and activations are rounded to bfloat16
_NEAR_TIE = 0.05  # in a router's logits
_OTHER_EXPERT = 0.03  # a token's divergence that rounding alone does not reach


def check_family(folder):
    found = divergence(reference_of(folder), folder)
    assert found < MAX_DIVERGENCE, found
    check_same_bits(folder)


def divergence(reference, folder, tokens=TOKENS, **settings):
    found = logits_of(load(folder, threads=1, **settings), tokens)
    return divergence_of(found, reference, tokens, 0.06 if settings.get("quantization") else 0.01)


def divergence_of(logits, reference, tokens, most_rerouted=0.01):
    """Mean KL. Where experts nearly tie, rounding may choose the other: a few such tokens are left out."""
    chosen = getattr(reference.config, "num_experts_per_tok", None)
    result = reference(torch.tensor([tokens]), **{"output_router_logits": True} if chosen else {})
    theirs, ours = (each.double().log_softmax(-1) for each in (result.logits[0], torch.tensor(logits)))
    each = (theirs.exp() * (theirs - ours)).sum(-1)
    rerouted = torch.zeros(len(tokens), dtype=torch.bool)
    for scores in result.router_logits if chosen else ():
        best = scores.topk(chosen + 1).values
        rerouted |= (best[:, -2] - best[:, -1] < _NEAR_TIE) & (each > _OTHER_EXPERT)
    if rerouted.float().mean() > most_rerouted:
        rerouted[:] = False
    return each[~rerouted].mean().item()


def check_same_bits(folder, **settings):
    config = EngineConfig(
        model_path=str(folder), max_total_tokens=2048, threads=1, speculative_num_steps=3, **settings
    )
    model = load_model(config, lambda done, total: None)
    prompts = [TOKENS[:290], TOKENS[300:370], TOKENS[400:403]]

    def harness(**options):
        return Harness(model.runner, model.vocab_size, model.page_count, **options)

    def replies(harness, together):
        found = []
        for prompt in prompts:
            found.append(harness.submit(prompt, 12, temperature=1.0, logprobs=LogprobOptions(top=2)))
            if not together:
                harness.drain()
        harness.drain()
        return found

    alone = replies(harness(disable_radix_cache=True, chunked_prefill_size=-1), together=False)
    assert [len(reply.logprobs) for reply in alone] == [12, 12, 12]
    assert replies(harness(), together=True) == alone

    chunking = harness(chunked_prefill_size=37)
    assert replies(chunking, together=True) == alone
    cached = replies(chunking, together=True)
    assert cached == alone
    assert [reply.cached_tokens for reply in cached] == [len(prompt) - 1 for prompt in prompts]

    # With a clock that stands still, what is drafted does not depend on the machine's load.
    drafting = harness(speculator=Speculator(load_drafter(config, model), lambda: 0.0))
    assert replies(drafting, together=True) == alone
    drafted = replies(drafting, together=True)  # from the replies just given
    assert drafted == alone
    assert sum(reply.drafts.accepted for reply in drafted) > 0
