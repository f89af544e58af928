"""Draws a load's throughput and latencies as an SVG image."""

import math
from collections.abc import Sequence
from html import escape

import numpy as np

from tokenloom._bench.client import Reply
from tokenloom._bench.summary import LATENCIES, latency_samples, output_tokens

_WIDTH, _HEIGHT = 370, 170  # of a panel's plotting area
_STYLE = "text{font:12px sans-serif;fill:#555}.title{font-weight:600;font-size:13px;fill:#111}"

_Points = list[tuple[float, float]]


def plot(replies: Sequence[Reply], title: str) -> str:
    panels = [_panel("Output tokens a second", "seconds", _throughput(replies))]
    samples, shares = latency_samples(replies), np.linspace(0, 100, 201)
    for name in ("first_token", "inter_token", "request"):
        values = np.percentile(samples[name], shares).tolist() if samples[name] else []
        panels.append(_panel(f"{LATENCIES[name]}, ms", "percentile", list(zip(shares, values, strict=False))))
    placed = "".join(
        f'<g transform="translate({70 + 450 * (index % 2)} {80 + 250 * (index // 2)})">{panel}</g>'
        for index, panel in enumerate(panels)
    )
    heading = escape("".join(filter(str.isprintable, title)))
    return (
        '<svg xmlns="http://www.w3.org/2000/svg" width="920" height="560" viewBox="0 0 920 560">'
        f'<style>{_STYLE}</style><rect width="920" height="560" fill="#fff"/>'
        f'<text class="title" x="24" y="30">{heading}</text>{placed}</svg>\n'
    )


def _throughput(replies: Sequence[Reply]) -> _Points:
    """A reply's tokens are spread evenly over its events."""
    began = min(reply.sent_at for reply in replies)
    seconds = max(reply.ended_at for reply in replies) - began
    good = [reply for reply in replies if reply.error is None]
    times = [moment - began for reply in good for moment in reply.piece_times]
    weights = [output_tokens(reply) / len(reply.pieces) for reply in good for _ in reply.pieces]
    if not times:
        return []
    tokens, edges = np.histogram(times, bins=30, range=(0, seconds), weights=weights)
    rates = tokens / np.diff(edges)
    return [(edges[index + side], rate) for index, rate in enumerate(rates) for side in (0, 1)]


def _panel(title: str, x_label: str, points: _Points) -> str:
    parts = [f'<text class="title" y="-14">{title}</text>']
    if not points:
        return f'{parts[0]}<text y="20">No data</text>'
    xs, ys = _ticks(max(x for x, _ in points)), _ticks(max(y for _, y in points))
    for tick in ys:
        y = _HEIGHT * (1 - tick / ys[-1])
        parts.append(f'<path d="M0 {y:.1f}h{_WIDTH}" stroke="#e4e4e7"/>')
        parts.append(f'<text x="-8" y="{y + 4:.1f}" text-anchor="end">{tick:g}</text>')
    for tick in xs:
        x = _WIDTH * tick / xs[-1]
        parts.append(f'<text x="{x:.1f}" y="{_HEIGHT + 18}" text-anchor="middle">{tick:g}</text>')
    line = " ".join(f"{_WIDTH * x / xs[-1]:.1f},{_HEIGHT * (1 - y / ys[-1]):.1f}" for x, y in points)
    parts.append(f'<text x="{_WIDTH / 2}" y="{_HEIGHT + 36}" text-anchor="middle">{x_label}</text>')
    parts.append(f'<polyline points="{line}" fill="none" stroke="#4f46e5" stroke-width="2"/>')
    return "".join(parts)


def _ticks(highest: float) -> list[float]:
    """Round numbers from 0 to `highest` or just past it."""
    highest = highest or 1.0
    power = 10.0 ** math.floor(math.log10(highest / 5))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor * 5 >= highest)
    return [step * index for index in range(math.ceil(highest / step) + 1)]
