"""Reads a file of replies, audits each, and reports."""

import argparse
import json
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from tokenloom._cli.client_tools import check_destinations, report
from tokenloom._cli.engine_flags import engine_settings, prepare_process
from tokenloom._cli.terminal import ProgressBar, printable
from tokenloom._engine.runtime import Runtime
from tokenloom._files import read_lines, read_text
from tokenloom._frontend.receipts.auditing import Auditor, Verdict
from tokenloom._frontend.receipts.saved_replies import SavedReply, replies_in
from tokenloom._protocol.errors import RequestError, StartupError

_MAX_LINE_CHARACTERS = 1 << 30
_REPLIES_HELD = 1024
_FAULTS_SHOWN = 20

_Found = tuple[int, int, SavedReply | RequestError]  # the line's number, and the reply's place in the line


def run_audit(arguments: argparse.Namespace) -> int:
    """Returns 3 if a reply differs, or else 1 if one could not be checked."""
    path = Path(arguments.replies)
    check_destinations(arguments.replies, arguments.json)
    for name in arguments.images:
        if not Path(name).exists():
            raise StartupError(f"--images names {name}, which does not exist.")
    found = _replies(path)
    if (first := next(found, None)) is None:
        raise StartupError(f"{path} holds no reply.")
    found = chain([first], found)
    prepare_process(arguments)
    results: list[dict[str, Any]] = []
    with (
        closing(Runtime(engine_settings(arguments))) as runtime,
        closing(ProgressBar(sys.stderr, "Auditing")) as bar,
    ):
        auditor = Auditor(runtime.frontend, runtime.chat)
        last_line = sum(1 for _ in read_lines(path, 1 << 16)) if path.is_file() else 0
        while part := list(islice(found, _REPLIES_HELD)):
            replies = [reply for _, _, reply in part if isinstance(reply, SavedReply)]
            verdicts = iter(runtime.run(partial(auditor.check, replies, arguments.images)))
            for line, index, reply in part:
                outcome = next(verdicts) if isinstance(reply, SavedReply) else reply
                results.append({"line": line, "index": index, **_described(outcome)})
            bar.draw(part[-1][0] / max(last_line, part[-1][0]), f"{len(results):,} replies")
    counts = Counter(result["verdict"] for result in results)
    report("audit", _table(results, counts), {"counts": counts, "replies": results}, arguments.json)
    return 3 if counts["differs"] else 1 if counts["unchecked"] else 0


def _replies(path: Path) -> Iterator[_Found]:
    for number, text in _documents(path):
        try:
            for index, reply in enumerate(replies_in(json.loads(text))):
                yield number, index, reply
        except RequestError as error:
            yield number, 0, error
        except (ValueError, RecursionError) as error:
            yield number, 0, RequestError(f"It is not JSON: {error}.")


def _documents(path: Path) -> Iterator[tuple[int, str]]:
    """One a line, or the whole file if it is indented JSON."""
    lines = enumerate(read_lines(path, _MAX_LINE_CHARACTERS, "replies"), 1)
    for count, (number, line) in enumerate(each for each in lines if each[1].strip()):
        if count == 0 and line.strip() in ("{", "["):
            yield number, read_text(path, "replies")
            return
        yield number, line


def _described(outcome: Verdict | RequestError) -> dict[str, Any]:
    if isinstance(outcome, RequestError):
        return {"verdict": "unchecked", "message": str(outcome)}
    if outcome.passed:
        return {"verdict": "same", "message": outcome.message}
    where = {"differs": outcome.differs, "position": outcome.position}
    return {"verdict": "differs", "message": outcome.message, **where}


def _table(results: list[dict[str, Any]], counts: Counter[str]) -> str:
    lines = []
    for verdict, words in ("differs", "differs"), ("unchecked", "cannot be checked"):
        for each in islice((result for result in results if result["verdict"] == verdict), _FAULTS_SHOWN):
            lines.append(f"Line {each['line']}, reply {each['index']}, {words}: {printable(each['message'])}")
    if max(counts["differs"], counts["unchecked"]) > _FAULTS_SHOWN:
        lines.append("There are more, which --json lists.")
    summary = f"{counts['same']:,} of {len(results):,} replies are this model's"
    return "\n".join(
        [*lines, f"{summary}, {counts['differs']:,} differ and {counts['unchecked']:,} cannot be checked."]
    )
