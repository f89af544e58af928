"""Picks a finished reply's tokens again, from the logits of one prefill."""

from collections.abc import Iterator
from copy import copy

from msgspec.structs import replace

from tokenloom._backends.runner import MAX_LOGIT_ROWS, Runner
from tokenloom._executor.sampling.picking import LENGTH, pick_rows
from tokenloom._executor.sequence import SequenceState
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.worker import Output, Submit, TokenLogprob


def original_request(audit: Submit) -> Submit:
    """The request that the audited reply answered, but with room for one more token."""
    assert audit.audit_start is not None and audit.logprobs is not None
    return replace(
        audit,
        prompt=audit.prompt[: audit.audit_start],
        max_new_tokens=len(audit.prompt) - audit.audit_start + 1,
        logprobs=replace(audit.logprobs, prompt_start=None),
        audit_start=None,
    )


class Audit:
    """A readout. Its output has a logprob for each pick, up to the first that differs or ends the reply."""

    def __init__(self, original: SequenceState, tokens: list[int]) -> None:
        """`tokens` are the prompt and the reply."""
        self.next_position = original.length - 1  # its logits pick the token after it
        self._original = original
        self._tokens = tokens
        self._picks: list[TokenLogprob] = []
        self._finish = LENGTH

    def read(self, runner: Runner, output_offset: int, end: int) -> None:
        """Take the positions before `end`. Position p is the step's output `p + output_offset`."""
        last = len(self._tokens) - 1
        while (count := min(min(end, last) - self.next_position, MAX_LOGIT_ROWS)) > 0:
            for pick in self._pick(runner, self.next_position + output_offset, count):
                if (finish := pick.finish) and finish.status is not None:
                    raise RequestError(finish.message or "", finish.status)
                self._picks += pick.logprobs or ()
                self.next_position += 1
                if finish or pick.tokens[0] != self._tokens[self.next_position]:
                    self._finish, self.next_position = finish or LENGTH, last
                    return

    def fill(self, output: Output) -> None:
        output.prompt_logprobs, output.finish = self._picks, self._finish

    def _pick(self, runner: Runner, first: int, count: int) -> Iterator[Output]:
        logits, original = runner.logits(first, count), self._original
        if original.edits or original.grammar is not None:  # each pick depends on those before it
            for row in range(count):
                yield from pick_rows(runner, logits, first, [original], [row])
            return
        at_each_row = [copy(original) for _ in range(count)]
        for row, sequence in enumerate(at_each_row):
            sequence.length = self.next_position + 1 + row
        yield from pick_rows(runner, logits, first, at_each_row, [*range(count)])
