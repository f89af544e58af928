"""What every family must show: transformers' logits, and the same bits however a request is scheduled."""

from collections import Counter

import torch
from safetensors import safe_open

from tests.executor.harness import Harness
from tests.models.rounded import run_rounded
from tests.models.tiny import TOKENS, load, logits_of, reference_of
from tokenloom._executor.drafting.factory import load_drafter
from tokenloom._executor.drafting.speculator import Speculator
from tokenloom._models.loader import load_model
from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.worker import LogprobOptions


def check_family(folder):
    check_logits(reference_of(folder), folder)
    check_same_bits(folder)


def check_logits(reference, folder, tokens=TOKENS, **settings):
    found = logits_of(load(folder, threads=1, **settings), tokens)
    assert_logits_explained(
        found, reference, tokens, settings.get("quantization") or stored_precision(folder)
    )


def assert_logits_explained(logits, reference, tokens, precision, trained=False):
    """`logits` are no further from the reference's than the rounding of `precision` takes its own.

    KL grows with the square of an error, so 1.5 times the KL is 1.2 times the error. Two draws of the noise
    differ by a tenth in their mean KL, and by up to two times in their worst token's.
    """
    chosen = getattr(reference.config, "num_experts_per_tok", None)
    options = {"output_router_logits": True} if chosen else {}
    exact = reference(torch.tensor([tokens]), **options)
    draws = [run_rounded(reference, tokens, precision, seed, **options) for seed in range(3 if chosen else 1)]
    ours = _divergences(exact.logits[0], logits)
    theirs = torch.stack([_divergences(exact.logits[0], draw.logits[0]) for draw in draws])
    if not chosen and not trained:
        _assert_within(1.5, "mean", ours.mean(), theirs.mean())
        _assert_within(4, "worst", ours.max(), theirs.max())
        return
    # Where experts nearly tie, rounding may choose the other, and later tokens attend to the result. A
    # trained model too has a few tokens on an edge. The median hardly feels such rare, large events. The mean
    # gets more slack, and leaves out the ties themselves.
    _assert_within(1.5, "median", ours.median(), theirs.median())
    settled = torch.ones(len(tokens), dtype=torch.bool)
    for scores, noisy in zip(exact.router_logits, draws[0].router_logits, strict=True) if chosen else ():
        best = scores.topk(chosen + 1).values
        settled &= best[:, -2] - best[:, -1] > 8 * (noisy - scores).abs().median()  # about 4 deviations
    if settled.sum() >= len(tokens) / 4:
        _assert_within(3, "mean", ours[settled].mean(), theirs[:, settled].mean())


def divergence(reference, folder, tokens=TOKENS, **settings):
    return divergence_of(logits_of(load(folder, threads=1, **settings), tokens), reference, tokens)


def divergence_of(logits, reference, tokens):
    """Mean KL."""
    return _divergences(reference(torch.tensor([tokens])).logits[0], logits).mean().item()


def stored_precision(folder):
    with safe_open(min(folder.glob("model*.safetensors")), "pt") as file:
        kinds = Counter(file.get_slice(name).get_dtype().lower() for name in file.keys())  # noqa: SIM118
    return kinds.most_common(1)[0][0]


def _divergences(exact, logits):
    theirs, ours = (torch.as_tensor(each).double().log_softmax(-1) for each in (exact, logits))
    return (theirs.exp() * (theirs - ours)).sum(-1)


def _assert_within(factor, name, ours, theirs):
    assert ours < factor * theirs, f"the {name} KL is {ours:.2g}, and rounding explains {theirs:.2g}"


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
