"""What another worker needs to take over a sequence, and the deaths of workers that it has been through."""

from time import monotonic

from msgspec.structs import replace

from tokenloom._cluster.worker import Death
from tokenloom._protocol.control import LoadAdapter
from tokenloom._protocol.worker import Output, Submit, Timings

# A quarantined sequence writes this many tokens alone for each crash. That covers the step that the crash
# lost, and a draft's worth of tokens before the fatal one.
_QUARANTINE_TOKENS = 24
# A stall is a death that seems to come from outside, with no token gained since the last one. Stalls are
# counted because the sender of a signal is not known, and it may be the sequence itself.
_STALLS_UNTIL_QUARANTINE = 3
_STALLS_UNTIL_FAILURE = 10


class TrackedSequence:
    __slots__ = (
        "_crashed_alone",
        "_crashes",
        "_length_when_sent",
        "_stalls",
        "_submitted_at",
        "adapter",
        "first_output_at",
        "id",
        "is_aborted",
        "is_quarantined",
        "moves",
        "replica",
        "reply",
        "submit",
        "unread_tokens",
    )

    def __init__(self, submit: Submit, adapter: LoadAdapter | None) -> None:
        self.id = submit.id
        self.submit = submit
        self.adapter = adapter
        self.reply: list[int] = []
        self.replica: int | None = None
        self.unread_tokens = 0
        self.first_output_at: float | None = None
        self.moves = 0  # the number of workers that have died under it
        self.is_aborted = self.is_quarantined = self._crashed_alone = False
        self._submitted_at = monotonic()
        self._crashes = self._stalls = self._length_when_sent = 0

    def next_submit(self) -> Submit:
        if not self.moves:
            return self.submit
        self._length_when_sent = len(self.reply)
        limit = self.submit.max_new_tokens
        if self.is_quarantined:
            limit = min(limit, len(self.reply) + _QUARANTINE_TOKENS * max(self._crashes, 1))
        return replace(self.submit, reply=self.reply, max_new_tokens=limit)

    def has_passed_quarantine(self, output: Output) -> bool:
        """Whether the output ends only the short run that the sequence made alone, and not its reply."""
        at_limit = output.finish is not None and output.finish.type == "length"
        return self.is_quarantined and at_limit and len(self.reply) < self.submit.max_new_tokens

    def leave_quarantine(self) -> None:
        self.is_quarantined, self._stalls = False, 0

    def record_death(self, death: Death, was_alone: bool) -> str | None:
        """Counts the death of its worker, and may quarantine it. Returns the reason if it must now fail."""
        self.moves += 1
        if death.kind == "outside":
            self._stalls = self._stalls + 1 if len(self.reply) == self._length_when_sent else 0
            self.is_quarantined |= self._stalls >= _STALLS_UNTIL_QUARANTINE
            if self._stalls < _STALLS_UNTIL_FAILURE:
                return None
            return f"{death.cause} The request gained no token on {self._stalls} workers, so it has failed."
        if was_alone and (self._crashed_alone or (self.is_quarantined and self._crashes)):
            return f"{death.cause} The request has ended a worker twice, so it is not run again."
        self.is_quarantined = True
        self._crashes += 1
        self._crashed_alone |= was_alone
        return None

    def timings(self) -> Timings:
        """Times a sequence that no single worker saw whole. Its time in queues counts as prefill."""
        now = monotonic()
        first_output = self.first_output_at or now
        return Timings(0.0, first_output - self._submitted_at, now - first_output)
