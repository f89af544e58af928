"""Chooses how deep a model drafts for each sequence, down to not at all."""

_MEMORY = 0.95  # about a sequence's last 20 steps count
_SHARED_MEMORY = 0.99
_SHARED_WEIGHT = 6.0  # the acceptance over all sequences counts as this many of a sequence's own tokens
_FIRST_PAUSE, _LONGEST_PAUSE = 32, 512  # steps without a draft before one is tried regardless
_TRIAL_STEPS = 3  # the first pays for catching up, so it cannot show the cost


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
        # Nothing is learnt without drafting, so a verdict against it is tested, ever more seldom.
        self._idle_steps += 1
        if self._idle_steps <= self._pause:
            return depths
        if self._idle_steps == self._pause + _TRIAL_STEPS:
            self._idle_steps, self._pause = 0, min(2 * self._pause, _LONGEST_PAUSE)
        return [1] * len(sequences)

    def record(self, own: Acceptance, depth: int, accepted: int) -> None:
        """Called for every step of a sequence, so that one which sits out returns to the shared rate."""
        reached = min(accepted + 1, depth)
        own.add(accepted, reached, _MEMORY)
        if depth:
            self._shared.add(accepted, reached, _SHARED_MEMORY)
