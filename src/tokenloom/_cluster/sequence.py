"""All that another worker needs to take over a sequence, and whether it should be given one."""

from time import monotonic

from msgspec.structs import replace

from tokenloom._cluster.worker import Death
from tokenloom._protocol.control import LoadAdapter
from tokenloom._protocol.worker import Output, Submit, Timings

# A crash loses the step that it ends, and perhaps a draft's worth of tokens before the fatal one.
_TRIAL_TOKENS = 24
# Deaths that seem to come from outside, with no token between them. The sender of a signal is not known.
_STALLS_UNTIL_TRIAL = 3
_STALLS_UNTIL_FAILURE = 10


class Stream:
    """A suspect has been on a worker that crashed. Its trial is to write a few tokens alone on another."""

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
        "is_suspect",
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
        self.moves = 0
        self.is_aborted = self.is_suspect = self._crashed_alone = False
        self._submitted_at = monotonic()
        self._crashes = self._stalls = self._length_when_sent = 0

    def next_submit(self) -> Submit:
        if not self.moves:
            return self.submit
        self._length_when_sent = len(self.reply)
        limit = self.submit.max_new_tokens
        if self.is_suspect:
            limit = min(limit, len(self.reply) + _TRIAL_TOKENS * max(self._crashes, 1))
        return replace(self.submit, reply=self.reply, max_new_tokens=limit)

    def has_passed_trial(self, output: Output) -> bool:
        """Whether the finish is that of the trial and not of the reply."""
        at_limit = output.finish is not None and output.finish.type == "length"
        return self.is_suspect and at_limit and len(self.reply) < self.submit.max_new_tokens

    def acquit(self) -> None:
        self.is_suspect, self._stalls = False, 0

    def judge(self, death: Death, was_alone: bool) -> str | None:
        """Why the sequence must fail, now that its worker is dead, if it must."""
        self.moves += 1
        if death.kind == "outside":
            self._stalls = self._stalls + 1 if len(self.reply) == self._length_when_sent else 0
            self.is_suspect |= self._stalls >= _STALLS_UNTIL_TRIAL
            if self._stalls < _STALLS_UNTIL_FAILURE:
                return None
            return f"{death.cause} The request gained no token on {self._stalls} workers, so it has failed."
        if was_alone and (self._crashed_alone or (self.is_suspect and self._crashes)):
            return f"{death.cause} The request has ended a worker twice, so it is not run again."
        self.is_suspect = True
        self._crashes += 1
        self._crashed_alone |= was_alone
        return None

    def timings(self) -> Timings:
        """For a sequence that no one worker saw whole. Its time in queues counts as prefill."""
        now = monotonic()
        first_output = self.first_output_at or now
        return Timings(0.0, first_output - self._submitted_at, now - first_output)
