"""Puts a grammar in the form that llguidance compiles, and words its refusals."""

from typing import TYPE_CHECKING

from tokenloom._grammars.process import one_line
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.json_spacing import JSON_SPACING
from tokenloom._protocol.worker import Grammar

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer
    from llguidance._lib import JsonCompileOptions

_MAX_FORCED_BYTES = 16 << 10

# These override a schema's own options, so that no keyword is skipped or approximated.
_JSON_OPTIONS: "JsonCompileOptions" = {
    **JSON_SPACING,
    "whitespace_pattern": None,
    "lenient": False,
    "coerce_one_of": False,
}

# llguidance words these faults without naming the keyword that has them.
_SCHEMA_KEYWORDS = {"regex parse error": "pattern", "Pointer": "$ref"}


def definition_of(grammar: Grammar) -> str:
    """Raises `RequestError`. Converting GBNF may take time that grows with the square of its length."""
    from llguidance import LLMatcher
    from llguidance.gbnf_to_lark import any_to_lark

    try:
        match grammar.kind:
            case "json_schema":
                schema = "{}" if grammar.text.strip() == "true" else grammar.text
                return LLMatcher.grammar_from_json_schema(schema, overrides=_JSON_OPTIONS)
            case "regex":
                return LLMatcher.grammar_from_regex(grammar.text)
            case "ebnf":
                return LLMatcher.grammar_from_lark(any_to_lark(grammar.text))
            case "lark":
                return LLMatcher.grammar_from_lark(grammar.text)
    except Exception as error:  # the GBNF converter raises bare `Exception`s
        raise refusal(grammar.kind, str(error)) from error


def fault_of(definition: str) -> str:
    """Why it does not compile, as far as that shows without a tokenizer. Empty if it does."""
    from llguidance import LLMatcher, LLParserLimits

    return LLMatcher.validate_grammar(definition, limits=LLParserLimits(verbose_errors=False))


def compile_definition(
    kind: str, definition: str, tokenizer: "LLTokenizer", max_items: int | None = None
) -> "LLMatcher":
    """`max_items` replaces llguidance's limit on a parser's work for one mask. Raises `RequestError`."""
    from llguidance import LLMatcher, LLParserLimits

    limits = LLParserLimits(verbose_errors=False, step_max_items=max_items)
    matcher = LLMatcher(tokenizer, definition, log_level=0, limits=limits)
    if not matcher.is_error():
        matcher.compute_bitmask()  # works out the forced text too, and does so without the GIL
    if matcher.is_error():
        raise refusal(kind, matcher.get_error())
    _check_forced_text(matcher)
    return matcher


def consume(matcher: "LLMatcher", token: int) -> bool:
    """Whether nothing can follow the token. Raises `RequestError`."""
    matcher.consume_token(token)
    if not matcher.is_stopped():
        _check_forced_text(matcher)
        return False
    check_matcher(matcher)
    return True


def check_matcher(matcher: "LLMatcher") -> None:
    if matcher.is_error():
        raise refusal("grammar", matcher.get_error())


def refusal(kind: str, reason: str) -> RequestError:
    place = ""
    if kind in ("json_schema", "schema"):
        place = next((f' at "{word}"' for sign, word in _SCHEMA_KEYWORDS.items() if sign in reason), "")
    name = "grammar" if kind == "lark" else kind
    return RequestError(f"The {name} cannot be enforced{place}: {one_line(reason)}.")


def _check_forced_text(matcher: "LLMatcher") -> None:
    """llguidance tokenizes all the text that must come next again in every step, which others wait for."""
    if len(matcher.compute_ff_bytes()) > _MAX_FORCED_BYTES:
        raise RequestError(f"The grammar forces more than {_MAX_FORCED_BYTES} bytes of text in a row.")
