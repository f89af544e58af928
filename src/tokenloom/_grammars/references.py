"""Reads a JSON schema: where its references lead, and which of its alternatives exclude each other."""

import contextlib
import json
from itertools import combinations
from typing import Any
from urllib.parse import unquote

from tokenloom._protocol.errors import RequestError

_TYPES = frozenset({"null", "boolean", "number", "string", "array", "object"})
_TYPE_OF = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}
_MOST_DEPTH = 4  # of the comparison of two alternatives, which may be recursive


class Document:
    def __init__(self, root: Any) -> None:
        self._root = root
        self._named: dict[str, Any] = {}  # by the last part of an id, or by an anchor
        nodes = [root]
        for node in nodes:
            if isinstance(node, dict):
                for keyword, prefix in ("$id", ""), ("id", ""), ("$anchor", "#"):
                    if isinstance(name := node.get(keyword), str):
                        self._named.setdefault(prefix + name.rstrip("#").rpartition("/")[2], node)
                nodes += node.values()
            elif isinstance(node, list):
                nodes += node

    def target(self, reference: object) -> Any:
        address, _, fragment = str(reference).partition("#")
        if fragment and not fragment.startswith("/"):
            starts, fragment = [self._named.get(f"#{fragment}")], ""
        elif address:
            starts = [self._named.get(address.rpartition("/")[2])]
        else:
            starts = [self._root, *self._named.values()]  # a part with an id has pointers of its own
        node: Any
        for node in starts:
            with contextlib.suppress(LookupError, TypeError, ValueError):
                for step in unquote(fragment).split("/")[1:]:
                    name = step.replace("~1", "/").replace("~0", "~")
                    node = node[int(name) if isinstance(node, list) else name]
                if isinstance(node, dict | bool):
                    return node
        raise RequestError(f'The schema\'s "$ref" to {str(reference)[:200]!r} leads to nothing within it.')

    def resolved(self, node: Any) -> dict[str, Any]:
        """Follows references. The result allows all that `node` does, and may allow more."""
        seen = set()
        while isinstance(node, dict) and "$ref" in node and id(node) not in seen:
            seen.add(id(node))
            node = self.target(node["$ref"])
        return node if isinstance(node, dict) else {}

    def are_exclusive(self, alternatives: list[Any]) -> bool:
        """True only if no value fits two of them."""
        return all(self._exclude(one, other, _MOST_DEPTH) for one, other in combinations(alternatives, 2))

    def tag_of(self, alternatives: list[Any]) -> str | None:
        """A property whose value tells these objects apart, if it is there."""
        objects = [self.resolved(each) for each in alternatives]
        if any(types_of(each) != {"object"} for each in objects):
            return None
        for name in _properties(objects[0]):
            tags = [_properties(each).get(name, True) for each in objects]
            if all(_values(self.resolved(tag)) for tag in tags) and self.are_exclusive(tags):
                return name
        return None

    def _exclude(self, one: Any, other: Any, depth: int) -> bool:
        one, other = self.resolved(one), self.resolved(other)
        shared = types_of(one) & types_of(other)
        values, other_values = _values(one), _values(other)
        if not shared or (values and other_values and values.isdisjoint(other_values)):
            return True
        if depth == 0:
            return False
        for union, rest in (one, other), (other, one):
            parts = union.get("anyOf") or union.get("oneOf")
            if isinstance(parts, list) and all(self._exclude(part, rest, depth - 1) for part in parts):
                return True
        return shared == {"object"} and any(
            self._exclude(_property(one, name), _property(other, name), depth - 1)
            or False in (_property(one, name), _property(other, name))
            for name in (*required_of(one), *required_of(other))
        )


def types_of(node: dict[str, Any]) -> frozenset[str]:
    """Integers count as numbers."""
    named = node.get("type", [*_TYPES])
    names = named if isinstance(named, list) else [named]
    types = frozenset("number" if name == "integer" else str(name) for name in names)
    listed = listed_values(node)
    return types if listed is None else types & {_TYPE_OF.get(type(value), "number") for value in listed}


def listed_values(node: dict[str, Any]) -> list[Any] | None:
    values = [node["const"]] if "const" in node else node.get("enum")
    return values if isinstance(values, list) else None


def required_of(node: dict[str, Any]) -> list[str]:
    names = node.get("required")
    return [name for name in names if isinstance(name, str)] if isinstance(names, list) else []


def _values(node: dict[str, Any]) -> set[object]:
    """Empty unless the node lists its values, and all are scalars."""
    values = listed_values(node) or []
    if any(isinstance(value, dict | list) for value in values):
        return set()
    return {value if type(value) in (int, float) else json.dumps(value) for value in values}


def _properties(node: dict[str, Any]) -> dict[str, Any]:
    properties = node.get("properties")
    return properties if isinstance(properties, dict) else {}


def _property(node: dict[str, Any], name: str) -> Any:
    others = True if "patternProperties" in node else node.get("additionalProperties", True)
    return _properties(node).get(name, others)
