"""Compare a run's outputs and gradients, in full, with those of the float32 run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from amp.auditor.measure import MASK
from amp.auditor.subject import Key, Output
from amp.base.formats import is_inexact


@dataclass(frozen=True)
class OutputError:
    name: str
    batch: int
    error: float = math.inf
    """The relative L2 error, or the share of discrete values that differ. It is inf for a NaN."""
    worst_row: tuple[int, ...] = ()
    worst_row_error: float = math.inf
    sources: tuple[Key, ...] = ()
    reshaped: tuple[tuple[int, ...], tuple[int, ...]] | None = None
    """Its shape and float32's, if they differ."""


def compare(actual: Sequence[Output], expected: Sequence[Output], batch: int) -> list[OutputError]:
    """Return the error of each expected output.

    It is infinite if the output is missing or has changed its shape.
    """
    by_name = {output.name: output for output in actual}
    return [_compared(by_name.get(wanted.name), wanted, batch) for wanted in expected]


def _compared(got: Output | None, wanted: Output, batch: int) -> OutputError:
    if got is not None and got.values.shape == wanted.values.shape:
        return OutputError(wanted.name, batch, *_errors(got.values, wanted.values), got.sources)
    reshaped = None if got is None else (got.values.shape, wanted.values.shape)
    return OutputError(wanted.name, batch, sources=(got or wanted).sources, reshaped=reshaped)


def _errors(actual: np.ndarray, expected: np.ndarray) -> tuple[float, tuple[int, ...], float]:
    """Return the overall error, and the index and error of the worst row along the last axis."""
    if not expected.size:
        return 0.0, (), 0.0
    actual, expected = np.atleast_1d(actual, expected)
    with np.errstate(all="ignore"):
        if is_inexact(expected.dtype):
            wide = complex if expected.dtype.kind == "c" else float
            expected = expected.astype(wide)
            difference = actual.astype(wide) - expected
            # A masked element only has to stay masked, and does not count towards the norm.
            masks = _masks(expected.real)
            difference[masks] = np.where(actual[masks].real < MASK, 0, np.inf)
            expected[masks] = 0
            wrong, sizes = (np.vecdot(x, x).real for x in (difference, expected))
            power = 0.5
        else:
            wrong = np.count_nonzero(actual != expected, -1)
            sizes, power = np.full(np.shape(wrong), expected.shape[-1]), 1
        whole = _ratio(np.sum(wrong), np.sum(sizes)) ** power
        rows = _ratio(wrong, sizes) ** power
    worst = tuple(map(int, np.unravel_index(np.argmax(rows), rows.shape)))
    return float(whole), worst, float(rows[worst])


def _masks(x: np.ndarray) -> np.ndarray:
    """Return where `x` is masked: -inf, or far below other elements of ordinary size."""
    low = x < MASK
    stands_out = low.any() and not low.all() and np.abs(x[~low]).max() < -MASK / 100
    return low if stands_out else x == -np.inf


def _ratio(wrong: np.ndarray, size: np.ndarray) -> np.ndarray:
    return np.where(wrong == 0, 0, np.where(np.isnan(wrong), np.inf, np.divide(wrong, size)))
