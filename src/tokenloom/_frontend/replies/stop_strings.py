"""Finds stop strings in time linear in the text, with Aho and Corasick's automaton."""

_ROOT = 0


class StopAutomaton:
    """A state is the longest end of the text that begins a stop string. A call's replies share it.

    States are built when a text first reaches them, so long stop strings cost nothing until they are written.
    """

    def __init__(self, stops: list[str]) -> None:
        self.held = [0]  # by state, the characters that may yet become a match
        self.match: list[str | None] = [None]  # by state, the longest stop string that ends here
        self._fallback = [_ROOT]  # by state, that of the next shorter end
        self._children: list[dict[str, int | list[str]]] = [_by_character(stops, 0)]  # a state, or its stops
        self._depth = [0]

    def advance(self, state: int, text: str) -> tuple[int, int]:
        """Reads up to the end of the first match. Returns the state, and how many characters it read."""
        children, match = self._children, self.match
        for count, character in enumerate(text, 1):
            if state or character in children[_ROOT]:
                state = self._next(state, character)
                if match[state] is not None:
                    return state, count
        return state, len(text)

    def _next(self, state: int, character: str) -> int:
        unbuilt: list[tuple[int, list[str]]] = []  # each falls back on the one after it
        while not isinstance(child := self._children[state].get(character), int):
            if child is not None:
                unbuilt.append((state, child))
            if state == _ROOT:
                child = _ROOT
                break
            state = self._fallback[state]
        while unbuilt:
            parent, stops = unbuilt.pop()
            child = self._children[parent][character] = self._build(self._depth[parent] + 1, stops, child)
        return child

    def _build(self, depth: int, stops: list[str], fallback: int) -> int:
        children = _by_character(stops, depth)
        self.held.append(depth if children else self.held[fallback])
        self.match.append(next((stop for stop in stops if len(stop) == depth), self.match[fallback]))
        self._fallback.append(fallback)
        self._children.append(children)
        self._depth.append(depth)
        return len(self._depth) - 1


def _by_character(stops: list[str], position: int) -> dict[str, int | list[str]]:
    groups: dict[str, list[str]] = {}
    for stop in stops:
        if position < len(stop):
            groups.setdefault(stop[position], []).append(stop)
    return {**groups}


class StopStrings:
    """Holds back the text of one reply that may become a stop string.

    The match that ends first wins, and of those the longest, so the result does not depend on how the
    text was divided into tokens.
    """

    __slots__ = ("_automaton", "_held", "_keep_match", "_state", "matched")

    def __init__(self, automaton: StopAutomaton, keep_match: bool) -> None:
        self._automaton = automaton
        self._keep_match = keep_match
        self._state = _ROOT
        self._held = ""
        self.matched: str | None = None

    def add(self, text: str, may_stop: bool = True) -> str:
        """Returns the text that is now safe to show. Add nothing more once `matched` is set."""
        automaton, window = self._automaton, self._held + text
        while text:
            self._state, count = automaton.advance(self._state, text)
            text = text[count:]
            if may_stop and (match := automaton.match[self._state]) is not None:
                end = len(window) - len(text)
                self.matched, self._held = match, ""
                return window[: end if self._keep_match else end - len(match)]
        safe = len(window) - automaton.held[self._state]
        self._held = window[safe:]
        return window[:safe]

    def flush(self) -> str:
        """The held text, for a reply that ends without a match."""
        held, self._held = self._held, ""
        return held
