"""A request between two executors."""

from typing import NamedTuple

from tokenloom._executor.grammar_mask import GrammarMask
from tokenloom._executor.logit_edits import LogitEdit
from tokenloom._protocol.worker import DraftCounts, Submit


class Suspended(NamedTuple):
    """All that depends on the reply so far, and nothing that refers to a model."""

    request: Submit
    grammar: GrammarMask | None
    edits: list[LogitEdit]
    drafts: DraftCounts | None
