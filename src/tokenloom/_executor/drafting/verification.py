"""Checks drafts in an ordinary step. A drafted token is accepted exactly when the target picks it."""

from collections.abc import Mapping
from typing import Any

from tokenloom._backends.runner import MAX_LOGIT_ROWS, Floats, Runner
from tokenloom._executor.drafting.interface import BorrowPages, Draft
from tokenloom._executor.sampling.picking import pick_rows
from tokenloom._executor.sequence import SequenceState
from tokenloom._protocol.cache_groups import GroupPages
from tokenloom._protocol.config import PAGE_TOKENS
from tokenloom._protocol.steps import Chunk
from tokenloom._protocol.worker import Output

_LONG_CHAIN = 8  # a draft gets this many rows only if most of them are likely to be accepted


class DraftCheck:
    """One draft's way through a step. Each root-to-leaf path is a span that starts with the pending token.

    A node is the pending token (0) or a drafted one, numbered as the step's outputs hold them.
    """

    def __init__(self, draft: Draft, pending: Chunk, runner: Runner, borrow: BorrowPages) -> None:
        """The first path runs in the sequence's own pages, and the others in as many as can be borrowed."""
        self.paths: list[tuple[Chunk, range]] = []  # replace `pending`; each with its own nodes' positions
        self.children: dict[tuple[int, int], int] = {}  # (node, token picked there) to the next node
        self.row_count = 0
        self.last_node = 0  # where the reply's newest token was picked
        groups = pending.groups
        self.has_state = groups is not None and bool(groups.state)
        self._own = own = Chunk(pending.id, pending.tokens, pending.start, pending.pages)
        own.groups = groups and GroupPages(groups.window, groups.state, (), self.has_state)
        self._node_paths = [(0, own)]  # for each node, its path's first row and pages
        start, laid_out = pending.start, 0
        for path in [draft.tokens] if draft.parents is None else _paths(draft.tokens, draft.parents):
            if (place := _branch(runner, own, len(path), borrow) if self.paths else own) is None:
                break
            node = 0
            for drafted in path:
                node = self.children.setdefault((node, drafted), len(self._node_paths))
                if node == len(self._node_paths):
                    self._node_paths.append((self.row_count, place))
            # A path shares its beginning with earlier ones, so its own nodes are its last.
            end = start + len(path) + 1
            positions = range(end - (len(self._node_paths) - laid_out), end)
            chunk = Chunk(pending.id, pending.tokens + path, start, place.pages, place.groups)
            self.paths.append((chunk, positions))
            self.row_count += len(path) + 1
            laid_out = len(self._node_paths)

    def keep(self, runner: Runner, row_count: int) -> int:
        """Leave the accepted rows' KV in the sequence's own pages. Returns how many rows precede them."""
        (first_row, place), own = self._node_paths[self.last_node], self._own
        if place is not own:
            # Copied rather than swapped in, since the prefix cache may own the page that is partly filled.
            for index in range(own.start // PAGE_TOKENS, (own.start + row_count - 1) // PAGE_TOKENS + 1):
                _copy_block(runner, place, own, index)
        return first_row


def _paths(tokens: list[int], parents: list[int]) -> list[list[int]]:
    """The likeliest first."""
    lineages: list[list[int]] = []
    for index, parent in enumerate(parents):
        lineages.append([*lineages[parent], index] if parent >= 0 else [index])
    inner = set(parents)
    return [[tokens[index] for index in line] for line in sorted(lineages) if line[-1] not in inner]


def _branch(runner: Runner, own: Chunk, depth: int, borrow: BorrowPages) -> Chunk | None:
    """Whole blocks and the state are shared, and the rest is borrowed. None if memory is short."""
    shared, width = own.start // PAGE_TOKENS, _window_pages(own)
    count = (own.start + depth) // PAGE_TOKENS + 1 - shared
    if not (scratch := borrow(count * (1 + width))):
        return None
    branch = Chunk(own.id, own.tokens, own.start, own.pages[:shared] + scratch[:count])
    if own.groups is not None:
        branch.groups = own.groups._replace(window=own.groups.window[: shared * width] + scratch[count:])
    if own.start % PAGE_TOKENS:
        _copy_block(runner, own, branch, shared)
    return branch


def _window_pages(chunk: Chunk) -> int:
    return 0 if chunk.groups is None else len(chunk.groups.window) // len(chunk.pages)


def _copy_block(runner: Runner, source: Chunk, target: Chunk, index: int) -> None:
    runner.copy_page(source.pages[index], target.pages[index])
    if source.groups is not None and target.groups is not None:
        width = _window_pages(source)
        for entry in range(index * width, (index + 1) * width):
            runner.copy_page(source.groups.window[entry], target.groups.window[entry])


def keep_accepted(
    runner: Runner, outputs: list[Output], checks: Mapping[int, DraftCheck], first_rows: dict[int, int]
) -> None:
    """Leave each sequence as if it had run only its accepted rows, and point `first_rows` at those."""
    states = []
    for output in outputs:
        if check := checks.get(output.id):
            row_count = max(len(output.tokens), 1)
            first_rows[output.id] += check.keep(runner, row_count)
            if check.has_state:
                states.append((first_rows[output.id], row_count))
    if states:
        runner.accept(states)


def pick_accepted(
    runner: Runner, sequences: list[SequenceState], checks: Mapping[int, DraftCheck]
) -> list[Output]:
    """One output for each sequence. The step's outputs start with their nodes, sequence by sequence."""
    outputs: list[Output] = []
    block: list[SequenceState] = []
    roots: list[int] = []
    first = count = 0
    for sequence in sequences:
        node_count = 1 + len(checks[sequence.id].children) if sequence.id in checks else 1
        if count + node_count > MAX_LOGIT_ROWS:
            outputs += _pick_block(runner, block, roots, checks, first, count)
            block, roots, first, count = [], [], first + count, 0
        block.append(sequence)
        roots.append(count)
        count += node_count
    return outputs + _pick_block(runner, block, roots, checks, first, count)


def _pick_block(
    runner: Runner,
    sequences: list[SequenceState],
    roots: list[int],
    checks: Mapping[int, DraftCheck],
    first: int,
    count: int,
) -> list[Output]:
    """Goes level by level, so that a sequence's edits and grammar see what they would without a draft."""
    logits = runner.logits(first, count)
    rows, skipped = list(roots), {}
    for index, sequence in enumerate(sequences):
        check = checks.get(sequence.id)
        if check and len(check.children) >= _LONG_CHAIN and len(check.paths) == 1 and sequence.is_plain:
            skipped[index] = _skip_accepted(runner, logits, sequence, roots[index], check)
            rows[index] += check.last_node
    outputs = pick_rows(runner, logits, first, sequences, rows)
    for index, tokens in skipped.items():
        outputs[index].tokens = tokens + outputs[index].tokens
    walking = [walk for walk in zip(sequences, roots, outputs, strict=True) if walk[0].id in checks]
    while True:
        accepted, rows = [], []
        for sequence, root, output in walking:
            check = checks[sequence.id]
            if output.finish is None and (node := check.children.get((check.last_node, output.tokens[-1]))):
                check.last_node = node
                accepted.append((sequence, root, output))
                rows.append(root + node)
        if not accepted:
            return outputs
        walking = accepted
        picks = pick_rows(runner, logits, first, [sequence for sequence, _, _ in walking], rows)
        for (_, _, output), pick in zip(walking, picks, strict=True):
            _extend(output, pick)


def _skip_accepted(
    runner: Runner, logits: Floats, sequence: SequenceState, root: int, check: DraftCheck
) -> list[int]:
    """Accepts all that cannot end the reply. No plain pick depends on another, so the threads share them."""
    drafted, draw, length = check.paths[0][0].tokens[1:], sequence.draw, sequence.length
    draws: list[Any] = [(root + node, *draw, length + node) for node in range(len(drafted))]
    for token, picked in zip(drafted, runner.sample(logits, draws), strict=True):
        if picked != token or token in sequence.stop_tokens:
            break
        check.last_node += 1
    sequence.length += check.last_node
    return drafted[: check.last_node]


def _extend(output: Output, pick: Output) -> None:
    output.tokens += pick.tokens
    output.finish = pick.finish
    if output.logprobs and pick.logprobs:
        output.logprobs += pick.logprobs
    if output.hidden_states and pick.hidden_states:
        output.hidden_states += pick.hidden_states
