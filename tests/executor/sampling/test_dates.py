"""A date that the grammar allows is one that Python can hold."""

import datetime
import itertools
import json

import pytest

from tokenloom._executor.sampling.grammar_compiler import GrammarCompiler
from tokenloom._frontend.requests.schemas import with_real_dates
from tokenloom._protocol.worker import Grammar


@pytest.fixture(scope="module")
def allows(model_dir):
    compiler = GrammarCompiler(str(model_dir), 49152, [2])

    def check(schema, value):
        matcher, tokenizer = compiler.matcher(Grammar("json_schema", with_real_dates(json.dumps(schema))))
        return matcher.consume_tokens(tokenizer.tokenize_str(json.dumps(value))) and matcher.is_accepting()

    return check


def exists(year, month, day):
    try:
        return bool(datetime.date(year, month, day))
    except ValueError:
        return False


def test_exactly_the_real_dates_are_allowed(allows):
    schema = {"type": "object", "properties": {"default": {"type": "string", "format": "date"}}}
    for date in itertools.product([0, 1, 4, 1900, 2000, 2023, 2024], range(14), [0, 1, 28, 29, 30, 31, 32]):
        assert allows(schema, {"default": "{:04}-{:02}-{:02}".format(*date)}) == exists(*date), date


def test_times_nulls_and_the_callers_own_pattern(allows):
    schema = {"type": ["string", "null"], "format": "date-time", "pattern": "^2"}
    assert allows(schema, "2024-02-29T23:59:59.5+01:00") and allows(schema, None)
    assert not allows(schema, "2024-02-29T23:59:60Z") and not allows(schema, "1996-02-29T23:59:59Z")


def test_a_value_that_looks_like_a_schema_is_left_alone(allows):
    assert allows({"const": {"format": "date"}}, {"format": "date"})
