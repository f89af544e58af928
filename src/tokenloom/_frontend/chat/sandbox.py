"""The Jinja dialect that chat templates are written in. Imported late, since Jinja is slow to load.

Jinja's sandbox guards what a template can reach. Here every loop, call and operator also answers to the
`Limits` of the rendering, and does so before it makes anything large.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from functools import wraps
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from tokenloom._frontend.chat.render_limits import Runaway, current_limits, own_size

_INTEGER_BITS = 1 << 14
# These filters look no deeper than a value's top level.
_SHALLOW_FILTERS = {
    "attr", "count", "d", "default", "first", "items", "last", "length", "list", "map", "reject",
    "rejectattr", "reverse", "select", "selectattr",
}  # fmt: skip

# The filters and methods that can put an argument, or as many characters as it says, into their result
# many times. Each tells how many times, from its subject and its first argument.
_REPEATS: dict[str, Callable[[Any, Any], int]] = {
    **dict.fromkeys(("batch", "center", "ljust", "rjust", "slice", "to_bytes", "zfill"), lambda *_: 8),
    **dict.fromkeys(("translate", "urlize", "wordwrap"), lambda text, _: len(str(text))),
    **dict.fromkeys(("format", "format_map"), lambda text, _: sum(map(str(text).count, "%{"))),
    "expandtabs": lambda text, _: str(text).count("\t"),
    "indent": lambda text, _: len(str(text).splitlines()) + 1,
    "join": lambda items, _: len(items) if isinstance(items, Sequence | dict) else 1,
    "replace": lambda text, old: str(text).count(str(old)),
    "round": lambda *_: 1 << 12,
    "tojson": lambda value, _: 0 if isinstance(value, str) else current_limits().measure(value) // 16,
}


def _check_growth(name: str, subject: Any, arguments: Sequence[Any]) -> None:
    limits = current_limits()
    size = limits.measure((subject, arguments))
    if name not in _REPEATS or not arguments:
        return
    if name == "replace":
        each = max(map(own_size, arguments))
    else:
        numbers = [abs(number) for number in arguments if isinstance(number, int)]
        if name.startswith("format"):
            widths = re.findall(r"[%:][^\d%{}]{0,3}(\d{1,12})(?:\.(\d{1,12}))?", str(subject))
            numbers = numbers if "*" in str(subject) or ":{" in str(subject) else []
            numbers += [int(digits or 0) for pair in widths for digits in pair]
        each = max([*numbers, *map(limits.measure, arguments)])
    limits.require(size + each * _REPEATS[name](subject, arguments[0]))


def _listed(value: Any) -> Any:
    return list(_each(value)) if isinstance(value, Iterator) else value


def _each(items: Iterable[Any]) -> Iterator[Any]:
    check_time = current_limits().check_time
    for item in items:
        check_time()
        yield item


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value
    current_limits().measure(value)
    return current_limits().keep(str(value))


def _joined(values: Iterable[Any]) -> str:
    texts, limits = [_text(value) for value in values], current_limits()
    limits.require(sum(map(own_size, texts)))
    return limits.keep("".join(texts))


def _compared(value: Any) -> Any:
    if isinstance(value, list | tuple | dict):
        current_limits().measure(value)
    return value


def _limited_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    at = int(hasattr(function, "jinja_pass_arg"))  # such a filter is first given Jinja's own state

    @wraps(function)
    def run(*arguments: Any, **options: Any) -> Any:
        subject, others = arguments[at], arguments[at + 1 :]
        if name not in _SHALLOW_FILTERS:
            subject = _listed(subject)
            _check_growth(name, subject, [*others, *options.values()])
        if name == "list" and isinstance(subject, str):
            current_limits().require(8 * len(subject))
        elif name in ("list", "sum"):
            subject = _each(subject)
        return current_limits().keep(function(*arguments[:at], subject, *others, **options))

    return run


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("+", "*", "**", "%"))
    concat = staticmethod(_joined)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        limits = current_limits()
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > _INTEGER_BITS:
                raise Runaway(f"was stopped at a number of over {_INTEGER_BITS} bits")
        elif operator == "%":
            _check_growth("format", left, right if isinstance(right, tuple) else [right])
        else:
            times = [n for n in (left, right) if operator == "*" and isinstance(n, int)]
            limits.require((own_size(left) + own_size(right)) * max(times, default=1))
        return limits.keep(super().call_binop(context, operator, left, right))

    def call(self, context: Context, function: Any, /, *arguments: Any, **options: Any) -> Any:
        method = getattr(function, "__wrapped__", function)  # Jinja wraps `str.format`
        subject = getattr(method, "__self__", None)
        if isinstance(subject, str | bytes | int):
            arguments = tuple(map(_listed, arguments))
            given = [*arguments, *(value for key, value in options.items() if not key.startswith("_"))]
            if method.__name__ == "join" and given:
                subject, given = given[0], [subject]
            _check_growth(method.__name__, subject, given)
        current_limits().check_time()
        return current_limits().keep(super().call(context, function, *arguments, **options))

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """As in llama.cpp, a template may add to and take from the lists that it makes."""
        is_own_list = type(obj) is _OwnList and attr in ("append", "pop")
        return is_own_list or super().is_safe_attribute(obj, attr, value)


class _OwnList(list[Any]):
    pass


_HOOKS: dict[str, Callable[[Any], Any]] = {
    "_each": _each,
    "_joined": _joined,
    "_compared": _compared,
    "_kept": lambda value: current_limits().keep(value),
    "_own": _OwnList,
}


def _hooked(name: str, node: nodes.Expr) -> nodes.Expr:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class _AddHooks(NodeTransformer):
    """Covers the syntax for which Jinja's sandbox has no hook."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = _hooked("_each", node.iter)  # type: ignore[arg-type]
        elif isinstance(node, nodes.Concat):
            return _hooked("_joined", nodes.Tuple(node.nodes, "load", lineno=node.lineno))
        elif isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice):
            return _hooked("_kept", node)
        elif isinstance(node, nodes.List) and not node.items:
            return _hooked("_own", node)
        elif isinstance(node, nodes.Compare) and not isinstance(node.ops[0].expr, nodes.Const):
            node.expr = _hooked("_compared", node.expr)
        return node


class _GenerationBlock(Extension):
    """`{% generation %}` marks the assistant's text for trainers; here it only prints its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model saw in training."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(_text(message)[:1000])


def compile_template(source: str) -> jinja2.Template:
    """Raises ValueError, naming the line, for a template that does not parse. Render it under `limited`."""
    environment = _Sandbox(
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=[_GenerationBlock, loopcontrols],
        optimized=False,
        finalize=_text,
    )
    filters = environment.filters | {"tojson": _to_json}
    environment.filters = {name: _limited_filter(name, each) for name, each in filters.items()} | _HOOKS
    del environment.globals["lipsum"]
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    try:
        tree = _AddHooks().visit(environment.parse(source))
        return environment.from_string(tree.set_environment(environment))
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"line {error.lineno}: {error.message}") from None
