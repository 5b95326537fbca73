"""Small line charts as SVG text, and the thinned series that they show.

A run redraws its page while it trains, so this must take milliseconds and leave no global state,
neither of which matplotlib could offer.
"""

import html
import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from simmaster.report.text import rounded

_LEFT, _RIGHT, _TOP, _BOTTOM = 50, 16, 10, 24
_MOST_POINTS = 400
_MOST_KEPT = 1600

Points = NDArray[np.float64]
"""Rows of (x, y), finite and with rising x."""


class Samples:
    """A downsampled series of (x, y) that includes the latest point. When full, it drops every second point."""

    def __init__(self) -> None:
        self._kept: list[tuple[float, float]] = []
        self._last: list[tuple[float, float]] = []  # The last point, unless it is among those kept.
        self._count, self._stride = 0, 1

    def add(self, x: float, y: float) -> None:
        self._last = [(x, y)]
        if self._count % self._stride == 0:
            self._kept.append(self._last.pop())
        if len(self._kept) > _MOST_KEPT:
            self._kept, self._stride = self._kept[::2], 2 * self._stride
        self._count += 1

    def points(self) -> Points:
        return np.array(self._kept + self._last, float).reshape(-1, 2)


def line_chart(series: Mapping[str, Points], width: int, height: int, from_zero: bool = False) -> str:
    """Draw series against steps as SVG. The lines have the classes `s0`, `s1`…, for the page's style to colour."""
    lines = [_thinned(points) for points in series.values()]
    every = np.concatenate(lines)
    right, low, high = max(every[:, 0].max(), 1), every[:, 1].min(), every[:, 1].max()
    levels = _round_ticks(min(low, 0) if from_zero else low, high, 4)

    def place(x: float, y: float) -> tuple[float, float]:
        up = (y - levels[0]) / (levels[-1] - levels[0])
        return _LEFT + x / right * (width - _LEFT - _RIGHT), _TOP + (1 - up) * (height - _TOP - _BOTTOM)

    parts = []
    figures = next(n for n in range(3, 18) if len({rounded(level, n) for level in levels}) == len(levels))
    for level in levels:
        y = place(0, level)[1]
        parts.append(f'<path class="grid" d="M{_LEFT} {y:.1f}H{width - _RIGHT}"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y + 4:.1f}" text-anchor="end">{rounded(level, figures)}</text>')
    for steps in (tick for tick in _round_ticks(0, right, max(4, width // 110)) if tick <= right):
        x = place(steps, 0)[0]
        parts.append(f'<text x="{x:.1f}" y="{height - 6}" text-anchor="middle">{rounded(steps)}</text>')
    for index, points in enumerate(lines):
        path = "L".join("{:.1f} {:.1f}".format(*place(*point)) for point in points.tolist())
        parts.append(f'<path class="line s{index}{" dot" if len(points) == 1 else ""}" d="M{path}h0"/>')
    label = html.escape(f"{', '.join(series)} against steps")
    return f'<svg viewBox="0 0 {width} {height}" role="img" aria-label="{label}">{"".join(parts)}</svg>'


def _thinned(points: Points) -> Points:
    if len(points) <= _MOST_POINTS:
        return points
    return np.array([part.mean(0) for part in np.array_split(points, _MOST_POINTS)])


def _round_ticks(low: float, high: float, about: int) -> list[float]:
    if high - low <= 1e-6 * max(abs(low), abs(high), 1e-20):
        low, high = (low - abs(low) / 2, high + abs(high) / 2) if abs(high) > 1e-20 else (0, 1)
    power = 10.0 ** math.floor(math.log10((high - low) / about))
    gap = next(size * power for size in (1, 2, 5, 10) if size * power * about >= 0.8 * (high - low))
    return [index * gap for index in range(math.floor(low / gap), math.ceil(high / gap) + 1)]
