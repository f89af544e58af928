"""Small checks of a request's fields. Each raises a `RequestError` that names the field."""

from collections.abc import Collection

from tokenloom._frontend.requests import limits
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.worker import Ready


def check_name(name: str | None, param: str) -> None:
    if name is not None:
        rule = f"1 to {limits.MAX_NAME_CHARACTERS} characters long"
        require(0 < len(name) <= limits.MAX_NAME_CHARACTERS, param, rule, len(name))
        check_unicode(name, param)


def require(holds: bool, param: str, rule: str, value: float) -> None:
    if not holds:
        raise RequestError(f"{param} must be {rule}, not {value}.", param=param)


def check_count(items: Collection[object], most: int, param: str) -> None:
    if len(items) > most:
        raise RequestError(f"{param} has {len(items)} entries, and the limit is {most}.", param=param)


def check_unicode(text: str, param: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        message = f"{param} is not valid Unicode: it holds half of a surrogate pair."
        raise RequestError(message, param=param) from None


def check_token_ids(ids: Collection[int], param: str, info: Ready) -> None:
    if ids and (min(ids) < 0 or max(ids) >= info.vocab_size):
        wrong = next(id for id in ids if not 0 <= id < info.vocab_size)
        raise RequestError(
            f"Token id {wrong} in {param} is outside the vocabulary of {info.vocab_size} tokens.", param=param
        )
