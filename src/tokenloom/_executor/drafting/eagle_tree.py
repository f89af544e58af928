"""Grows one request's tree of guesses, likeliest first, as in EAGLE-2."""

from typing import NamedTuple

from tokenloom._executor.drafting.interface import Draft

ROOT = -1


class _Node(NamedTuple):
    token: int
    parent: int
    chance: float  # of being reached and accepted; never more than the parent's
    leads: bool  # it and all its ancestors are first guesses


class GuessTree:
    """`least_chance` prunes side branches. Whether the first guesses pay is settled by the depth."""

    def __init__(self, max_tokens: int, least_chance: float) -> None:
        self._max_tokens = max_tokens
        self._least_chance = least_chance
        self._nodes: list[_Node] = []
        self._level_start = 0

    def add_children(self, parent: int, tokens: list[int], chances: list[float]) -> None:
        above = _Node(0, ROOT, 1.0, True) if parent == ROOT else self._nodes[parent]
        for rank, (token, chance) in enumerate(zip(tokens, chances, strict=True)):
            node = _Node(token, parent, above.chance * min(chance, 1.0), above.leads and not rank)
            if node.leads or node.chance >= self._least_chance:
                self._nodes.append(node)

    def close_level(self, width: int) -> list[tuple[int, int, int]]:
        """The newest nodes that are worth a step of the head, as (node, token, parent)."""
        first, self._level_start = self._level_start, len(self._nodes)
        # A child ranks below its parent, so the last node to make the cut can have none that does.
        best = [index for index in self._ranked()[: self._max_tokens - 1] if index >= first]
        return [(index, self._nodes[index].token, self._nodes[index].parent) for index in best[:width]]

    def draft(self) -> Draft:
        kept = sorted(self._ranked()[: self._max_tokens])
        places = {ROOT: ROOT} | {index: place for place, index in enumerate(kept)}
        parents = [places[self._nodes[index].parent] for index in kept]
        is_chain = all(parent == place - 1 for place, parent in enumerate(parents))
        return Draft([self._nodes[index].token for index in kept], None if is_chain else parents)

    def _ranked(self) -> list[int]:
        """The sort is stable, so a parent always comes before its children."""
        return sorted(range(len(self._nodes)), key=lambda index: -self._nodes[index].chance)
