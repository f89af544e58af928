"""Keeps a step short for those who wait on it: prompts give way to streams, and crowds to everybody else."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable

from tokenloom._scheduler.sequence import Sequence
from tokenloom._scheduler.settings import Settings
from tokenloom._scheduler.shares import Share
from tokenloom._scheduler.step_times import StepTimes

Read = tuple[Sequence, int]
"""A sequence, and how many of its tokens a step runs."""

# In plain steps. Streams should never wait 8, and a busy machine adds half again to some steps.
_PROMPT_STEPS = 4.0
_CROWD_STEPS = 1.0  # a newcomer waits for two plain steps at most, and its own takes at least one
_LEAST_ROWS = 4  # so that everybody advances, however wrong the times are
_STEPS_BETWEEN_TIMINGS = 4
# Short prompts that arrive together are read at once: none of their replies has been streaming for long.
_TOGETHER_STEPS = 4
_TOGETHER_TOKENS = 256
# A newcomer waits for the step that is under way. Short steps cost speed, so a crowd that is alone has them
# only after somebody else has come, or if it is a flood by a named key.
_STEPS_AFTER_OTHERS = 128
_FLOOD_SIZE = 256


class Pacer:
    """A stream is a decoding sequence that is in no crowd. It has a row in every step."""

    def __init__(self) -> None:
        self.times = StepTimes()
        self.step_count = 0
        self._timed_at = -_STEPS_BETWEEN_TIMINGS
        self._crowds_sat_out_at = -1

    def divide(
        self, settings: Settings, decoding: list[Sequence], reads: list[Read]
    ) -> tuple[list[Sequence], list[Sequence], list[Read]]:
        """The streams, the crowds' sequences whose turn it is, and what is left of the reads."""
        present = [*decoding, *(sequence for sequence, _ in reads)]
        keys = {sequence.member.caller for sequence in present}
        by_key = self._expects_others(keys, len(keys) > 1)
        by_key |= any(key.name and key.open > _FLOOD_SIZE for key in keys)
        # A key that is alone is served as a server with no keys would serve it.
        crowded = {
            one for one in present if one.member.share.is_crowd and (by_key or one.member.call.is_crowd)
        }
        streams = [sequence for sequence in decoding if sequence not in crowded]
        crowd = [sequence for sequence in decoding if sequence in crowded]
        crowd_reads = [read for read in reads if read[0] in crowded]
        reads = [read for read in reads if read[0] not in crowded]
        paced = _interrupting(reads, streams) if settings.paces_prompts else []
        calls = {sequence.member.call for sequence in crowded}
        takes_turns = self._expects_others(calls, bool(streams or reads)) or (by_key and bool(calls))

        if (paced or (takes_turns and (streams or not reads))) and self._must_time(len(streams)):
            if streams or crowd:
                return streams, [] if streams else _in_turn(crowd)[:1], []
            return [], [], [(crowd_reads[0][0], 1)]
        plain = self.times.plain(len(streams))
        if paced:
            others = dict(paced)
            reads = [read for read in reads if read[0] not in others]
            reads += self._within(paced, _PROMPT_STEPS * plain)
        if takes_turns:
            ends_prompt = any(count == sequence.pending for sequence, count in reads)
            if ends_prompt and self._crowds_sat_out_at != self.step_count - 1:
                self._crowds_sat_out_at = self.step_count  # so that first token comes as on an idle server
                crowd, crowd_reads = [], []
            else:
                as_others = 0.0 if paced else sum(map(self._cost, reads))
                crowd, crowd_reads = self._take_turns(crowd, crowd_reads, _CROWD_STEPS * plain + as_others)
        reads += crowd_reads
        if sum(count for _, count in reads) > settings.prompt_budget:
            reads = _share_out(_grouped(reads), settings.prompt_budget, _token_count, _first_tokens)
        return streams, crowd, reads

    def _expects_others(self, shares: set[Share], has_others: bool) -> bool:
        """Whether any of these shares the step with others, or lately has."""
        if has_others:
            for share in shares:
                share.yields_until = self.step_count + _STEPS_AFTER_OTHERS
        return any(share.yields_until > self.step_count for share in shares)

    def _must_time(self, streams: int) -> bool:
        """Whether this step should be a plain one, since the others are measured by it."""
        if self.times.knows_plain(streams) or self.step_count - self._timed_at < _STEPS_BETWEEN_TIMINGS:
            return False
        self._timed_at = self.step_count
        return True

    def _take_turns(
        self, crowd: list[Sequence], reads: list[Read], seconds: float
    ) -> tuple[list[Sequence], list[Read]]:
        rows: defaultdict[object, list[Read]] = defaultdict(list)
        for sequence in _in_turn(crowd):
            rows[sequence.member.share].append((sequence, 1))
        taken = _share_out([*rows.values(), *_grouped(reads)], seconds, self._cost, self._first_seconds)
        decoding = set(crowd)
        turns = [sequence for sequence, _ in taken if sequence in decoding]
        for sequence in turns:
            sequence.last_turn = self.step_count
        return turns, [read for read in taken if read[0] not in decoding]

    def _within(self, reads: list[Read], seconds: float) -> list[Read]:
        return _share_out(_grouped(reads), seconds, self._cost, self._first_seconds)

    def _cost(self, read: Read) -> float:
        return self.times.cost(read[0].computed, read[1])

    def _first_seconds(self, group: list[Read], seconds: float) -> list[Read]:
        taken, owed = [], _LEAST_ROWS
        for sequence, wanted in group:
            count = wanted
            if not 0 < self._cost((sequence, wanted)) <= seconds:
                affordable = self.times.tokens_within(sequence.computed, max(seconds, 0.0))
                count = min(max(affordable if wanted > 1 else 0, owed), wanted)
            if count <= 0:
                break
            taken.append((sequence, count))
            seconds -= self._cost((sequence, count))
            owed -= count
        return taken


def _interrupting(reads: list[Read], streams: list[Sequence]) -> list[Read]:
    """The reads for which another call's stream would wait."""
    if not (reads and streams):
        return []
    calls = {stream.member.call for stream in streams}
    together_until = min(stream.arrival_step for stream in streams) + _TOGETHER_STEPS

    def interrupts(sequence: Sequence) -> bool:
        is_short = len(sequence.tokens) - sequence.cached_tokens <= _TOGETHER_TOKENS
        return calls != {sequence.member.call} and not (is_short and sequence.arrival_step <= together_until)

    return [read for read in reads if interrupts(read[0])]


def _in_turn(crowd: list[Sequence]) -> list[Sequence]:
    """One of each call and then another, beginning with those that have waited longest."""
    ahead: Counter[object] = Counter()

    def place_in_call(sequence: Sequence) -> int:
        ahead[sequence.member.call] += 1
        return ahead[sequence.member.call]

    return sorted(sorted(crowd, key=lambda sequence: sequence.last_turn), key=place_in_call)


def _grouped(reads: list[Read]) -> list[list[Read]]:
    """Each long prompt has a part of its own. Short ones share one, and are served in order."""
    groups: defaultdict[object, list[Read]] = defaultdict(list)
    for sequence, count in reads:
        member = sequence.member
        owner = member.share if member.share.is_crowd else member.caller
        groups[sequence if sequence.is_long else (owner, member.call.is_crowd)].append((sequence, count))
    return list(groups.values())


def _share_out(
    groups: Iterable[list[Read]],
    total: float,
    cost: Callable[[Read], float],
    first: Callable[[list[Read], float], list[Read]],
) -> list[Read]:
    """Equal parts of `total`. What a small group leaves goes to the larger ones."""
    by_size = sorted(groups, key=lambda group: sum(map(cost, group)))
    taken: list[Read] = []
    for index, group in enumerate(by_size):
        part = first(group, total / (len(by_size) - index))
        total -= sum(map(cost, part))
        taken += part
    return taken


def _token_count(read: Read) -> int:
    return read[1]


def _first_tokens(group: list[Read], tokens: float) -> list[Read]:
    taken, left = [], -int(-tokens // 1)
    for sequence, wanted in group:
        if (count := min(wanted, left)) > 0:
            taken.append((sequence, count))
            left -= count
    return taken
