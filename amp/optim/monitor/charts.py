"""Lay out a series as the coordinates of an SVG chart, in percent of its width and height."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_COLUMNS = 500
"""A longer series is drawn as the least and the greatest value in each of this many columns."""


class Chart(NamedTuple):
    title: str
    path: str
    """The line, as an SVG path in a box of 100 by 100."""
    ticks: dict[str, float]
    """Each label of the vertical axis, with its distance from the top."""


def across(step: float, span: tuple[int, int]) -> float:
    return round(100 * (step - span[0]) / max(span[1] - span[0], 1), 2)


def step_ticks(span: tuple[int, int]) -> dict[str, float]:
    return {f"{x:.0f}": across(x, span) for x in _round_numbers(*span) if x == int(x)}


def chart(
    title: str,
    points: Sequence[tuple[int, float | None]],
    span: tuple[int, int],
    *,
    base: int | None = None,
    covering: Sequence[float] = (),
) -> Chart | None:
    """Return a chart with a gap at each value that cannot be drawn, or None if none can.

    With a `base` the axis is logarithmic. It reaches at least to the values in `covering`.
    """
    ys = np.array([math.nan if y is None else y for _, y in points])
    with np.errstate(all="ignore"):
        ys = np.log(ys) / math.log(base) if base else np.clip(ys, -1e300, 1e300) + 0 * ys
    if not (drawn := np.isfinite(ys)).any():
        return None
    low, high = min([ys[drawn].min(), *covering]), max([ys[drawn].max(), *covering])
    if base:
        low, high = math.floor(low + 1e-9), math.ceil(high - 1e-9)
    if high - low <= 1e-9 * abs(high):
        margin = 1 if base else abs(high) / 10 or 1
        low, high = low - margin, high + margin

    def down(y: float) -> float:
        return round(100 * (high - y) / (high - low), 2)

    xs = (across(step, span) for step, _ in points)
    pieces, is_joined = [], False
    for _, column in itertools.groupby(zip(xs, ys, strict=True), lambda p: p[0] * _COLUMNS // 100):
        finite = [p for p in column if math.isfinite(p[1])]
        ends = {min(finite, key=lambda p: p[1]), max(finite, key=lambda p: p[1])} if finite else ()
        for x, y in sorted(ends):
            pieces.append(f"L{x} {down(y)}" if is_joined else f"M{x} {down(y)}h0")
            is_joined = True
        is_joined &= bool(finite)
    marks = [y for y in _round_numbers(low, high) if not base or y == int(y)]
    return Chart(title, "".join(pieces), {_label(y, base): down(y) for y in marks})


def _label(y: float, base: int | None) -> str:
    if base is None:
        return f"{y:.6g}"
    return f"{float(base) ** y:g}" if -4 <= y <= (16 if base == 2 else 4) else f"{base}^{y:.0f}"


def _round_numbers(low: float, high: float) -> list[float]:
    """Return a few multiples of 1, 2 or 5 times a power of ten, from `low` to `high`."""
    least = (high - low) / 5 or 1
    unit = next(
        x for m in (1, 2, 5, 10) if (x := m * 10.0 ** math.floor(math.log10(least))) >= least
    )
    return [
        k * unit for k in range(math.ceil(low / unit - 1e-9), math.floor(high / unit + 1e-9) + 1)
    ]
