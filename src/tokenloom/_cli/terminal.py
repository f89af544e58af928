"""Writes to a terminal: text that is safe to print, and progress bars."""

import time
from typing import TYPE_CHECKING, TextIO

if TYPE_CHECKING:
    from tokenloom._protocol.worker import Loading

_VISIBLE = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t"}


def printable(text: str) -> str:
    """Control characters are spelled out, so the text cannot move the cursor or command the terminal."""
    return text.replace("\r\n", "\n").translate(_VISIBLE)


def size_text(size: int) -> str:
    if size >= 1e9:
        return f"{size / 1e9:,.2f} GB"
    return f"{size / 1e6:,.{int(0 < size < 1e7)}f} MB"


def as_table(rows: list[list[str]]) -> str:
    """The first column is aligned to the left, and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [[row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in rows]
    return printable("\n".join("  ".join(line).rstrip() for line in lines))


_BAR_WIDTH = 24
_TERMINAL_SECONDS = 0.05
_LOG_SECONDS = 2.0


class ProgressBar:
    """One line that is redrawn on a terminal; in a log, a line now and then."""

    def __init__(self, stream: TextIO, label: str) -> None:
        self._stream = stream
        self._label = label
        self._redraws = stream.isatty()
        self._next_moment = 0.0

    def draw(self, share: float, amount: str) -> None:
        now = time.monotonic()
        if now < self._next_moment:
            return
        self._next_moment = now + (_TERMINAL_SECONDS if self._redraws else _LOG_SECONDS)
        if self._redraws:
            self._stream.write(
                f"\r{self._label} [{'#' * int(share * _BAR_WIDTH):{_BAR_WIDTH}}] {amount}\x1b[K"
            )
        else:
            self._stream.write(f"{self._label}: {amount}\n")
        self._stream.flush()

    def close(self) -> None:
        if self._redraws:
            self._stream.write("\r\x1b[K")
            self._stream.flush()


class LoadProgress(ProgressBar):
    def __init__(self, stream: TextIO) -> None:
        super().__init__(stream, "Loading weights")

    def show(self, loading: "Loading") -> None:
        share = loading.done_bytes / max(loading.total_bytes, 1)
        self.draw(share, f"{share:.0%} of {loading.total_bytes / 1e6:,.0f} MB")
