"""Compare a run's outputs and gradients, in full, with those of the float32 run."""

import dataclasses
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from amp.auditor.metrics import BUILT_IN, KL, L2, TOP1, Distance, Metric, clear_changes, is_lost
from amp.auditor.subject import Key, Output
from amp.base.formats import format_named, is_float, is_inexact

_NOT_LOGITS = re.compile(r"cache|embed|feature|hidden|key|pool|present|state|value", re.IGNORECASE)

FINITE = Metric("finite", lambda reference, result: Distance(0.0))
"""Asks only that an output stays finite, which every other metric asks too."""


@dataclass(frozen=True)
class Criterion:
    """Says how the outputs are measured, and how much error is allowed."""

    metric: Metric
    rtol: float
    l2_rtol: float
    """The tolerance of what the metric does not apply to, such as a loss or a gradient."""

    @classmethod
    def of(cls, dtype: str, metric: Metric = L2, rtol: float | None = None) -> "Criterion":
        """Return the criterion for a format. Without `rtol`, it has the metric's default."""
        default = format_named(dtype).rtol or format_named("float16").rtol  # float32 has none
        rtol = rtol or metric.rtol or default
        return cls(metric, rtol, rtol if metric is L2 else default)

    def by_l2(self) -> "Criterion":
        """Return the criterion that holds every output to this one's L2 tolerance."""
        return Criterion(L2, self.l2_rtol, self.l2_rtol)

    def metric_of(self, output: Output, beside: Sequence[Output]) -> Metric:
        """Return the metric that judges one of a batch's outputs."""
        metric, is_discrete = self.metric, not is_inexact(output.values.dtype)
        if output.is_gradient:
            return L2
        if metric not in BUILT_IN.values() or (metric is TOP1 and is_discrete):
            return metric
        if not _has_rows(output):
            return L2
        is_aside = metric in (KL, TOP1) and _names_logits(beside) and not _names_logits([output])
        return FINITE if is_aside else metric


@dataclass(frozen=True)
class OutputError:
    name: str
    batch: int
    metric: Metric
    rtol: float
    error: float = math.inf
    """The error by `metric`. It is inf if the output is missing, reshaped or not finite."""
    worst_row: tuple[int, ...] = ()
    worst_row_error: float = math.inf
    sources: tuple[Key, ...] = ()
    reshaped: tuple[tuple[int, ...], tuple[int, ...]] | None = None
    """Its shape and float32's, if they differ."""
    argmax_changed: float | None = None
    """The share of rows whose argmax changed, if the output looks like logits."""
    clearly_changed: float = 0.0
    """Under "kl", the share of rows whose argmax changed although it was no near tie."""

    @property
    def excess(self) -> float:
        """How many times too large the result's deviation is, which makes metrics comparable."""
        return float((self.error / self.rtol) ** (1 / self.metric.order))

    @property
    def passed(self) -> bool:
        return self.error <= self.rtol


def compare(
    actual: Sequence[Output], expected: Sequence[Output], batch: int, criterion: Criterion
) -> list[OutputError]:
    """Return the error of each expected output."""
    by_name, errors = {output.name: output for output in actual}, []
    for wanted in expected:
        got, metric = by_name.get(wanted.name), criterion.metric_of(wanted, expected)
        rtol = criterion.l2_rtol if metric is L2 else criterion.rtol
        error = OutputError(wanted.name, batch, metric, rtol, sources=(got or wanted).sources)
        if got is not None and got.values.shape != wanted.values.shape:
            error = dataclasses.replace(error, reshaped=(got.values.shape, wanted.values.shape))
        elif got is not None:
            with np.errstate(all="ignore"):
                error = _measured(error, wanted.values, got.values)
            if math.isfinite(error.error) and _looks_like_logits(wanted, expected):
                changed = TOP1.distance(wanted.values, got.values).error
                clearly = clear_changes(wanted.values, got.values) if metric is KL else 0.0
                error = dataclasses.replace(error, argmax_changed=changed, clearly_changed=clearly)
        errors.append(error)
    return errors


def _measured(blank: OutputError, reference: np.ndarray, result: np.ndarray) -> OutputError:
    if not reference.size:
        return dataclasses.replace(blank, error=0.0, worst_row_error=0.0)
    metric, is_discrete = blank.metric, not is_inexact(reference.dtype)
    if (metric is TOP1 and is_discrete) or (not is_discrete and is_lost(reference, result)):
        metric = L2  # It counts the answers that differ, or finds the row that is not finite.
    error, rows = metric.distance(reference, result)
    error = math.inf if math.isnan(error) else error
    if rows is None:
        return dataclasses.replace(blank, error=error, worst_row_error=math.nan)
    worst = tuple(map(int, np.unravel_index(np.argmax(rows), rows.shape)))
    return dataclasses.replace(
        blank, error=error, worst_row=worst, worst_row_error=float(rows[worst])
    )


def _has_rows(output: Output) -> bool:
    """Return whether an output holds real vectors along its last axis."""
    x = output.values
    return is_float(x.dtype) and x.ndim > 0 and x.shape[-1] > 1 and not output.is_gradient


def _names_logits(outputs: Sequence[Output]) -> bool:
    return any("logit" in output.name.lower() and _has_rows(output) for output in outputs)


def _looks_like_logits(output: Output, beside: Sequence[Output]) -> bool:
    """Return whether an output may be logits. Any rows may be, unless the names say otherwise."""
    if not (_has_rows(output) and output.values.size):
        return False
    return _names_logits([output]) if _names_logits(beside) else not _NOT_LOGITS.search(output.name)
