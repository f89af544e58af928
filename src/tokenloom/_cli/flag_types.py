"""Parses and checks the value of one flag."""

import argparse

integer = int
upper_case = str.upper


def count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) < 2**63:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, not {text!r}")
    return int(text)


def port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"expected a number from 0 to 65535, not {text!r}")
    return int(text)


def key(text: str) -> str:
    if not text:  # an unset shell variable must not open the server
        raise argparse.ArgumentTypeError("the key is empty")
    return text


def json_object(text: str) -> dict[str, object]:
    import json  # not above, since the worker starts only after the flags are read

    try:
        fields = json.loads(text)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise argparse.ArgumentTypeError(f"expected a JSON object, not {text!r}")
    return fields


def kv_cache_dtype(text: str) -> str:
    if text.startswith(("fp8", "fp4")):
        raise argparse.ArgumentTypeError(f"{text} is not supported; int8 keeps keys and values in 8 bits")
    return text


def non_negative(text: str) -> float:
    try:
        if 0 <= float(text) < float("inf"):
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number of at least 0, not {text!r}")


def positive(text: str) -> float:
    if not 1e-6 <= non_negative(text) <= 1e6:
        raise argparse.ArgumentTypeError(f"expected a number above 0 and up to 1000000, not {text!r}")
    return float(text)


def duration(text: str) -> float:
    """In seconds."""
    unit = {"s": 1, "m": 60, "h": 3600}.get(text[-1:])
    try:
        return min(non_negative(text[:-1] if unit else text) * (unit or 1), 1e9)
    except argparse.ArgumentTypeError:
        raise argparse.ArgumentTypeError(
            f"expected seconds, or a time such as 5m or 2h, not {text!r}"
        ) from None


def streams(text: str) -> int:
    """Each has a thread and a socket."""
    if count(text) > 1000:
        raise argparse.ArgumentTypeError(f"the limit is 1000, not {text}")
    return int(text)
