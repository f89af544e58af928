"""What drafts cost, measured from the steps themselves, and so how deep a model drafts for each sequence."""

# Until it is measured, reading the weights is taken to cost as much as this many rows. A step of
# SmolLM2-360M on two cores is bound by memory up to 10 to 16 rows.
_ROWS_FOR_WEIGHTS = 14
_GUESS_WEIGHT = 4.0  # that guess counts as one step that gained two rows
_MEMORY = 0.97  # about the last 30 steps count
# Chances are estimates, and a draft costs some Python too, so a near tie goes to not drafting.
_MARGIN = 1.1

_OWN_MEMORY = 0.95  # about a sequence's last 20 steps count
_SHARED_MEMORY = 0.99
_SHARED_WEIGHT = 6.0  # the acceptance over all sequences counts as this many of a sequence's own tokens
_FIRST_PAUSE, _LONGEST_PAUSE = 32, 512  # steps without a draft before one is tried regardless
_TRIAL_STEPS = 3  # the first pays for catching up, so it cannot show the cost


class StepCosts:
    """Prices are in tokens: what the time would have produced at the present rate."""

    def __init__(self) -> None:
        self._steps = self._seconds = self._tokens = self._rows = 0.0  # decaying sums
        self._previous = (0, 0, 0.0)  # sequences, rows and seconds of the last step
        self._covariance = self._variance = 0.0  # of changes in rows and seconds from step to step
        self._level_seconds = 0.0
        self._rows_per_level = 1.0

    def row_price(self, sequence_count: int) -> float:
        """Of checking one more drafted token."""
        if not self._seconds:
            return _MARGIN * sequence_count / (sequence_count + _ROWS_FOR_WEIGHTS)
        guess = self._seconds / (self._rows + self._steps * _ROWS_FOR_WEIGHTS)
        measured = (self._covariance + _GUESS_WEIGHT * guess) / (self._variance + _GUESS_WEIGHT)
        # Noise must not make rows look free. The more sequences, the less of a step is the weights.
        least = guess * max(0.5, sequence_count / (sequence_count + _ROWS_FOR_WEIGHTS))
        row_seconds = min(max(measured, least), self._seconds / self._rows)
        return _MARGIN * row_seconds * self._tokens / self._seconds

    def level_price(self, sequence_count: int) -> float:
        """Of having a model draft one level deeper for one sequence, and of checking that level."""
        drafting = self._level_seconds * self._tokens / self._seconds if self._seconds else 0.0
        return drafting + self._rows_per_level * self.row_price(sequence_count)

    def record_step(
        self, sequence_count: int, rows: int, tokens: int, seconds: float, drafting: float
    ) -> None:
        """Take a step that only decoded. `seconds` is the target's time, and `drafting` comes on top."""
        last_count, last_rows, last_seconds = self._previous
        self._previous = sequence_count, rows, seconds
        # Neighbouring steps differ in little but their drafts, whatever the contexts and the machine do.
        if last_count == sequence_count and rows != last_rows:
            change = rows - last_rows
            limit = abs(change) * min(seconds / rows, last_seconds / last_rows) * 2  # beyond is a stall
            slower = min(max(seconds - last_seconds, -limit), limit)
            self._covariance = self._covariance * _MEMORY + change * slower
            self._variance = self._variance * _MEMORY + change * change
        if self._steps:
            drafting = min(drafting, 2 * self._seconds / self._steps)  # it may have read a whole prompt
        self._steps = self._steps * _MEMORY + 1
        self._seconds = self._seconds * _MEMORY + seconds + drafting
        self._tokens = self._tokens * _MEMORY + tokens
        self._rows = self._rows * _MEMORY + rows

    def record_drafting(self, levels: int, rows: int, seconds: float) -> None:
        """Take a call that drafted `levels` levels in all, which added `rows` rows to the step."""
        self._rows_per_level += 0.2 * (rows / levels - self._rows_per_level)
        sample, known = seconds / levels, self._level_seconds
        if sample < known:
            self._level_seconds += 0.5 * (sample - known)
        elif self._tokens:
            # A call that caught up on a prompt says little about the next, so the estimate rises slowly.
            limit = max(3 * known, 0.3 * self._seconds / self._tokens)
            self._level_seconds += 0.2 * (min(sample, limit) - known)


class Acceptance:
    """Decaying counts of the drafted tokens that were reached, and of those that were accepted."""

    __slots__ = ("accepted", "reached")

    def __init__(self, accepted: float = 0.0, reached: float = 0.0) -> None:
        self.accepted, self.reached = accepted, reached

    def add(self, accepted: int, reached: int, memory: float) -> None:
        self.accepted = self.accepted * memory + accepted
        self.reached = self.reached * memory + reached


class DepthChooser:
    def __init__(self, max_depth: int) -> None:
        self._max_depth = max_depth
        self._shared = Acceptance(3.0, 5.0)
        self._idle_steps = 0
        self._pause = _FIRST_PAUSE

    def choose(self, sequences: list[Acceptance], price: float) -> list[int]:
        """Goes as deep as a level's chance of being accepted exceeds its price."""
        shared = self._shared.accepted / self._shared.reached
        depths = []
        for own in sequences:
            chance = (own.accepted + _SHARED_WEIGHT * shared) / (own.reached + _SHARED_WEIGHT)
            depth = 0
            while depth < self._max_depth and chance ** (depth + 1) > price:
                depth += 1
            depths.append(depth)
        if any(depths):
            self._idle_steps = 0
            self._pause = max(self._pause - 1, _FIRST_PAUSE)
            return depths
        # Nothing is learnt without drafting, so a decision against it is tested, ever more seldom.
        self._idle_steps += 1
        if self._idle_steps <= self._pause:
            return depths
        if self._idle_steps == self._pause + _TRIAL_STEPS:
            self._idle_steps, self._pause = 0, min(2 * self._pause, _LONGEST_PAUSE)
        return [1] * len(sequences)

    def record(self, own: Acceptance, depth: int, accepted: int) -> None:
        """Called for every step of a sequence, so that one which sits out returns to the shared rate."""
        reached = min(accepted + 1, depth)
        own.add(accepted, reached, _OWN_MEMORY)
        if depth:
            self._shared.add(accepted, reached, _SHARED_MEMORY)
