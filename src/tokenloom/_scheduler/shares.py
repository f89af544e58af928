"""The keys and the calls between which the scheduler is fair."""

from tokenloom._protocol.worker import Submit

CROWD_SIZE = 32
"""A key or a call with more open sequences than this is a crowd, whose sequences take turns."""

# In a call, a sequence counts once more for each 1,024 tokens of its prompt, since its rows cost more.
_TOKENS_FOR_ONE_MORE = 1024
_HEAVIEST = 8


class Share:
    """Counts the open sequences of one key, or of one of its calls."""

    __slots__ = ("is_crowd", "name", "open", "running", "size", "started", "turn", "yields_until")

    def __init__(self, name: str, turn: int = 0) -> None:
        self.name = name  # of the key; empty if keys have no names, and so all calls have the same
        self.open = 0
        self.size = 0  # the same, by weight
        self.is_crowd = False
        self.running = 0
        self.started = 0  # including those that have ended
        self.turn = turn  # for a key: when it came, or last had a sequence admitted
        self.yields_until = 0  # the step until which it expects others, since some have come


class Shares:
    """A share lasts for as long as it has an open sequence."""

    def __init__(self) -> None:
        self.callers: dict[str, Share] = {}
        self.crowd_count = 0
        self._calls: dict[tuple[str, int], Share] = {}
        self._turns = 0

    def join(self, request: Submit) -> "Membership":
        name, key = request.caller, (request.caller, request.call)
        if name not in self.callers:
            self.callers[name] = Share(name, self.next_turn())
        if key not in self._calls:
            self._calls[key] = Share(name)
        weight = min(1 + len(request.prompt) // _TOKENS_FOR_ONE_MORE, _HEAVIEST)
        membership = Membership(self.callers[name], self._calls[key], key, weight)
        self._count(membership, 1)
        return membership

    def leave(self, membership: "Membership") -> None:
        self._count(membership, -1)
        if not membership.call.open:
            del self._calls[membership.key]
        if not membership.caller.open:
            del self.callers[membership.caller.name]

    def next_turn(self) -> int:
        self._turns += 1
        return self._turns

    def _count(self, membership: "Membership", change: int) -> None:
        self.crowd_count -= membership.share.is_crowd
        caller, call = membership.caller, membership.call
        for share, weight in ((caller, 1), (call, membership.weight)):
            share.open += change
            share.size += change * weight
        caller.is_crowd = caller.size > CROWD_SIZE
        # To its end, or the last replies of each large call would slow the others down.
        call.is_crowd = call.size > (0 if call.is_crowd else CROWD_SIZE)
        self.crowd_count += membership.share.is_crowd


class Membership:
    """One sequence's shares. Steps are divided by `share`: the key if it has a name, and else the call."""

    __slots__ = ("call", "caller", "key", "share", "weight")

    def __init__(self, caller: Share, call: Share, key: tuple[str, int], weight: int) -> None:
        self.caller, self.call, self.key, self.weight = caller, call, key, weight
        self.share = caller if caller.name else call

    def count_running(self, change: int) -> None:
        self.caller.running += change
        self.call.running += change
