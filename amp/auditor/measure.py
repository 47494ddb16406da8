"""Measuring each value of a 16-bit run against the same value in float32.

A value's range is exact. Its errors and its histogram come from the same sample of its elements in
both runs, which keeps the audit's memory far below the model's. Of a float array on a GPU, only the
range and the sample come to the host.

What an op adds itself is found by rounding the *float32* value. So one run shows every value that
does not fit, also those that lie behind an overflow.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np

from amp import backends
from amp.auditor.subject import Event
from amp.base.devices import to_host
from amp.base.formats import FLOAT32, is_inexact, normal_range, widened
from amp.primitives import reductions, tf32

SAMPLE = 1024
MASK = -1e8
"""A value below this is taken for a mask, which is meant to become -inf."""


@dataclass(slots=True)
class Baseline:
    """What is kept of a value of the float32 run."""

    shape: tuple[int, ...]
    sample: np.ndarray
    floor: float = MASK
    largest: float = 0.0
    mask: float = 0.0
    """The magnitude of its finite mask, if it has one."""
    broken: bool = False
    """It holds a NaN or +inf."""


@dataclass(slots=True)
class Reading:
    event: Event
    size: int
    largest: float = 0.0
    """In float32, masks aside. For a gradient, times the loss scale."""
    mask: float = 0.0
    exponents: np.ndarray | None = None
    """floor(log2) of the sample's nonzero magnitudes."""
    overflow: float = 0.0
    underflow: float = 0.0
    """The share of the nonzero elements that lose most of their bits for being small."""
    own_error: float = 0.0
    error: float = 0.0
    """Relative L2. For a discrete value, the share of its elements that differ."""
    changed: int | None = None
    """For a discrete value, how many elements differ."""

    @property
    def inherited_error(self) -> float:
        if math.isinf(self.own_error):  # it hides whatever came in
            return math.nan
        return math.sqrt(max(self.error**2 - self.own_error**2, 0))


def baseline(values: np.ndarray, floor: float) -> Baseline:
    """Values below `floor` are masks."""
    if not is_inexact(values.dtype):
        return Baseline(values.shape, to_host(values).copy())
    record = Baseline(values.shape, _sample(values), floor)
    if values.size:
        real = np.abs(values) if values.dtype.kind == "c" else values
        over, run = {"axis": tuple(range(real.ndim)), "keepdims": False}, backends.of([real]).run
        high, low = (
            float(run(op, [real], over, widened(real.dtype)))
            for op in (reductions.max_, reductions.min_)
        )
        record.broken, record.mask = not high < math.inf, -low if -math.inf < low < floor else 0
        if record.broken or low < floor:
            wide = real.astype(widened(real.dtype), copy=False)
            high, low = float(np.where((wide >= floor) & (wide < np.inf), abs(wide), 0).max()), 0
        record.largest = float(max(high, -low))
    return record


def reading(event: Event, values: np.ndarray, expected: Baseline | None, scale: float) -> Reading:
    """`expected` is None for an op that float32 did not run, as after a branch went another way."""
    result = Reading(event, values.size)
    if expected is None or expected.shape != values.shape:
        result.error = math.inf
        return result
    if not is_inexact(values.dtype):
        result.changed = int(np.count_nonzero(to_host(values) != expected.sample))
        result.error = result.changed / max(values.size, 1)
        return result

    result.largest, result.mask = expected.largest * scale, expected.mask
    with np.errstate(all="ignore"):
        wanted, actual = expected.sample * scale, _sample(values)
        if not (counted := (expected.sample.real >= expected.floor) & np.isfinite(wanted)).all():
            wanted, actual = wanted[counted], actual[counted]
        magnitudes = np.abs(wanted[wanted != 0])
        result.exponents = np.frexp(magnitudes)[1].astype(np.int16) - 1
        result.error = relative_error(actual, wanted)
        if event.rounded_to is not None and magnitudes.size:
            result.own_error = relative_error(_rounded(wanted, event.rounded_to), wanted)
            smallest = normal_range(event.rounded_to)[0]
            result.underflow = np.count_nonzero(magnitudes < smallest / 32) / magnitudes.size
            result.overflow = np.count_nonzero(magnitudes > event.limit) / wanted.size
    if event.rounded_to is not None and result.largest > event.limit:
        result.own_error, result.overflow = math.inf, max(result.overflow, 1 / values.size)
    return result


def relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Relative L2, of float64 or complex128 vectors. It is infinite where that is undefined."""
    difference = actual - expected
    squared, size = np.vdot(difference, difference).real, np.vdot(expected, expected).real
    if squared == 0:
        return 0.0
    return math.sqrt(squared / size) if size > 0 and squared < math.inf else math.inf


def _rounded(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Only a product in TF32 is said to round to float32. Its factors err as its result would."""
    return (tf32.rounded(values) if dtype == FLOAT32 else values.astype(dtype)).astype(float)


def _sample(values: np.ndarray) -> np.ndarray:
    picked = values.reshape(-1) if values.size <= SAMPLE else values[_places(values.shape)]
    return to_host(picked).astype(complex if values.dtype.kind == "c" else float)


@functools.lru_cache(maxsize=256)
def _places(shape: tuple[int, ...]) -> tuple[np.ndarray, ...]:
    """At random, since a regular stride would meet the same column of every row."""
    flat = np.random.default_rng(0).choice(math.prod(shape), SAMPLE, replace=False)
    return np.unravel_index(np.sort(flat), shape)
