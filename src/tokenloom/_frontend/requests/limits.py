"""The most that one caller may ask for, which bounds what it costs the others. See docs/limits.md."""

import json
from itertools import chain, islice
from typing import Any, NamedTuple

from tokenloom._frontend.gil import let_loop_pass, uninterruptible

MAX_CONNECTIONS = 8192  # on each port
MAX_HEAD_BYTES = 64 << 10  # the URL and the headers
MAX_BODY_BYTES = 32 << 20
MAX_UPLOAD_BYTES = 256 << 30  # a body of tensors, which goes to a file
MAX_PIPELINED_REQUESTS = 256
MAX_WAITING_CALLS = 1024  # for the budget
DEFAULT_BUDGET_WAIT = 600.0  # seconds. Its holders may themselves wait, for a model that this call keeps
# A request that is being received must end, or grow by this much, in each such time.
RECEIVE_SECONDS = 30.0
MIN_RECEIVED_BYTES = MAX_HEAD_BYTES

MAX_JSON_DEPTH = 64  # far beyond any real schema, and far below the recursion limit of whatever reads it
MAX_JSON_ITEMS = 1 << 20  # strings, arrays and objects: the decoder cannot be interrupted while it makes them
MAX_JSON_VALUES = 4 << 20  # of any kind, numbers too

MAX_SAMPLES = 128  # `n`
MAX_REPLIES = 4096  # prompts in a batch times their `n`
MAX_STOP_STRINGS = 64
MAX_STOP_CHARACTERS = 1024
MAX_TOP_LOGPROBS = 128
MAX_LOGPROB_TOKEN_IDS = 1024
MAX_GRAMMAR_CHARACTERS = 256 << 10
# What prompts report is held and sent whole. Both count over all of a call's replies.
MAX_PROMPT_LOGPROBS = 4 << 20  # positions, times the top and chosen tokens for each
MAX_PROMPT_STATE_NUMBERS = 16 << 20  # positions, times the hidden size
MAX_REPEATED_QUERY = 32 << 20  # characters or ids, counted once for each item that it goes with
MAX_TEXT_CHARACTERS = 8 << 20
MAX_NAME_CHARACTERS = 1024  # a rid, a session id, a cache salt
MAX_CUSTOM_PARAMS_DEPTH = 32
MAX_CUSTOM_PARAMS_VALUES = 1 << 20  # counted once for each reply, since each needs its own copy
MAX_ADAPTER_BYTES = 2 << 30

MAX_SESSIONS = 1024  # of one caller
MAX_SESSION_TURNS = 1024
MAX_SESSION_TOKENS = 256 << 10  # over all of a session's turns, each counted with its history
MAX_CALLER_SESSION_TOKENS = 16 << 20  # over all of its sessions
DEFAULT_SESSION_TIMEOUT = 3600.0  # seconds unused
MAX_SESSION_TIMEOUT = 7 * 24 * 3600.0


MAX_IMAGES = 64
MAX_FILE_BYTES = 24 << 20  # as base64, this fills a request's body
MAX_PIXELS = 80_000_000
MAX_CALL_PIXELS = 4 * MAX_PIXELS
MAX_EDGE = 32768  # a resize's table of weights grows with the edge, however few the pixels

FETCH_SECONDS = 10.0
MAX_REDIRECTS = 4

MAX_HELD_PROMPTS = 384  # with images, over all requests that wait or run: each takes a file descriptor


class BadImage(Exception):
    """The message completes a sentence that starts with the image's name."""


def check_file_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise BadImage(f"is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")


_PIECE_BYTES, _PIECE_VALUES = 256 << 10, 32 << 10  # other threads get their turn between pieces


def load_shallow(text: str) -> Any:
    """For JSON that travels inside a string. Raises ValueError."""
    try:
        value = json.loads(text)
        if text.count("[") + text.count("{") <= MAX_JSON_DEPTH or not is_too_deep(value):
            return value
    except RecursionError:
        pass
    raise ValueError(f"it is nested more than {MAX_JSON_DEPTH} levels deep")


def is_too_deep(value: object) -> bool:
    level: list[Any] = [value]
    for _ in range(MAX_JSON_DEPTH):
        children = chain.from_iterable(
            parent.values() if type(parent) is dict else parent
            for parent in level
            if type(parent) in (dict, list)
        )
        level = []
        while piece := list(islice(children, _PIECE_VALUES)):
            let_loop_pass()
            level += [child for child in piece if type(child) in (dict, list)]
    return bool(level)


class JsonCounts(NamedTuple):
    strings: int
    brackets: int  # that open an array or an object
    commas: int

    @property
    def items(self) -> int:
        return self.strings + self.brackets


def has_too_many_items(data: bytes) -> bool:
    return len(data) > MAX_JSON_ITEMS and count_json(data).items > MAX_JSON_ITEMS


def count_json(data: bytes) -> JsonCounts:
    """Makes no value, and stops once there are too many items."""
    quotes = brackets = commas = 0
    is_escaped = False

    def count_piece(start: int) -> None:
        nonlocal quotes, brackets, commas, is_escaped
        piece = data[start + is_escaped : start + _PIECE_BYTES].replace(b"\\\\", b"").replace(b'\\"', b"")
        is_escaped = piece.endswith(b"\\")
        parts = piece.split(b'"')
        outside_strings = b"".join(parts[quotes % 2 :: 2])
        quotes += len(parts) - 1
        brackets += outside_strings.count(b"[") + outside_strings.count(b"{")
        commas += outside_strings.count(b",")

    for start in range(0, len(data), _PIECE_BYTES):
        uninterruptible(count_piece, start)
        if quotes // 2 + brackets > MAX_JSON_ITEMS:
            break
    return JsonCounts(quotes // 2, brackets, commas)
