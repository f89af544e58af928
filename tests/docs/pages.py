"""Reads the manual: its pages, their headings and their examples."""

import re
import textwrap
from dataclasses import dataclass
from pathlib import Path

from tests.support import PROJECT

ROOT = PROJECT
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CONTRIBUTING = ROOT / "CONTRIBUTING.md"  # its commands run the tests, so no test runs them
_FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True)
class Block:
    page: Path
    line: int
    language: str
    text: str

    def __str__(self):
        return f"{self.page.name}:{self.line}"


def blocks(page, *languages):
    text = page.read_text()
    return [
        Block(page, text.count("\n", 0, found.start()) + 1, found[1], textwrap.dedent(found[2]))
        for found in _FENCE.finditer(text)
        if not languages or found[1] in languages
    ]


def all_blocks(*languages):
    return [block for page in PAGES for block in blocks(page, *languages)]


def prose(page):
    return _FENCE.sub("", page.read_text())


def anchors(page):
    """As GitHub derives them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    titles = (re.sub(r"\[(.*?)\]\(.*?\)", r"\1", heading) for heading in headings)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def commands(script):
    """A shell example's commands, each on one line and without its comment."""
    lines = re.sub(r"\\\n\s*", "", script).replace(" && ", "\n").splitlines()
    return [command for line in lines if (command := re.sub(r"(^|\s)#.*", "", line).strip())]
