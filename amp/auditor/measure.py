"""Measure each value of a 16-bit run against the same value in float32.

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
    """Summarises one value of the float32 run by its range and a sample of its elements."""

    shape: tuple[int, ...]
    sample: np.ndarray
    floor: float = MASK
    largest: float = 0.0
    mask: float = 0.0
    """The magnitude of its finite mask, if it has one."""
    broken: bool = False
    """Whether the value holds a NaN or +inf."""
    is_absorbed: bool = False
    """Whether it has been shown that the value can overflow and change no result."""


@dataclass(slots=True)
class Reading:
    event: Event
    size: int
    largest: float = 0.0
    """The largest magnitude in the float32 run, without masks. A gradient's is loss-scaled."""
    mask: float = 0.0
    exponents: np.ndarray | None = None
    """The binary exponents of the sample's nonzero magnitudes."""
    overflow: float = 0.0
    underflow: float = 0.0
    """The share of the nonzero elements that lose most of their bits for being small."""
    own_error: float = 0.0
    error: float = 0.0
    """The relative L2 error, or for a discrete value the share of its elements that differ."""
    changed: int | None = None
    """For a discrete value, how many elements differ."""
    is_absorbed: bool = False

    @property
    def inherited_error(self) -> float:
        if math.isinf(self.own_error):  # An overflow hides the incoming error.
            return math.nan
        return math.sqrt(max(self.error**2 - self.own_error**2, 0))


def baseline(values: np.ndarray, floor: float) -> Baseline:
    """Summarise a value of the float32 run. Elements below `floor` count as masks."""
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
    """Measure a value against its float32 baseline.

    `expected` is None if the float32 run never computed the value, as when it took another branch.
    """
    result = Reading(event, values.size)
    if expected is None or expected.shape != values.shape:
        result.error = math.inf
        return result
    if not is_inexact(values.dtype):
        result.changed = int(np.count_nonzero(to_host(values) != expected.sample))
        result.error = result.changed / max(values.size, 1)
        return result

    result.largest, result.mask = expected.largest * scale, expected.mask
    result.is_absorbed = expected.is_absorbed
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
    if expected.is_absorbed:
        result.own_error = result.error = 0.0
    elif event.rounded_to is not None and result.largest > event.limit:
        result.own_error, result.overflow = math.inf, max(result.overflow, 1 / values.size)
    return result


def relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return the relative L2 error of a float64 or complex128 vector, or inf if it is undefined."""
    difference = actual - expected
    squared, size = np.vdot(difference, difference).real, np.vdot(expected, expected).real
    if squared == 0:
        return 0.0
    return math.sqrt(squared / size) if size > 0 and squared < math.inf else math.inf


def _rounded(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Round values to `dtype` and back, where float32 stands for TF32.

    Rounding a product's result to TF32 estimates the error of rounding its factors.
    """
    return (tf32.rounded(values) if dtype == FLOAT32 else values.astype(dtype)).astype(float)


def _sample(values: np.ndarray) -> np.ndarray:
    picked = values.reshape(-1) if values.size <= SAMPLE else values[_places(values.shape)]
    return to_host(picked).astype(complex if values.dtype.kind == "c" else float)


@functools.lru_cache(maxsize=256)
def _places(shape: tuple[int, ...]) -> tuple[np.ndarray, ...]:
    """Choose the elements to sample, at random: a fixed stride could meet only one column."""
    flat = np.random.default_rng(0).choice(math.prod(shape), SAMPLE, replace=False)
    return np.unravel_index(np.sort(flat), shape)
