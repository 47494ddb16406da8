"""Lower interpolation, polynomials, differences and numerical integrals."""

import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from amp.base.formats import Array, is_float, is_inexact
from amp.primitives.ordering import searchsorted
from amp.tracing.conversions import cast_like
from amp.tracing.lowerings.dispatch import NoRule, array, holds_tracer, lowers, reuse
from amp.tracing.lowerings.widening import as_double, in_float32
from amp.tracing.tracer import LOWERINGS

reuse(np.trapezoid)


@lowers(np.interp)
@in_float32
def _interp(
    x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None
) -> Array:
    x, xp, fp = as_double(x), as_double(xp), as_double(fp)
    if xp.ndim != 1 or xp.shape != fp.shape or not xp.size or period == 0:
        raise NoRule
    if period is not None:
        x, xp, left, right = x % abs(period), xp % abs(period), None, None
        order = np.argsort(xp)
        xp, fp = _take(xp, order), _take(fp, order)
        xp = np.concatenate([xp[-1:] - abs(period), xp, xp[:1] + abs(period)])
        fp = np.concatenate([fp[-1:], fp, fp[:1]])
    # Outside the knots, both ends of the segment are the nearest knot.
    after = searchsorted(xp, x, side="right")
    low, high = np.maximum(after - 1, 0), np.minimum(after, len(xp) - 1)
    x0, x1, f0, f1 = _take(xp, low), _take(xp, high), _take(fp, low), _take(fp, high)
    outside = (low == high) & (x == x)
    fraction = np.where(outside, 0, x - x0) / np.where(low == high, 1, x1 - x0)
    finite = np.isfinite(f0) & np.isfinite(f1)
    line = f0 + fraction * (np.where(finite, f1, 0) - np.where(finite, f0, 0))
    result = np.where(finite | (fraction == 0), line, line + f1)
    if left is not None:
        result = np.where(x < xp[0], left, result)
    return (result if right is None else np.where(x > xp[-1], right, result))[()]


def _take(a: Array, indices: Array) -> Array:
    """Index `a`, even if it is a plain array and the indices are traced."""
    return LOWERINGS[np.take](a, indices) if holds_tracer(indices) else a[indices]


@lowers(np.polyval)
@in_float32
def _polyval(p: Any, x: Any) -> Array:
    if isinstance(x, np.poly1d):
        raise NoRule
    x = array(x)
    y = np.zeros_like(x)
    for coefficient in array(p):
        y = y * x + coefficient
    return y


@lowers(np.vander)
@in_float32
def _vander(x: Array, N: int | None = None, increasing: bool = False) -> Array:
    if x.ndim != 1 or not is_inexact(x.dtype) or not (count := len(x) if N is None else N) > 0:
        raise NoRule
    powers = np.where(np.arange(count) > 0, as_double(x)[:, None], 1).cumprod(1)
    return powers if increasing else powers[:, ::-1].copy()


@lowers(np.linspace)
@in_float32
def _linspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
) -> Any:
    start, stop = (x if isinstance(x, int | float) else array(x) * 1.0 for x in (start, stop))
    steps = (num := operator.index(num)) - bool(endpoint)
    if steps < 1 or not (dtype is None or is_inexact(np.dtype(dtype))):
        raise NoRule
    step = (stop - start) / steps
    counts = np.arange(num, dtype=step.real.dtype).reshape(-1, *[1] * step.ndim)
    y = np.moveaxis(np.where(counts == steps, stop, counts * step + start), 0, axis)
    y = y if dtype is None else y.astype(dtype)
    return (y, step) if retstep else y


@lowers(np.diff)
def _diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = ..., append: Any = ...) -> Array:
    a = array(a)
    if n < 0 or not a.ndim:
        raise NoRule
    axis = normalize_axis_index(axis, a.ndim)
    if n and not (prepend is ... and append is ...):
        edge = (*a.shape[:axis], 1, *a.shape[axis + 1 :])
        parts = [array(x) for x in (prepend, a, append) if x is not ...]
        a = np.concatenate([x if x.ndim else np.broadcast_to(x, edge) for x in parts], axis)
    before, subtract = (slice(None),) * axis, operator.ne if a.dtype == bool else operator.sub
    for _ in range(n):
        a = subtract(a[(*before, slice(1, None))], a[(*before, slice(None, -1))])
    return a


@lowers(np.ediff1d)
def _ediff1d(ary: Array) -> Array:
    return np.diff(ary.reshape(-1))


@lowers(np.unwrap)
@in_float32
def _unwrap(p: Array, discont: Any = None, axis: int = -1, *, period: Any = 2 * np.pi) -> Array:
    if not is_float(p.dtype) or not p.size:
        raise NoRule
    steps = _diff(p, axis=axis, prepend=np.take(p, [0], axis))
    # A step of exactly half a turn is left as it is.
    turns = np.sign(steps) * np.ceil(abs(steps) / period - 0.5)
    jumps = turns if discont is None else np.where(abs(steps) < discont, 0, turns)
    return p - period * jumps.cumsum(axis)


@lowers(np.gradient)
@in_float32
def _gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: int = 1) -> Any:
    f = array(f)
    over = range(f.ndim) if axis is None else normalize_axis_tuple(axis, f.ndim)
    spacings = varargs or (1.0,)
    if len(spacings) == 1 and not np.ndim(spacings[0]):
        spacings *= len(over)
    if len(spacings) != len(over) or edge_order not in (1, 2) or f.dtype == bool:
        raise NoRule
    f = f if is_inexact(f.dtype) else as_double(f)
    slopes = tuple(
        cast_like(np.moveaxis(_slopes(np.moveaxis(f, i, -1), spacing, edge_order), -1, i), f)
        for i, spacing in zip(over, spacings, strict=True)
    )
    return slopes[0] if len(slopes) == 1 else slopes


def _slopes(f: Array, spacing: Any, edge_order: int) -> Array:
    """Differentiate the parabola through each point of the last axis and its two neighbours."""
    if f.shape[-1] <= edge_order or np.shape(spacing) not in ((), f.shape[-1:]):
        raise NoRule
    if np.ndim(spacing):
        steps = np.diff(array(spacing) * 1.0)
        chords = np.diff(f) / steps
        share = steps[:-1] / (steps[:-1] + steps[1:])
        inner = chords[..., :-1] + share * np.diff(chords)
    else:
        chords = np.diff(f) / spacing
        inner = (f[..., 2:] - f[..., :-2]) / (2 * spacing)
    first, last = chords[..., :1], chords[..., -1:]
    if edge_order == 2:  # a parabola's chord has the mean of the slopes at its ends
        first, last = 2 * first - inner[..., :1], 2 * last - inner[..., -1:]
    return np.concatenate([first, inner, last], -1)
