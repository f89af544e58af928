"""Structured output with the real tokenizer and a fake model, which follows no format by itself."""

import json
import re
import threading

import jsonschema
import pytest
from tokenizers import Tokenizer

from tests.executor.fake_runner import fake_harness
from tokenloom._executor.sampling.grammar_compiler import GrammarCompiler
from tokenloom._protocol.worker import Finish, Grammar, LogprobOptions

VOCAB_SIZE = 49152 + 3  # models often have more logits than their tokenizer has tokens
END = 2
WORD = {"type": "string", "maxLength": 12}


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


def schema_grammar(schema):
    return Grammar("json_schema", json.dumps(schema))


@pytest.fixture(scope="module")
def tokenizer(model_dir):
    return Tokenizer.from_file(str(model_dir / "tokenizer.json"))


@pytest.fixture(scope="module")
def compiler(model_dir):
    return GrammarCompiler(str(model_dir), VOCAB_SIZE, [END])


@pytest.fixture
def harness(compiler):
    return fake_harness(vocab_size=VOCAB_SIZE, compiler=compiler)


def sample(harness, grammar, count=4, **options):
    options = {"stop_token_ids": [END], "temperature": 1.0, **options}
    replies = [harness.submit([5], 200, grammar=grammar, seed=seed, **options) for seed in range(count)]
    harness.drain()
    return replies


@pytest.mark.parametrize(
    "schema",
    [
        record(ok={"type": "boolean"}),
        record(name=WORD, age={"type": "integer", "minimum": 0, "maximum": 120}),
        record(tags={"type": "array", "items": {"enum": ["a", "b", None]}, "maxItems": 3}),
        {"$defs": {"word": WORD}, **record(inner=record(word={"$ref": "#/$defs/word"}))},
        {"anyOf": [{"type": "null"}, {"type": "string", "pattern": "^[a-c]{2}$"}]},
    ],
)
def test_replies_validate(harness, tokenizer, schema):
    for reply in sample(harness, schema_grammar(schema)):
        assert reply.finish.type == "stop"
        jsonschema.validate(json.loads(tokenizer.decode(reply.tokens)), schema)


@pytest.mark.parametrize(
    ("grammar", "pattern"),
    [
        (Grammar("regex", r"[0-9]{3}-(yes|no)"), r"[0-9]{3}-(yes|no)"),
        (Grammar("regex", "🦉ż語"), "🦉ż語"),
        (Grammar("regex", ""), ""),
        (Grammar("ebnf", 'root ::= item "," item\nitem ::= [a-c] | "xyz"'), r"([a-c]|xyz),([a-c]|xyz)"),
        (Grammar("lark", 'start: "<" %json {"type": "boolean"} ">"'), "<(true|false)>"),
    ],
)
def test_replies_match(harness, tokenizer, grammar, pattern):
    for reply in sample(harness, grammar):
        assert reply.finish.type == "stop"
        assert re.fullmatch(pattern, tokenizer.decode(reply.tokens))


def test_a_model_that_loves_whitespace_still_finishes(harness, tokenizer):
    blanks = {tokenizer.encode(blank).ids[0]: 100.0 for blank in (" ", "\n", "\t")}
    [reply] = sample(harness, schema_grammar(record(a={"const": 1}, b={"const": 2})), 1, logit_bias=blanks)
    assert json.loads(tokenizer.decode(reply.tokens)) == {"a": 1, "b": 2}


def test_a_stop_token_cannot_cut_an_object_short(harness, tokenizer):
    [word] = tokenizer.encode("the").ids
    options = {"stop_token_ids": [END, word], "logit_bias": {word: 100.0, END: 100.0}}
    for reply in sample(harness, schema_grammar(record(text=WORD)), **options):
        assert reply.finish.type == "stop"
        assert "text" in json.loads(tokenizer.decode(reply.tokens))


def test_a_stop_token_that_the_grammar_forces_is_text(harness, tokenizer):
    [reply] = sample(harness, Grammar("regex", "1234"), 1, stop_token_ids=tokenizer.encode("2").ids)
    assert (tokenizer.decode(reply.tokens), reply.finish) == ("1234", Finish("stop"))


def test_an_open_ended_grammar_obeys_the_stopping_options(harness):
    digits, eager = Grammar("regex", "[0-9]{1,9}"), {"logit_bias": {END: 100.0}}
    [reply] = sample(harness, digits, 1, **eager)
    assert (len(reply.tokens), reply.finish) == (2, Finish("stop", matched=END))
    assert sample(harness, digits, 1, min_new_tokens=4, **eager)[0].tokens.index(END) == 4
    assert len(sample(harness, digits, 1, stop_token_ids=[], **eager)[0].tokens) == 9


def test_logprobs_ignore_the_mask(harness):
    [forced] = sample(harness, Grammar("regex", "a"), 1, logprobs=LogprobOptions(top=5))
    scored = harness.run([5, *forced.tokens], 0, logprobs=LogprobOptions(0, top=5))
    assert forced.logprobs == scored.prompt_logprobs[1:]


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        (schema_grammar({"type": "string", "pattern": "(["}), "pattern"),
        (schema_grammar({"$ref": "#/$defs/nothing"}), "$ref"),
        (schema_grammar({"not": {}}), "not"),
        (
            schema_grammar({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}),
            "uniqueItems",
        ),
        (schema_grammar({"type": "integer", "minimum": 3, "maximum": 1}), "minimum"),
        (Grammar("json_schema", "{"), "json_schema"),
        (Grammar("regex", "(["), "unclosed"),
        (Grammar("regex", "(" * 50_000 + "a" + ")" * 50_000), "regex"),
        (Grammar("ebnf", "root ::= missing"), "missing"),
        (Grammar("ebnf", "root ::= " + "(" * 50_000), "ebnf"),
        (Grammar("lark", "start: " + "(" * 50_000 + '"a"' + ")" * 50_000), "grammar"),
    ],
    ids=lambda value: value if isinstance(value, str) else value.kind,
)
def test_a_bad_grammar_fails_alone_with_the_reason(harness, grammar, cause):
    neighbour = harness.submit([6], 3)
    [reply] = sample(harness, grammar, 1)
    assert (reply.tokens, reply.finish.status) == ([], 400)
    assert cause in reply.finish.message
    assert "\n" not in reply.finish.message
    assert neighbour.finish == Finish("length")


def test_a_request_can_be_aborted_while_its_grammar_compiles(harness):
    aborted = harness.submit([5], 9, grammar=Grammar("regex", "b+"))
    assert not harness.stepper.flush()
    harness.stepper.abort([aborted.id])
    assert sample(harness, Grammar("regex", "c"), 1)[0].finish.type == "stop"
    assert (aborted.tokens, aborted.finish.type) == ([], "abort")


def test_checking_the_pick_first_draws_what_masking_first_does(harness):
    """A top-k of nearly all tokens cuts nothing here, but has the mask applied before the draw."""
    grammar = schema_grammar(record(first_name=WORD, tags={"type": "array", "items": WORD, "maxItems": 2}))
    masked = sample(harness, grammar, top_k=VOCAB_SIZE - 1)
    assert sample(harness, grammar) == masked


@pytest.mark.parametrize("begun", ["", "1"])
def test_a_stream_that_has_moved_outwaits_queue_timeout_while_it_compiles(model_dir, tokenizer, begun):
    gate = threading.Event()

    class GatedCompiler(GrammarCompiler):
        def matcher(self, grammar):
            assert gate.wait(120)
            return super().matcher(grammar)

    gated = GatedCompiler(str(model_dir), VOCAB_SIZE, [END])
    harness = fake_harness(vocab_size=VOCAB_SIZE, compiler=gated, queue_timeout=0.01, max_running_requests=1)
    moved = [
        harness.submit([5], 9, grammar=Grammar("regex", "123"), reply=tokenizer.encode(begun).ids)
        for _ in range(2)  # so that one waits for a place too
    ]
    fresh = harness.submit([5], 9, grammar=Grammar("regex", "123"))
    while fresh.finish is None:
        harness.step()
    gate.set()
    harness.drain()
    assert fresh.finish.status == 503
    assert [begun + tokenizer.decode(reply.tokens) for reply in moved] == ["123", "123"]
