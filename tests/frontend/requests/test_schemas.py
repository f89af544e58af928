"""Schemas as pydantic and zod write them. Random walks through each grammar go back to a real validator."""

import json
import random
from decimal import Decimal
from enum import Enum
from pathlib import Path
from typing import Annotated, Literal

import pydantic
import pytest

from benchmarks.schemas import compiled, documents, faults
from tokenloom import RequestError
from tokenloom._frontend.requests.schemas import enforceable
from tokenloom._grammars.checks import tried_definition
from tokenloom._grammars.definition import fault_of
from tokenloom._protocol.worker import Grammar


class Colour(Enum):
    RED = "red"
    GREEN = "green"


class Leaf(pydantic.BaseModel):
    kind: Literal["leaf"] = "leaf"


class Branch(pydantic.BaseModel):
    kind: Literal["branch"] = "branch"
    child: "Annotated[Leaf | Branch, pydantic.Field(discriminator='kind')]"


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


def walks(schema, count=8):
    found = documents(compiled(schema), count)
    assert found
    return found


@pytest.mark.parametrize(
    "kind",
    [Path, pydantic.UUID4, bytes, pydantic.SecretStr, pydantic.Base64Bytes, dict[Colour, bool], Branch],
    ids=str,
)
def test_pydantic_takes_what_its_strict_schema_allows(kind):
    model = pydantic.create_model("Model", value=(kind, ...))
    schema, relaxed = enforceable(model.model_json_schema(), strict=True)
    assert relaxed == []
    for document in walks(schema):
        model.model_validate_json(json.dumps(document))


def test_a_set_and_a_decimal_keep_their_types():
    model = pydantic.create_model("Model", tags=(set[bool], ...), price=(Decimal, ...))
    original = model.model_json_schema()
    schema, relaxed = enforceable(original, strict=False)
    assert set(relaxed) - {"pattern"} == {"uniqueItems"}  # some versions give a decimal a look-ahead
    assert [faults(original, document, relaxed) for document in walks(schema)] == [[]] * len(walks(schema))


STRING, FLAG = {"type": "string"}, {"type": "boolean"}
TREE = {"type": "object", "properties": {"next": {"$ref": "#/$defs/tree", "type": "object"}}}


@pytest.mark.parametrize(
    ("part", "keywords"),
    [
        ({"type": "object", "propertyNames": STRING, "additionalProperties": FLAG}, []),
        ({"type": "object", "propertyNames": {"pattern": "^[a-c]$"}, "additionalProperties": FLAG}, []),
        ({"type": "object", "propertyNames": {"maxLength": 2}}, ["propertyNames"]),
        (STRING | {"format": "starts_with", "pattern": "^ab.*"}, []),
        (STRING | {"format": "base64", "contentEncoding": "base64"}, []),
        (STRING | {"format": "colour", "maxLength": 3}, ["format"]),
        (STRING | {"pattern": r"^(?!\.)(?!.*(\.\.))[a-z.(]{2}\b@x$"}, ["pattern"]),
        (STRING | {"pattern": r"^(a|b)\1$"}, ["pattern"]),
        ({"anyOf": [{"not": {}}, FLAG]}, []),
        ({"type": "array", "items": FLAG, "uniqueItems": False}, []),
        ({"allOf": [record(a=FLAG), record(b=FLAG)]}, ["additionalProperties"]),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, ["oneOf"]),
        ({"oneOf": [{"$ref": "#/$defs/tree"}, FLAG]}, []),
        (record(a=FLAG) | {"if": {"required": ["a"]}, "then": {"required": ["b"]}}, ["if", "then"]),
        (
            {"type": "object", "properties": {"a": FLAG, "b": FLAG, "c": FLAG}, "minProperties": 2},
            ["minProperties"],
        ),
        ({"type": "object", "patternProperties": {"a": FLAG, "b": FLAG}}, ["patternProperties"]),
        (record(uniqueItems=STRING | {"format": "path"}, oneOf={"const": {"not": 1}}), []),
    ],
    ids=lambda value: json.dumps(value)[:70],
)
def test_only_what_cannot_be_held_is_relaxed(part, keywords):
    short = {"type": "string", "pattern": "^[xy]+$", "maxLength": 2}
    original = record(value=part, short=short) | {"$defs": {"tree": TREE, "unused": {"not": FLAG}}}
    schema, relaxed = enforceable(original, strict=False)
    assert schema is not original and relaxed == keywords
    for document in walks(schema):
        assert faults(original, document, relaxed) == []
        assert document["short"] in ("x", "y", "xx", "xy", "yx", "yy")
    if keywords:
        with pytest.raises(RequestError, match=f'"{keywords[0]}" at #/properties/value'):
            enforceable(original, strict=True)
    else:  # as a worker does for the native json_schema
        assert fault_of(tried_definition(Grammar("json_schema", json.dumps(original)), 10)) == ""


def test_a_pattern_loses_only_its_look_aheads():
    schema, _ = enforceable(STRING | {"pattern": r"^(?=.*\d)[a-z\d]{3}$"}, strict=False)
    assert all(len(text) == 3 and text.isalnum() for text in walks(schema))


@pytest.mark.parametrize("strict", [False, True])
def test_a_schema_that_compiles_is_left_alone(strict):
    schema = record(a={"oneOf": [STRING, FLAG]}, b={"type": "integer", "format": "int32"}) | {"x-note": 1}
    assert enforceable(schema, strict=strict) == (schema, [])


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        (STRING | {"pattern": "(["}, "pattern"),
        ({"$ref": "#/$defs/nothing"}, r"\$ref"),
        ({"type": "integer", "minimum": 3, "maximum": 1}, "nsatisfiable"),
        (STRING | {"maxLength": "3"}, "maxLength"),
        ({"type": "text"}, "text"),
        ({"const": float("nan")}, "not valid JSON"),
    ],
)
def test_a_faulty_schema_is_refused_rather_than_relaxed(part, cause):
    with pytest.raises(RequestError, match=cause):
        enforceable(record(value=part, tags={"uniqueItems": True}), strict=False)


def random_schema(pick, depth):
    if depth == 0 or pick.random() < 0.2:
        return pick.choice(
            [FLAG, {"const": 1}, {"enum": ["a", 1]}, STRING | {"maxLength": 1}, {"type": "null"}]
        )
    one, other = random_schema(pick, depth - 1), random_schema(pick, depth - 1)
    shapes = [
        {"oneOf": [one, other]},
        {"anyOf": [one, {"type": "array", "items": {"$ref": "#"}, "maxItems": 1}]},
        {"type": "array", "items": one, "maxItems": 2, "uniqueItems": True},
        {
            "type": "object",
            "properties": {"a": one, "b": other},
            "required": pick.sample("ab", pick.randrange(3)),
        },
        {"type": "object", "propertyNames": {"enum": ["a", "b"]}, "additionalProperties": one},
    ]
    return pick.choice(shapes)


def test_whatever_is_enforced_of_a_random_schema_validates():
    outcomes = set()
    for seed in range(80):
        original = random_schema(random.Random(seed), 3)
        schema, relaxed = enforceable(original, strict=False)
        outcomes.add((schema is original, bool(relaxed)))
        for document in walks(schema, 4):
            assert faults(original, document, relaxed) == [], (original, document)
    assert len(outcomes) == 3


def test_a_schema_that_is_slow_to_relax_gets_a_second_try_and_then_is_left_to_the_worker(monkeypatch):
    monkeypatch.setattr("tokenloom._grammars.checks._FIRST_TRY_SECONDS", 0.01)
    slow = {"oneOf": [record(a={"const": number}) for number in range(150)], "not": FLAG}
    assert enforceable(slow, strict=False)[1] == ["not"]
    monkeypatch.setattr("tokenloom._frontend.requests.schemas.MAX_REWRITE_SECONDS", 0.02)
    other = slow | {"title": "not cached"}
    assert enforceable(other, strict=False) == (other, [])
