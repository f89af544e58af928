"""Turns a load's replies into figures."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from tokenloom._bench.client import Reply

LATENCIES = {
    "first_token": "First token",
    "inter_token": "Between tokens",
    "per_token": "Per output token",
    "request": "Whole request",
}
_PERCENTILES = {"p50": 50, "p90": 90, "p99": 99, "max": 100}


def output_tokens(reply: Reply) -> int:
    return len(reply.pieces) if reply.completion_tokens is None else reply.completion_tokens


def latency_samples(replies: Sequence[Reply]) -> dict[str, list[float]]:
    """In milliseconds, of the replies that succeeded."""
    good = [reply for reply in replies if reply.error is None]
    seconds = {
        "first_token": [reply.piece_times[0] - reply.sent_at for reply in good if reply.pieces],
        "inter_token": [later - sooner for reply in good for sooner, later in pairwise(reply.piece_times)],
        "per_token": [
            (reply.piece_times[-1] - reply.piece_times[0]) / (output_tokens(reply) - 1)
            for reply in good
            if len(reply.pieces) > 1 and output_tokens(reply) > 1
        ],
        "request": [reply.ended_at - reply.sent_at for reply in good],
    }
    return {name: [1000 * value for value in values] for name, values in seconds.items()}


def summarize(replies: Sequence[Reply]) -> dict[str, Any]:
    """A failed request adds to the time and to nothing else."""
    good = [reply for reply in replies if reply.error is None]
    seconds = max(reply.ended_at for reply in replies) - min(reply.sent_at for reply in replies)
    generated = sum(map(output_tokens, good))
    return {
        "seconds": seconds,
        "succeeded": len(good),
        "failed": len(replies) - len(good),
        "errors": count_errors(replies),
        "prompt_tokens": total([reply.prompt_tokens for reply in good]),
        "cached_tokens": total([reply.cached_tokens for reply in good]),
        "output_tokens": generated,
        "output_tokens_are_events": any(reply.completion_tokens is None for reply in good),
        "requests_per_second": len(good) / seconds,
        "output_tokens_per_second": generated / seconds,
        "latency_ms": {name: _spread(values) for name, values in latency_samples(replies).items()},
    }


def as_table(summary: dict[str, Any]) -> str:
    prompt, cached = (summary[name] for name in ("prompt_tokens", "cached_tokens"))
    unit = "events (the server sent no usage)" if summary["output_tokens_are_events"] else "tokens"
    lines = [
        f"Requests  {summary['succeeded']} succeeded and {summary['failed']} failed "
        f"in {summary['seconds']:.2f} s: {summary['requests_per_second']:.2f} a second",
        f"Output    {summary['output_tokens']} {unit}: {summary['output_tokens_per_second']:.1f} a second",
    ]
    if prompt is not None:
        lines.append(f"Prompts   {prompt} tokens" + ("" if cached is None else f", {cached} of them cached"))
    columns = ("mean", *_PERCENTILES)
    lines += ["", f"{'Milliseconds':18}" + "".join(f"{column:>10}" for column in columns)]
    for name, title in LATENCIES.items():
        spread = summary["latency_ms"][name]
        cells = (f"{spread[column]:10.1f}" if spread else f"{'-':>10}" for column in columns)
        lines.append(f"{title:18}{''.join(cells)}")
    return "\n".join(lines + error_lines(summary["errors"]))


def count_errors(replies: Sequence[Reply]) -> dict[str, int]:
    return dict(Counter(reply.error for reply in replies if reply.error is not None).most_common())


def error_lines(errors: dict[str, int], most: int = 10) -> list[str]:
    counts = list(errors.items())
    if rest := sum(count for _, count in counts[most:]):
        counts[most:] = [("with other messages", rest)]
    return ["", "Errors", *(f"{count:6}  {message}" for message, count in counts)] if counts else []


def total(counts: Sequence[int | None]) -> int | None:
    """None if the server reported none."""
    known = [count for count in counts if count is not None]
    return sum(known) if known else None


def _spread(values: list[float]) -> dict[str, float] | None:
    if not values:
        return None
    percentiles = np.percentile(values, list(_PERCENTILES.values())).tolist()
    return {"mean": float(np.mean(values)), **dict(zip(_PERCENTILES, percentiles, strict=True))}
