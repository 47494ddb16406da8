"""Lay out the page's two drawings of ranges: a chart of all ops, and a histogram for each."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from amp.base.formats import normal_range, parse_format

Row = dict[str, Any]
"""One of the `ops` of the JSON document."""

_TAIL = 0.05
"""The share of the values that lies beyond each end of a mark's bar."""
_SHORTEST = 0.75
"""The least length of a bar, in percent of the chart, so that a single value still shows."""


@dataclass(frozen=True)
class Axis:
    """A logarithmic axis from `2**first` to `2**last`. What lies outside is drawn at its ends."""

    first: float
    last: float

    def at(self, exponent: float) -> float:
        """Return the position of `2**exponent`, in percent."""
        share = (exponent - self.first) / (self.last - self.first)
        return round(100 * min(max(share, 0), 1), 2)


HISTOGRAM = Axis(-40, 33)


class Mark(NamedTuple):
    """Holds where one op's magnitudes are drawn on the chart, in percent from the top."""

    largest: float
    upper: float
    lower: float
    smallest: float


class Chart:
    """The chart has a mark for each op, on an axis that reaches past both ends of the format."""

    def __init__(self, dtype: np.dtype) -> None:
        normal, largest = normal_range(dtype)
        subnormal = float(ml_dtypes.finfo(dtype).smallest_subnormal)
        margin = 8 + math.log2(largest / subnormal) / 20
        self._axis = Axis(math.log2(largest) + margin, math.log2(subnormal) - margin)
        limits = {"largest": largest, "smallest normal": normal, "smallest subnormal": subnormal}
        self.limits = {name: (x, self._axis.at(math.log2(x))) for name, x in limits.items()}
        """Each limit's value and position, from the top down."""

    def ticks(self) -> dict[str, float]:
        """Return the positions of about seven powers of ten."""
        top, bottom = (x * math.log10(2) for x in (self._axis.first, self._axis.last))
        step = math.ceil((top - bottom) / 7)
        decades = range(math.ceil(bottom / step) * step, math.ceil(top), step)
        return {f"1e{decade}": self._axis.at(decade * math.log2(10)) for decade in decades}

    def mark(self, row: Row) -> Mark | None:
        """Return an op's mark, or None if it has no magnitude, as integers and zeros have not."""
        if not (counts := _counts(row)):
            return None
        exponents = sorted(counts)
        sample = np.repeat(exponents, [counts[x] or 1 for x in exponents])
        lower, upper = np.quantile(sample, [_TAIL, 1 - _TAIL], method="inverted_cdf").tolist()
        top = math.log2(row["largest"]) if row["largest"] > 0 else exponents[-1] + 1
        largest, upper, lower, smallest = map(self._axis.at, (top, upper + 1, lower, exponents[0]))
        upper = min(max(upper, largest), 100 - _SHORTEST)
        return Mark(largest, upper, max(lower, upper + _SHORTEST), smallest)


def histogram(row: Row) -> dict[str, str]:
    """Return SVG paths of the bars that the op's format has "kept" and of those that it has "lost".

    A bar is one unit wide and at most 100 high. A path for each bar would make a long table slow.
    """
    counts = _counts(row)
    smallest, largest = normal_range(parse_format(row["rounded_to"] or "float32"))
    most, paths = max([1, *counts.values()]), {"kept": "", "lost": ""}
    for exponent, count in counts.items():
        # A bar spans a factor of 2, so the top one may cross the limit without starting beyond it.
        overflows = (row["largest"] if exponent == max(counts) else 2.0**exponent) > largest
        is_lost = row["rounded_to"] and (overflows or 2.0**exponent < smallest / 32)
        x = min(max(exponent, HISTOGRAM.first), HISTOGRAM.last - 1)
        paths["lost" if is_lost else "kept"] += f"M{x} 0v-{round(15 + 85 * count / most)}h1V0"
    return {kind: path for kind, path in paths.items() if path}


def _counts(row: Row) -> dict[int, int]:
    """Return the sample's count for each exponent. The largest value's is there even if it is 0."""
    counts = {int(exponent): count for exponent, count in row["exponents"].items()}
    if 0 < row["largest"] < math.inf:
        counts.setdefault(math.floor(math.log2(row["largest"])), 0)
    return counts
