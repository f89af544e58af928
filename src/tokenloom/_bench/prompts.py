"""Prompts to send: the user's, or made-up ones."""

import json
import random
from itertools import islice
from pathlib import Path

from tokenloom._bench.client import Prompt
from tokenloom._files import read_lines
from tokenloom._protocol.errors import StartupError

_MAX_LINE_CHARACTERS = 32 << 20
_PARTS = (
    ("The baker", "A sailor", "The old judge", "My cousin", "A young doctor", "The mayor", "A stranger"),
    ("found", "painted", "repaired", "sold", "carried", "lost", "described", "borrowed", "hid", "counted"),
    ("a copper key", "three maps", "the broken clock", "a red boat", "some letters", "a box of seeds"),
    ("near the river", "in the market", "behind the mill", "on the bridge", "at the station", "by the gate"),
    ("before dawn.", "last winter.", "on Tuesday.", "during the storm.", "after dinner.", "at noon."),
)


def made_up_prompt(generator: random.Random, words: int) -> str:
    """Its start is its own, so that a prefix cache finds nothing to reuse."""
    notes = [f"{generator.randrange(10**6)}."]
    ending = "Tell these notes as a long story."
    while len(notes) < words:
        notes += " ".join(map(generator.choice, _PARTS)).split()
    return f"{' '.join(notes[: max(words - len(ending.split()), 1)])}\n\n{ending}"


def read_prompts(path: Path, most: int) -> list[Prompt]:
    """One a line: text or, if the first line starts with a brace, JSON as `tokenloom batch` takes it."""
    numbered = enumerate(read_lines(path, _MAX_LINE_CHARACTERS, "prompt file"), 1)
    lines = list(islice(((number, line) for number, line in numbered if line.strip()), most))
    if not lines:
        raise StartupError(f"{path} holds no prompt.")
    is_json = lines[0][1].lstrip().startswith("{")
    prompts: list[Prompt] = []
    for number, line in lines:
        try:
            line.encode()  # fails on bytes that were not text
            if len(line) > _MAX_LINE_CHARACTERS:
                raise ValueError("it is too long")
            prompts.append(_from_json(line) if is_json else line)
        except UnicodeError:
            raise StartupError(f"Line {number} of {path} is neither UTF-8 nor UTF-16 text.") from None
        except (ValueError, RecursionError) as error:
            raise StartupError(f"Line {number} of {path} is not a prompt: {error}.") from None
    return prompts


def _from_json(line: str) -> Prompt:
    match json.loads(line):
        case {"messages": list(messages)} | {"body": {"messages": list(messages)}}:
            return messages
        case {"prompt": str(text)} | {"body": {"prompt": str(text)}}:
            return text
    raise ValueError("it has neither a prompt string nor a list of messages")
