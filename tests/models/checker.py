"""What every family must show: transformers' logits, and the same bits however a request is scheduled."""

from collections import Counter
from contextlib import nullcontext

import torch
from safetensors import safe_open

from tests.executor.harness import Harness
from tests.models.rounded import Routing, run_rounded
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
    is_mixture = getattr(reference.config, "num_experts_per_tok", None)
    experts = _routing_of(logits, reference, tokens, precision) if is_mixture else None
    with Routing(fixed=experts) if experts else nullcontext():
        exact = reference(torch.tensor([tokens])).logits[0]

    def harm(seed):
        with Routing(fixed=experts) if experts else nullcontext():
            return _divergences(exact, run_rounded(reference, tokens, precision, seed).logits[0])

    # Rounding tips an indexer's close choices, and two draws then differ by up to two times in their median.
    draws = 4 if len(tokens) > (getattr(reference.config, "indexer_budget", None) or len(tokens)) else 1
    ours, theirs = _divergences(exact, logits), max(map(harm, range(draws)), key=torch.median)
    _assert_within(1.5, "median", ours.median(), theirs.median())
    # A `trained` model has a few tokens on an edge, which sway the mean. In a mixture, the worst token may
    # have met a tie between three experts.
    _assert_within(3 if trained else 1.5, "mean", ours.mean(), theirs.mean())
    if not trained and not is_mixture:
        _assert_within(4, "worst", ours.max(), theirs.max())


def _routing_of(logits, reference, tokens, precision):
    """The experts that gave `logits`: the reference's, but for near ties where the other fits far better.

    None if the rounding is so coarse that most tokens are near a tie. Then both sides reroute alike.
    """
    ids, count = torch.tensor([tokens]), reference.config.num_experts_per_tok

    def run(swaps):
        with Routing(swaps) as routing:
            found = reference(ids).logits[0]
        return _divergences(found, logits), routing

    def ties(routing):
        best = torch.stack(routing.scores).topk(count + 1).values
        return best[..., -2] - best[..., -1] < 12 * noise  # about six deviations of a difference

    misfits, routing = run(None)
    with Routing() as rounded:
        run_rounded(reference, tokens, precision)
    errors = torch.stack(rounded.scores) - torch.stack(routing.scores)
    noise = errors.abs().flatten(1).median(1, keepdim=True).values
    if ties(routing).any(0).float().mean() > 0.9:
        return None

    swaps = torch.zeros_like(ties(routing))
    for layer in [*range(len(swaps))] * 3:  # a swap changes the later tokens, so they are looked at again
        trial = swaps.clone()
        trial[layer] ^= ties(routing)[layer] & (misfits > 2 * misfits.median())
        better = torch.where(run(trial)[0] < misfits / 2, trial, swaps)
        if not torch.equal(better, swaps):
            swaps, (misfits, routing) = better, run(better)
    return routing.experts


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
        model_path=str(folder), max_total_tokens=8192, threads=1, speculative_num_steps=3, **settings
    )
    model = load_model(config, lambda done, total: None)
    prompts = [TOKENS[:290], TOKENS[300:370], TOKENS[400:403]]

    def harness(**options):
        return Harness(model.runner, model.vocab_size, model.page_count, groups=model.groups, **options)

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
