"""Tiny checkpoints with recurrent layers: against transformers, and alike however they are scheduled."""

import pytest

from tests.backends.cuda.on_device.check_ops import ON_GPU
from tests.executor.drafting.multi_token_heads import TorchHead, head_logits
from tests.executor.harness import Harness
from tests.models import recent
from tests.models.checker import assert_logits_explained, check_logits, check_same_bits
from tests.models.tiny import TOKENS
from tokenloom._executor.drafting.interface import Draft
from tokenloom._executor.drafting.ngram import NgramDrafter
from tokenloom._executor.drafting.speculator import Speculator
from tokenloom._models.loader import load_model
from tokenloom._protocol.config import EngineConfig
from tokenloom._worker.stepping.overlap import OverlappingStepper

TWO_LAYERS = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
QWEN = TWO_LAYERS | {
    "layer_types": ["linear_attention", recent.FULL],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}
SMALL = {
    "qwen3_5": QWEN,
    "qwen3_5_moe": QWEN | {"num_experts": 3},
    "lfm2": TWO_LAYERS | {"layer_types": ["conv", recent.FULL]},
}


def load(folder, **settings):
    config = EngineConfig(model_path=str(folder), device="cuda", max_total_tokens=256, **settings)
    return load_model(config, lambda done, total: None)


@pytest.mark.parametrize("family", [*SMALL, *["lfm3"] * ON_GPU])
def test_logits_are_those_of_transformers(tmp_path, family):
    reference = recent.save(tmp_path, family, **{} if ON_GPU else SMALL[family])
    check_logits(reference, tmp_path, TOKENS if ON_GPU else TOKENS[:32], device="cuda")
    if ON_GPU:
        check_same_bits(tmp_path, device="cuda")


def test_a_multi_token_head_matches_its_reference(tmp_path):
    head = TorchHead(recent.save(tmp_path, "qwen3_5", **QWEN)).add_to(tmp_path)
    tokens = TOKENS[: 200 if ON_GPU else 24]
    assert_logits_explained(
        head_logits(load(tmp_path, speculative_algorithm="NEXTN"), tokens), head, tokens, "bf16"
    )


class HalfRight(NgramDrafter):
    """Drafts the next token of a known text, and then a wrong one."""

    def __init__(self, text):
        super().__init__(2)
        self._text = text

    def propose(self, requests, borrow):
        return [Draft([self._text[len(each.tokens)], 0][: each.depth]) for each in requests]


def test_overlap_snapshots_and_drafts_change_no_token(tmp_path):
    recent.save(tmp_path, "qwen3_5", **QWEN)
    model = load(tmp_path)

    def harness(**options):
        return Harness(model.runner, model.vocab_size, model.page_count, groups=model.groups, **options)

    prompt, options = TOKENS[:3], {"temperature": 1.0}
    plain = harness(disable_radix_cache=True).run(prompt, 5, **options).tokens
    overlapped = harness(stepper=OverlappingStepper, chunked_prefill_size=2)
    assert overlapped.run(prompt, 5, stop_token_ids=[plain[1]], **options).tokens == plain[:2]
    # The step that was under way has taken the state past the stop token.
    resumed = overlapped.run(prompt + plain[:3], 2, **options)
    assert (resumed.tokens, resumed.cached_tokens) == (plain[3:], 5)
    drafted = harness(speculator=Speculator(HalfRight(prompt + plain))).run(prompt, 5, **options)
    assert drafted.tokens == plain and 0 < drafted.drafts.accepted < drafted.drafts.drafted
