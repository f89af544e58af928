"""What a step will take, from what earlier steps took."""

import msgspec

from tokenloom._protocol.steps import Chunk

# Until they are measured. On a CPU a plain step takes as long as reading 4 to 14 tokens does, and attention
# doubles a token's cost at a position of 1,000 to 8,000. The dearer end keeps a first chunk small.
_FIRST_TOKEN_COST = 1 / 4
_FIRST_POSITION_COST = 1 / 1024
_POSITION_COSTS = (1 / 16384, 1 / 128)  # as parts of a token's

_MOST_RISE = 1.25  # of the plain step, at one time: an interruption must not pass for its cost
_MOST_RISE_WITH_DRAFTS = 1.02  # whose rows are no part of a plain step
_FRESH_STEPS = 32
_FRESH_RATIO = 1.5  # between the streams that there were and that there are


class Work(msgspec.Struct, gc=False):
    """A planned step: what a plain step would hold, and what comes on top."""

    streams: int
    extra: list[Chunk]


class _Price:
    """Seconds for a row, and for each position that it attends to."""

    def __init__(self, row: float) -> None:
        self.row, self.position = row, row * _FIRST_POSITION_COST

    def parts(self, start: int, count: int) -> tuple[float, float]:
        return self.row * count, self.position * count * (start + count / 2)


class StepTimes:
    """A plain step is timed directly. Whatever a step takes beyond that corrects the prices of its rows."""

    def __init__(self) -> None:
        self._plain = 0.0
        self._plain_streams = 0
        self._plain_age = 0
        self._fastest = 0.0
        self._decoded = self._read = _Price(0.0)

    def plain(self, streams: int) -> float:
        """The seconds of a step that only decodes for so many. It errs low, and is 0 before any was timed."""
        if streams >= self._plain_streams:
            return self._plain
        return max(self._plain * streams / self._plain_streams, self._fastest)

    def knows_plain(self, streams: int) -> bool:
        fewer, more = sorted((max(streams, 1), self._plain_streams))
        return self._plain_age < _FRESH_STEPS and more <= _FRESH_RATIO * fewer

    def cost(self, start: int, count: int) -> float:
        """The seconds that a chunk adds to a step."""
        return sum(self._price(count).parts(start, count))

    def tokens_within(self, start: int, seconds: float) -> int:
        """The longest chunk that adds no more."""
        if not (price := self._read).row:
            return 0
        first = price.row + price.position * start
        return int(2 * seconds / (first + (first * first + 2 * price.position * seconds) ** 0.5))

    def record_plain(self, streams: int, seconds: float, has_drafts: bool) -> None:
        if seconds <= 0:
            return
        if self._plain:
            growth = streams / self._plain_streams if streams > self._plain_streams else 1
            most = self._plain * growth * (_MOST_RISE_WITH_DRAFTS if has_drafts else _MOST_RISE)
            seconds = most if most < seconds else seconds
        else:
            self._fastest = seconds / streams
            self._decoded, self._read = (_Price(self._fastest * _FIRST_TOKEN_COST) for _ in range(2))
        if streams == 1 or seconds < self._fastest:
            self._fastest = seconds
        self._plain, self._plain_streams, self._plain_age = seconds, streams, 0

    def record(self, work: Work, seconds: float) -> None:
        """For a step with extra chunks. Each price takes the error in proportion to its part in the step."""
        self._plain_age += 1
        if not self._plain or (work.streams and not self.knows_plain(work.streams)):
            return
        parts = {self._decoded: [0.0, 0.0], self._read: [0.0, 0.0]}
        for chunk in work.extra:
            price = self._price(len(chunk.tokens))
            for index, part in enumerate(price.parts(chunk.start, len(chunk.tokens))):
                parts[price][index] += part
        expected = sum(map(sum, parts.values()))
        error = (seconds - self.plain(work.streams)) / expected
        # Too long a step is corrected at once, and too short a one by half.
        change = min(error, 2.0) if error > 1 else max(error, 0.25) ** 0.5
        scale = expected / sum(part * part for pair in parts.values() for part in pair)
        for price, (rows, positions) in parts.items():
            price.row *= change ** (rows * scale)
            price.position *= change ** (positions * scale)
            # Bounded, so that neither runs off where steps take the same time whatever they hold.
            price.row = min(max(price.row, self._fastest / 4096), 16 * self._plain)
            least, most = (price.row * bound for bound in _POSITION_COSTS)
            price.position = min(max(price.position, least), most)

    def _price(self, count: int) -> _Price:
        return self._decoded if count == 1 else self._read
