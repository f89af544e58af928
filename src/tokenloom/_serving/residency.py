"""Decides which models are in memory. It holds only numbers and is given the time, so it is tested alone."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

# While a load waits, another busy model is closed this often, so one long reply need not hold it up.
PATIENCE_SECONDS = 5.0
_FOR_EVER = 1e9  # seconds; far more could not be written as a date


@dataclass(eq=False)
class Resident:
    """One model's claim on memory, which it holds in every phase but "out"."""

    size: int = 0
    phase: Literal["out", "loading", "in", "leaving"] = "out"
    users: int = 0  # the calls that have it
    last_used: float = 0.0
    keep_alive: float | None = None  # a request's, which replaces the server's until the model leaves
    is_closed: bool = False  # further calls wait, so that it falls idle and can make room
    must_leave: bool = False  # it has stopped
    is_pinned: Callable[[], bool] = field(default=lambda: False)  # unloading it would lose something


class Moves(NamedTuple):
    unload: list[Resident]
    load: list[Resident]
    refuse: list[Resident]  # pinned models leave them no room
    again_at: float | None  # when to ask again, if nothing changes before


class Residency:
    """Loads happen in the order in which they were first wanted, so none waits for ever."""

    def __init__(self, budget: int, keep_alive: float | None) -> None:
        self.residents: list[Resident] = []
        self.wanted: list[Resident] = []  # those for which calls wait
        self._budget = budget
        self._keep_alive = keep_alive
        self._blocked: Resident | None = None
        self._closed_at = 0.0

    def may_enter(self, model: Resident) -> bool:
        return model.phase == "in" and not (model.is_closed or model.must_leave)

    def expiry(self, model: Resident) -> float | None:
        seconds = self._keep_alive if model.keep_alive is None else model.keep_alive
        if seconds is None or seconds > _FOR_EVER or model.phase != "in" or model.users or model.is_pinned():
            return None
        return model.last_used + seconds

    def advance(self, now: float) -> Moves:
        """Sets the phases of the models that it returns. The caller then carries the moves out."""
        moves = Moves([], [], [], None)
        for model in self.residents:
            is_due = model.must_leave or ((expiry := self.expiry(model)) is not None and expiry <= now)
            if is_due and model.phase == "in" and not model.users:
                self._unload(model, moves)
        blocked = next((model for model in self.wanted if not self._place(model, now, moves)), None)
        if blocked is None:
            self._block(None, now)
        times = [at for model in self.residents if (at := self.expiry(model)) is not None]
        if blocked is not None:
            is_open = self.may_enter(blocked)
            times.append(now if is_open else max(self._closed_at + PATIENCE_SECONDS, now + 1))
        return moves._replace(again_at=min(times, default=None))

    def _place(self, model: Resident, now: float, moves: Moves) -> bool:
        """Returns whether later models may be placed."""
        if model.phase == "loading":
            return True
        if model.phase == "in":  # it was closed for an earlier load, and its calls go ahead of any later one
            self._block(None, now)
            return False
        self._block(model, now)
        if model.phase == "leaving":
            return False
        held = [other for other in self.residents if other.phase != "out"]
        lacking = model.size + _size(held) - self._budget
        if lacking <= 0:
            model.phase = "loading"
            moves.load.append(model)
            return True
        for other in held:
            other.is_closed = other.is_closed and not other.is_pinned()
        movable = [
            other for other in held if other.phase != "in" or other.must_leave or not other.is_pinned()
        ]
        if _size(movable) < lacking:
            moves.refuse.append(model)
            return True
        lacking -= _size([other for other in movable if other.phase == "leaving"])
        self._make_room([other for other in movable if other.phase == "in"], lacking, now, moves)
        return False

    def _make_room(self, loaded: list[Resident], lacking: int, now: float, moves: Moves) -> None:
        loaded.sort(key=lambda model: model.last_used)
        idle = [model for model in loaded if not model.users]
        if _size(idle) >= lacking:
            for model in _least_recent(idle, lacking):
                self._unload(model, moves)
            return
        lacking -= _size([model for model in loaded if model.is_closed or not model.users])
        is_overdue = now >= self._closed_at + PATIENCE_SECONDS
        for model in loaded:
            if model.users and not model.is_closed and (lacking > 0 or is_overdue):
                model.is_closed, self._closed_at, is_overdue = True, now, False
                lacking -= model.size

    def _block(self, model: Resident | None, now: float) -> None:
        """Models are closed only on behalf of the load that is first in line."""
        if model is not self._blocked:
            self._blocked, self._closed_at = model, now
            for other in self.residents:
                other.is_closed = False

    def _unload(self, model: Resident, moves: Moves) -> None:
        model.phase, model.is_closed, model.must_leave = "leaving", False, False
        model.keep_alive = None
        moves.unload.append(model)


def _size(models: list[Resident]) -> int:
    return sum(model.size for model in models)


def _least_recent(idle: list[Resident], lacking: int) -> list[Resident]:
    """The first few that free enough, less any that a larger one among them makes needless."""
    chosen: list[Resident] = []
    for model in idle:
        if _size(chosen) < lacking:
            chosen.append(model)
    for model in chosen[::-1]:
        if _size(chosen) - model.size >= lacking:
            chosen.remove(model)
    return chosen
