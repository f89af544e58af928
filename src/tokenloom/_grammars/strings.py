"""The formats and patterns of JSON schemas that llguidance does not know."""

import re

# These say how a string is used or shown, and every string fits them.
FREE_FORMATS = {"binary", "password", "path", "textarea"}
# zod writes the whole rule as a pattern beside each of these.
FORMATS_WITH_PATTERNS = {
    *(
        "base64",
        "base64url",
        "cidrv4",
        "cidrv6",
        "cuid",
        "cuid2",
        "e164",
        "emoji",
        "ends_with",
        "guid",
        "hex",
    ),
    *("includes", "ksuid", "lowercase", "nanoid", "starts_with", "ulid", "uppercase", "xid"),
}


def _base64(symbols: str) -> str:
    symbol = f"[0-9a-zA-Z{symbols}]"
    return f"^({symbol}{{4}})*({symbol}{{2}}==|{symbol}{{3}}=)?$"


_HEX = "[0-9a-fA-F]"
PATTERN_OF_FORMAT = {
    "base64": _base64("+/"),
    "base64url": _base64("_-"),
    "byte": _base64("+/"),
    **{
        f"uuid{version}": f"^{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}$"
        for version in range(1, 9)
    },
}

_PIECE = re.compile(r"\\.|\[\^?(?:\\.|[^\]\\])*\]|\(\?<?[=!]|.", re.DOTALL)
_OTHER_SPELLINGS = {"[^]": r"[\s\S]", r"\b": "", r"\B": "", r"\Z": "$"}


def without_assertions(pattern: str) -> str:
    """The pattern without look-arounds and word boundaries. It matches all that it did, and more."""
    kept, depth = [], 0
    for piece in _PIECE.findall(pattern):
        if depth or piece.startswith("(?"):
            depth += piece.startswith("(") - (piece == ")")
        else:
            kept.append(_OTHER_SPELLINGS.get(piece, piece))
    return "".join(kept)


def is_malformed(pattern: str) -> bool:
    """Whether its brackets fail to pair up, which no dialect allows."""
    depth = 0
    for piece in _PIECE.findall(pattern):
        depth += piece.startswith("(") - (piece == ")")
        if depth < 0 or piece in ("[", "\\"):
            return True
    return depth > 0
