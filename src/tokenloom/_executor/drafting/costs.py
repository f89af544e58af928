"""What drafts cost, measured from the steps themselves, and so how much of them is worth a step."""

from itertools import pairwise
from math import exp, log, sqrt

MAX_DRAFTED_ROWS = 512  # in one step

# A step is not linear in its rows. The first few ride on the reading of the weights, tiles make stairs, and
# in a mixture each row wakes more experts. So the rows between each two of these have their own price.
_EDGES = (0, 1, 2, 3, 4, 5, 6, 7, 8, 11, 15, 23, 31, 47, 63, 95, 127, 255, MAX_DRAFTED_ROWS)
_RANGES = list(pairwise(_EDGES))
# Until it is measured, reading the weights is taken to cost as much as this many rows. A step of
# SmolLM2-360M on two cores is bound by memory up to 10 to 16 rows.
_ROWS_FOR_WEIGHTS = 14
_GUESS_ERROR = 2.0  # its standard deviation, as a multiple of itself
_FIRST_NOISE, _LEAST_NOISE = 0.1**2, 0.02**2  # variances of the logarithm of a ratio of two steps' times
# Measurements fade towards the guess, so that rows which once looked dear are tried again.
_FADE_STEPS, _FADE = 16, 0.03
# Only a step without drafts shows what the first drafted row costs. One is run after so many with drafts.
_FIRST_DRAFTED_STEPS, _MOST_DRAFTED_STEPS = 2, 128
# Chances are estimates, and a draft costs some Python too, so a near tie goes to not drafting.
_MARGIN = 1.1
_MOST_SHARED_GROWTH = 4.0  # one sequence's draft holds up the others, whose streams should stay smooth

_OWN_MEMORY = 0.95  # about a sequence's last 20 steps count
_SHARED_MEMORY = 0.99
_SHARED_WEIGHT = 6.0  # the acceptance over all sequences counts as this many of a sequence's own tokens
_FIRST_PAUSE, _LONGEST_PAUSE = 32, 512  # steps without a draft before one is tried regardless
_TRIAL_STEPS = 3  # the first pays for catching up, so it cannot show the cost


class RowCurve:
    """How a step of about so many sequences grows with its drafted rows.

    Neighbouring steps differ in little but their drafts, whatever the contexts and the machine do. So the
    ratio of their times measures the ranges between their row counts, and a Kalman filter divides it.
    """

    def __init__(self, sequence_count: int) -> None:
        rows = sequence_count + _ROWS_FOR_WEIGHTS
        self._guesses = [log((rows + end) / (rows + start)) for start, end in _RANGES]
        self._growths = list(self._guesses)  # logarithms, by range
        self._variances = [(_GUESS_ERROR * guess) ** 2 for guess in self._guesses]
        self._noise = _FIRST_NOISE
        # Noise must not make rows look free. The more sequences, the less of a step is the weights.
        self._least_share = max(0.1, sequence_count / rows)
        self._steps = 0
        self.costs = self._row_costs()  # of each further row, in steps without drafts

    def compare(self, rows: int, other_rows: int, ratio: float) -> None:
        """Take the time of a step with `rows` drafted rows over that of its neighbour."""
        growths, variances = self._growths, self._variances
        low, high = sorted((rows, other_rows))
        shares = [
            (index, (min(high, end) - max(low, start)) / (end - start))
            for index, (start, end) in enumerate(_RANGES if low < high else ())
            if start < high and low < end
        ]
        error = log(ratio if rows >= other_rows else 1 / ratio)
        variance = self._noise
        for index, share in shares:
            error -= share * growths[index]
            variance += share * share * variances[index]
        limit = 3 * sqrt(variance)  # beyond is a stall
        error = min(max(error, -limit), limit)
        for index, share in shares:
            gain = share * variances[index] / variance
            growths[index] = max(growths[index] + gain * error, self._least_share * self._guesses[index])
            variances[index] *= 1 - gain * share
        self._noise = max(self._noise * (0.9 + 0.1 * error * error / variance), _LEAST_NOISE)
        self._steps += 1
        if fades := self._steps % _FADE_STEPS == 0:
            for index, guess in enumerate(self._guesses):
                growths[index] += _FADE * (guess - growths[index])
                variances[index] += _FADE * ((_GUESS_ERROR * guess) ** 2 - variances[index])
        if shares or fades:
            self.costs = self._row_costs()

    def _row_costs(self) -> list[float]:
        costs: list[float] = []
        step = 1.0
        for (start, end), growth in zip(_RANGES, self._growths, strict=True):
            added = step * (exp(growth) - 1)
            costs += [added / (end - start)] * (end - start)
            step += added
        return costs


class StepCosts:
    """For one load. Costs are in steps without drafts, and prices in the tokens that the time would give."""

    def __init__(self, sequence_count: int) -> None:
        self._curve = RowCurve(sequence_count)
        self._previous = (0, 0, 0.0)  # sequences, drafted rows and seconds of the last step
        self._plain_seconds = 0.0
        self._gain = 1.0  # the present rate, over that without drafts
        self._level_cost = 0.0
        self._rows_per_level = 1.0
        self._drafted_steps, self._most_drafted_steps = 0, _FIRST_DRAFTED_STEPS  # in a row

    @property
    def needs_plain_step(self) -> bool:
        return self._drafted_steps >= self._most_drafted_steps

    def row_price(self, sequence_count: int) -> float:
        """Of checking one more drafted token, on average while each sequence has a few."""
        costs = self._curve.costs[: 4 * sequence_count]
        return self._rate(sequence_count) * sum(costs) / len(costs)

    def level_prices(self, sequence_count: int, depth: int) -> list[float]:
        """Of having a model draft each level for one sequence, and of checking it, if all go as deep."""
        costs, rate = self._curve.costs, self._rate(sequence_count)
        width = max(round(sequence_count * max(self._rows_per_level, 1.0)), 1)
        prices = []
        for first in range(0, depth * width, width):
            level = costs[first : first + width] or costs[-1:]
            prices.append(rate * (self._level_cost + sum(level) / len(level) * width / sequence_count))
        return prices

    def worthwhile(self, sequence_count: int, chances: list[float], other_rows: int) -> int:
        """How many of the drafted tokens with these chances, likeliest first, give the highest rate."""
        rate, costs = self._rate(sequence_count), self._curve.costs
        growth = 1 + sum(costs[:other_rows])
        best_count, best, profit = 0, 0.0, 0.0
        for count, (chance, cost) in enumerate(zip(chances, costs[other_rows:], strict=False), 1):
            growth += cost
            if growth > _MOST_SHARED_GROWTH and sequence_count > 1:
                break
            profit += chance - rate * cost
            if profit > best:
                best_count, best = count, profit
        return best_count

    def steady_length(self, sequence_count: int, chances: list[float]) -> int:
        """How much of a chain gives the highest rate, if every step will have one like it."""
        tokens, cost = float(sequence_count), 1.0
        best_length, best = 0, tokens
        for length, (chance, row_cost) in enumerate(zip(chances, self._curve.costs, strict=False), 1):
            tokens, cost = tokens + chance, cost + row_cost
            if tokens > best * cost:
                best_length, best = length, tokens / cost
        return best_length

    def record_step(self, sequence_count: int, drafted_rows: int, tokens: int, seconds: float) -> None:
        """Take a step that only decoded. `seconds` is the target's time."""
        if seconds <= 0:
            return
        if self.needs_plain_step and not drafted_rows:
            self._most_drafted_steps = min(2 * self._most_drafted_steps, _MOST_DRAFTED_STEPS)
        self._drafted_steps = self._drafted_steps + 1 if drafted_rows else 0
        last_count, last_rows, last_seconds = self._previous
        self._previous = sequence_count, drafted_rows, seconds
        if last_count == sequence_count:
            self._curve.compare(drafted_rows, last_rows, seconds / last_seconds)
        cost = 1 + sum(self._curve.costs[:drafted_rows])
        plain, known = seconds / cost, self._plain_seconds
        self._plain_seconds = known + 0.2 * (min(plain, 2 * known) - known) if known else plain
        cost += self._level_cost * drafted_rows / max(self._rows_per_level, 1.0)
        self._gain += 0.1 * (tokens / sequence_count / cost - self._gain)

    def record_drafting(self, sequence_count: int, levels: int, rows: int, seconds: float) -> None:
        """Take a call to a model that drafted `levels` levels in all, which added `rows` rows to the step."""
        self._rows_per_level += 0.2 * (rows / levels - self._rows_per_level)
        if not self._plain_seconds:
            return
        sample, known = seconds / levels / self._plain_seconds, self._level_cost
        if sample < known:
            self._level_cost += 0.5 * (sample - known)
        else:
            # A call that caught up on a prompt says little about the next, so the estimate rises slowly.
            self._level_cost += 0.2 * (min(sample, max(3 * known, 0.3 / sequence_count)) - known)

    def record_departure(self, sequence_count: int) -> None:
        """One of so many sequences has ended, and the next may be of another kind."""
        self._gain += (1 - self._gain) / sequence_count

    def _rate(self, sequence_count: int) -> float:
        return sequence_count * max(self._gain, _MARGIN)


class Acceptance:
    """Decaying counts of the drafted tokens that were reached, and of those that were accepted."""

    __slots__ = ("accepted", "reached")

    def __init__(self, accepted: float = 0.0, reached: float = 0.0) -> None:
        self.accepted, self.reached = accepted, reached

    @property
    def chance(self) -> float:
        return self.accepted / self.reached

    def add(self, accepted: int, reached: int, memory: float) -> None:
        self.accepted = self.accepted * memory + accepted
        self.reached = self.reached * memory + reached


class DepthChooser:
    def __init__(self) -> None:
        self._shared = Acceptance(3.0, 5.0)
        self._idle_steps = 0
        self._pause = _FIRST_PAUSE

    def choose(self, sequences: list[Acceptance], prices: list[float]) -> list[int]:
        """Goes as deep as a level's chance of being accepted exceeds its price."""
        shared = self._shared.chance
        depths = []
        for own in sequences:
            chance = (own.accepted + _SHARED_WEIGHT * shared) / (own.reached + _SHARED_WEIGHT)
            depth = 0
            while depth < len(prices) and chance ** (depth + 1) > prices[depth]:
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

    def record(self, own: Acceptance, accepted: int, reached: int) -> None:
        """Called for every step of a sequence, so that one which sits out returns to the shared rate."""
        own.add(accepted, reached, _OWN_MEMORY)
        if reached:
            self._shared.add(accepted, reached, _SHARED_MEMORY)
