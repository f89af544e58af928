"""A request between two executors."""

from typing import NamedTuple

from tokenloom._executor.sampling.grammar_mask import GrammarMask
from tokenloom._executor.sampling.logit_edits import LogitEdit
from tokenloom._protocol.worker import DraftCounts, Submit


class Suspended(NamedTuple):
    """With the reply so far, all that an executor needs to go on. Nothing here refers to a model."""

    request: Submit
    grammar: GrammarMask | None  # has taken the reply's tokens
    edits: list[LogitEdit] | None = None  # have taken them too; None if they stayed on another worker
    drafts: DraftCounts | None = None
