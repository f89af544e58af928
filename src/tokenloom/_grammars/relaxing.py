"""Rewrites a JSON schema that llguidance refuses into one that it compiles, giving up as little as it can.

Whatever fits the new schema fits the old one, apart from the keywords that are reported as relaxed.
"""

import json
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

from tokenloom._grammars import strings
from tokenloom._grammars.definition import definition_of, fault_of, refusal
from tokenloom._grammars.references import Document, listed_values, required_of, types_of
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.worker import Grammar

_Node = dict[str, Any]
_Use = tuple[str, str]  # a place in the schema, and a keyword there

_LIMITS = {
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"),
}
_COPIED = {"type", "const", "enum", "required", "pattern", "format", *_LIMITS}
_WITH_SCHEMAS = {"items", "additionalItems", "prefixItems", "additionalProperties", "allOf", "anyOf"}
_WITH_NAMED_SCHEMAS = {"properties", "patternProperties"}
_NEVER_HELD = {  # and the type that each applies to
    **dict.fromkeys(("not", "if", "then", "else", "$dynamicRef", "$recursiveRef")),
    **dict.fromkeys(("uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems"), "array"),
    **dict.fromkeys(("dependencies", "dependentRequired", "dependentSchemas"), "object"),
    **dict.fromkeys(("propertyNames", "unevaluatedProperties"), "object"),
}
_IN_PLACE = {"allOf", "anyOf", "oneOf", "$ref", "if", "dependentSchemas"}
_CONSTRAINING = {*_COPIED, *_WITH_SCHEMAS, *_WITH_NAMED_SCHEMAS, *_NEVER_HELD, *_IN_PLACE}
# For finding which keywords to give up. A count, and not a time, so that the result is always the same.
_SEARCH_CHARACTERS = 2 << 20


def rewrite(text: str, strict: bool) -> tuple[str, tuple[str, ...]] | None:
    """The new schema and its relaxed keywords, or None if it compiles as it is. Raises `RequestError`."""
    if not _fault(text):
        return None
    root = json.loads(text)
    for unrolls in False, True:
        without = partial(_Rewriting, Document(root), root, unrolls)
        result = without(set())
        if "circular" not in (fault := _fault(result.text)):
            break
    if fault:
        # A contradiction is a mistake, but few validators check formats, and zod joins closed objects.
        keywords = {*_LIMITS, "pattern", "format", "patternProperties"}
        if "Unsatisfiable" in fault:
            keywords = {"format", "additionalProperties"} if '"allOf"' in text else {"format"}
        result = _search(without, [use for use in result.doubtful if use[1] in keywords], fault)
    if strict and result.relaxed:
        place, keyword = result.relaxed[0]
        raise RequestError(
            f'The schema\'s "{keyword}" at {place[:200]} cannot be enforced; without strict it is relaxed.'
        )
    return result.text, tuple(sorted({keyword for _, keyword in result.relaxed}))


def _search(without: "Callable[[set[_Use]], _Rewriting]", doubtful: list[_Use], fault: str) -> "_Rewriting":
    """Gives up all that is doubtful, and then takes back, half by half, whatever compiles."""
    dropped = set(doubtful)
    best = without(dropped)
    if last_fault := _fault(best.text) if doubtful else fault:
        raise refusal("schema", last_fault)
    groups = [doubtful]
    for _ in range(_SEARCH_CHARACTERS // max(len(best.text), 1000)):
        if not groups:
            break
        group = groups.pop(0)
        attempt = without(dropped.difference(group))
        if not _fault(attempt.text):
            best, dropped = attempt, dropped.difference(group)
        elif half := len(group) // 2:
            groups += group[:half], group[half:]
    return best


class _Rewriting:
    """Only what can be reached from the root is kept, and every reference leads into the new `$defs`.

    llguidance cannot join a recursive reference with other keywords. With `unrolls`, each part that joins any
    becomes a definition of its own, in which the references that it joins are written out.
    """

    def __init__(self, document: Document, root: Any, unrolls: bool, dropped: set[_Use]) -> None:
        self.relaxed: list[_Use] = []
        self.doubtful: list[_Use] = []  # kept, though llguidance holds them only in some schemas
        self._document = document
        self._dropped = dropped
        self._unrolls = unrolls
        self._names: dict[tuple[int, str | None], str] = {}
        self._targets: list[tuple[str, Any, str]] = []
        result = self._convert(root, "#")
        if isinstance(result, dict):
            for name, node, place in self._targets:  # which grows meanwhile
                result.setdefault("$defs", {})[name] = self._convert(node, place, self._joins(node))
            if _holds("$schema", root.get("$schema")):
                result["$schema"] = root["$schema"]
        self.text = json.dumps(result, separators=(",", ":"))

    def _convert(self, given: Any, place: str, is_joined: bool = False) -> Any:
        if isinstance(given, list):
            return [self._convert(item, f"{place}/{index}", is_joined) for index, item in enumerate(given)]
        if not isinstance(given, dict):
            return given
        if "not" in given and self._allows_all(given["not"]):
            return False
        if self._joins(given) and not is_joined:
            return self._reference(given, place)
        node = dict(given)
        self._restate_required(node)
        self._restate_object(node)
        self._restate_string(node, place)
        if "patternProperties" in node and self._gives_up(place, "patternProperties"):
            _merge_pattern_properties(node)
        result: _Node = {}
        for keyword, value in node.items():
            if keyword in _NEVER_HELD:
                if self._constrains(node, keyword):
                    self.relaxed.append((place, keyword))
            elif _is_doubtful(keyword, value) and self._gives_up(place, keyword):
                continue
            elif keyword in _COPIED:
                result[keyword] = value
            elif keyword in _WITH_NAMED_SCHEMAS and isinstance(value, dict):
                inner = f"{place}/{keyword}"
                result[keyword] = {name: self._convert(value[name], f"{inner}/{name}") for name in value}
            elif keyword in _WITH_SCHEMAS | _WITH_NAMED_SCHEMAS:
                result[keyword] = self._convert(
                    value, f"{place}/{keyword}", is_joined and keyword in _IN_PLACE
                )
            elif keyword == "$ref" and not is_joined:
                result |= self._reference(self._document.target(value), str(value))
        if "$ref" in node and is_joined:
            _add(result, "allOf", [self._convert(self._document.target(node["$ref"]), node["$ref"], True)])
        if "oneOf" in node:
            _add(result, "anyOf", self._alternatives(node["oneOf"], place, is_joined))
        return result

    def _joins(self, node: Any) -> bool:
        if not self._unrolls or not isinstance(node, dict) or _IN_PLACE.isdisjoint(node):
            return False
        return "allOf" in node or len(node.keys() & _CONSTRAINING) > 1

    def _gives_up(self, place: str, keyword: str) -> bool:
        is_dropped = (place, keyword) in self._dropped
        (self.relaxed if is_dropped else self.doubtful).append((place, keyword))
        return is_dropped

    def _reference(self, target: Any, place: str, tag: str | None = None) -> _Node:
        """With a `tag`, the target must have that property."""
        if (key := (id(target), tag)) not in self._names:
            self._names[key] = name = f"d{len(self._names)}"
            target = target if tag is None else _requiring(target, tag)
            self._targets.append((name, target, place))
        return {"$ref": f"#/$defs/{self._names[key]}"}

    def _alternatives(self, branches: Any, place: str, is_joined: bool) -> Any:
        """`oneOf` is `anyOf` if its branches exclude each other. Tags with defaults are made to."""
        if isinstance(branches, list) and not self._document.are_exclusive(branches):
            is_bare = all(self._is_bare(branch) for branch in branches)
            if is_bare and (tag := self._document.tag_of(branches)):
                objects = [self._document.resolved(branch) for branch in branches]
                if not is_joined:
                    return [
                        self._reference(each, f"{place}/oneOf/{at}", tag) for at, each in enumerate(objects)
                    ]
                branches = [_requiring(each, tag) for each in objects]
            else:
                self.relaxed.append((place, "oneOf"))
        return self._convert(branches, f"{place}/oneOf", is_joined)

    def _is_bare(self, node: Any) -> bool:
        """Whether `resolved` loses nothing of it."""
        if not isinstance(node, dict) or "$ref" not in node:
            return node is not False
        target = self._document.target(node["$ref"])
        return node.keys() & _CONSTRAINING == {"$ref"} and isinstance(target, dict) and "$ref" not in target

    @staticmethod
    def _allows_all(node: Any) -> bool:
        return node is True or (isinstance(node, dict) and _CONSTRAINING.isdisjoint(node))

    def _constrains(self, node: _Node, keyword: str) -> bool:
        value = node[keyword]
        if _NEVER_HELD[keyword] not in (None, *types_of(node)):
            return False
        match keyword:
            case "not" | "uniqueItems":
                return value is not False
            case "if":
                return "then" in node or "else" in node
            case "then" | "else":
                return "if" in node and not self._allows_all(value)
            case "minContains" | "maxContains":
                return "contains" in node
            case "propertyNames" | "unevaluatedProperties" | "unevaluatedItems":
                return not self._allows_all(value)
            case "dependencies" | "dependentRequired" | "dependentSchemas":
                return bool(value)
        return True

    @staticmethod
    def _restate_required(node: _Node) -> None:
        """Draft 3 marks each required property by itself."""
        if isinstance(node.get("required"), bool):
            del node["required"]
        if isinstance(properties := node.get("properties"), dict):
            described = {name: each for name, each in properties.items() if isinstance(each, dict)}
            if marked := [name for name, each in described.items() if each.get("required") is True]:
                node["required"] = [*required_of(node), *marked]

    def _restate_object(self, node: _Node) -> None:
        if "unevaluatedProperties" in node and _IN_PLACE.isdisjoint(node):
            node.setdefault("additionalProperties", node.pop("unevaluatedProperties"))
        if not isinstance(node.get("propertyNames"), dict) or not self._is_bare(node["propertyNames"]):
            return
        names = self._document.resolved(node["propertyNames"])
        rules = names.keys() & _CONSTRAINING - {"type"}
        properties, others = node.get("properties", {}), node.get("additionalProperties", True)
        if "string" not in types_of(names) or not isinstance(properties, dict):
            return
        if rules in ({"enum"}, {"const"}) and "patternProperties" not in node:
            allowed = [name for name in listed_values(names) or () if isinstance(name, str)]
            node["properties"] = {name: properties.get(name, others) for name in allowed}
        elif rules == {"pattern"} and _holds("pattern", names["pattern"]) and not properties:
            if "patternProperties" in node:
                return
            node["patternProperties"] = {names["pattern"]: others}
        elif rules:
            return
        if rules:
            node["additionalProperties"] = False
        del node["propertyNames"]

    def _restate_string(self, node: _Node, place: str) -> None:
        name, pattern = node.get("format"), node.get("pattern")
        if "string" not in types_of(node):
            node.pop("format", None)
            node.pop("pattern", None)
            return
        if isinstance(pattern, str) and not _holds("pattern", pattern) and not strings.is_malformed(pattern):
            self.relaxed.append((place, "pattern"))
            node["pattern"] = strings.without_assertions(pattern)
            if not _holds("pattern", node["pattern"]):
                del node["pattern"]
        if isinstance(name, str) and not _holds("format", name):
            del node["format"]
            if name in strings.FREE_FORMATS or (pattern and name in strings.FORMATS_WITH_PATTERNS):
                return
            if name in strings.PATTERN_OF_FORMAT:
                _add(node, "pattern", strings.PATTERN_OF_FORMAT[name])
            else:
                self.relaxed.append((place, "format"))


def _requiring(node: _Node, name: str) -> _Node:
    return {**node, "required": [*required_of(node), name]}


def _is_doubtful(keyword: str, value: Any) -> bool:
    """A value of the wrong type is not, so it is refused."""
    if keyword in _LIMITS:
        return isinstance(value, int | float) and (value >= 0 or keyword.lower().endswith("imum"))
    if keyword in ("pattern", "format"):
        return _holds(keyword, value)
    return keyword == "additionalProperties" and value is False


def _merge_pattern_properties(node: _Node) -> None:
    """Any other property may then have the value that one of the patterns gives."""
    patterns = node.pop("patternProperties")
    if isinstance(patterns, dict):
        node["additionalProperties"] = {
            "anyOf": [*patterns.values(), node.get("additionalProperties", False)]
        }


def _add(node: _Node, keyword: str, value: Any) -> None:
    if keyword not in node:
        node[keyword] = value
    else:
        node["allOf"] = [{"allOf": node.get("allOf", [True])}, {keyword: value}]


def _holds(keyword: str, value: object) -> bool:
    return isinstance(value, str) and _holds_string(keyword, value)


@lru_cache(1024)
def _holds_string(keyword: str, value: str) -> bool:
    return not _fault(json.dumps({"type": "string", keyword: value}))


def _fault(text: str) -> str:
    if text == "false":
        return 'Unsatisfiable schema: "not" or false leaves no value'
    return fault_of(definition_of(Grammar("json_schema", text)))
