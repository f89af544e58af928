"""One sequence as the executor sees it."""

from collections.abc import Mapping
from typing import NamedTuple

from tokenloom._executor.image_features import ImageFeatures
from tokenloom._executor.prompt_extras import PromptReadout, SuppliedEmbeddings
from tokenloom._executor.sampling.grammar_mask import GrammarMask
from tokenloom._executor.sampling.logit_edits import LogitEdit, MinimumLength, preference_edits
from tokenloom._executor.sampling.logit_processors import LogitProcessor, ProcessorEdit
from tokenloom._executor.sampling.sharing import token_set
from tokenloom._executor.sampling.thinking import ThoughtCloser
from tokenloom._protocol.worker import DraftCounts, Submit

_GREEDY_BELOW = 1e-6  # dividing by a smaller temperature could overflow


class SequenceState:
    """Unaffected by retraction: nothing here depends on which tokens have KV."""

    __slots__ = (
        "adapter",
        "draw",
        "edits",
        "embeddings",
        "grammar",
        "id",
        "is_plain",
        "is_truncated",
        "length",
        "logprobs",
        "max_length",
        "readout",
        "request",
        "stop_tokens",
        "wants_states",
    )

    def __init__(
        self,
        request: Submit,
        vocab_size: int,
        processors: Mapping[str, LogitProcessor],
        grammar: GrammarMask | None,
    ) -> None:
        sampling = request.sampling
        self.request = request
        self.id = request.id
        self.adapter = 0  # a `Span.adapter`
        self.length = len(request.prompt)
        self.max_length = self.length + request.max_new_tokens
        self.stop_tokens = token_set(request.stop_token_ids)
        self.draw = (  # the fields of a `Draw` between its row and its position
            sampling.temperature if sampling.temperature >= _GREEDY_BELOW else 0.0,
            sampling.top_k if 0 < sampling.top_k < vocab_size else -1,
            sampling.top_p,
            sampling.min_p,
            sampling.seed,
            sampling.sample_index,
        )
        temperature, top_k, top_p, min_p = self.draw[:4]
        self.is_truncated = temperature > 0 and (top_k > 0 or top_p < 1 or min_p > 0)

        self.grammar = grammar
        self.edits = preference_edits(request)
        if (name := sampling.logit_processor) is not None:
            self.edits.append(ProcessorEdit(name, processors[name], request))
        if sampling.min_new_tokens > 0 and grammar is None:
            self.edits.append(MinimumLength(sampling.min_new_tokens, request.stop_token_ids))
        if sampling.thinking is not None:
            self.edits.append(ThoughtCloser(sampling.thinking, grammar))
        self.logprobs = request.logprobs
        self.wants_states = request.hidden_states is not None
        self.readout = PromptReadout.of(request)
        embeds = request.input_embeds
        self.embeddings: SuppliedEmbeddings | ImageFeatures | None = (
            None if embeds is None else SuppliedEmbeddings(embeds, self.length)
        )
        # A plain sequence's token is sampled from the logits as they are, and nothing else is reported.
        self.is_plain = not (self.edits or grammar or self.logprobs is not None or self.wants_states)


class Suspended(NamedTuple):
    """With the reply so far, all that an executor needs to go on. Nothing here refers to a model."""

    request: Submit
    grammar: GrammarMask | None  # has taken the reply's tokens
    edits: list[LogitEdit] | None = None  # have taken them too; None if they stayed on another worker
    drafts: DraftCounts | None = None
