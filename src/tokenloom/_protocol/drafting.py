"""What each drafter needs from the rest of the engine. Other code asks this, not the drafter's name."""

from typing import NamedTuple

from tokenloom._protocol.config import EngineConfig

_LENGTHS = ("speculative_num_steps", "speculative_num_draft_tokens")
_MODEL = (
    "speculative_draft_model_path",
    "speculative_draft_model_quantization",
    "speculative_draft_vocab_size",
)
DRAFTER_OPTIONS = (*_LENGTHS, *_MODEL, "speculative_eagle_topk")


class DrafterNeeds(NamedTuple):
    drafts: bool = True
    options: tuple[str, ...] = ()  # those of `DRAFTER_OPTIONS` that apply
    retained_states: int = 0  # of the target's hidden states for each token, for a head loaded with it
    is_built_in: bool = False  # that head is the target's own, so its path may be left out
    loads_after_target: bool = False  # a whole model, for which the target's pool must leave memory
    may_overlap: bool = True  # it need not see a step's results before the next step is queued

    @property
    def has_model(self) -> bool:
        return "speculative_draft_model_path" in self.options


_EAGLE = DrafterNeeds(options=DRAFTER_OPTIONS, retained_states=1, may_overlap=False)
_MULTI_TOKEN = _EAGLE._replace(is_built_in=True)
_NEEDS = {
    "NONE": DrafterNeeds(drafts=False),
    "NGRAM": DrafterNeeds(options=_LENGTHS),
    "STANDALONE": DrafterNeeds(options=(*_LENGTHS, *_MODEL), loads_after_target=True, may_overlap=False),
    "EAGLE": _EAGLE,
    "EAGLE3": _EAGLE._replace(retained_states=3),
    "NEXTN": _MULTI_TOKEN,
    "MTP": _MULTI_TOKEN,
}


def drafter_needs(config: EngineConfig) -> DrafterNeeds:
    if config.speculative_algorithm == "EAGLE" and config.speculative_draft_model_path is None:
        return _MULTI_TOKEN  # as in SGLang
    return _NEEDS[config.speculative_algorithm]
