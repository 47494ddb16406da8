"""Lower covariances, quantiles, counts, and the reductions that skip NaN."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from amp.base.formats import Array, is_float
from amp.primitives.checks import checked
from amp.primitives.movement import OPERAND, scatter_add
from amp.tracing.bind import bind
from amp.tracing.conversions import cast_like
from amp.tracing.escapes import is_unknown, refuse_compiling
from amp.tracing.lowerings.dispatch import NoRule, array, holds_tracer, lowers
from amp.tracing.lowerings.reductions import axes
from amp.tracing.lowerings.sorting import merged
from amp.tracing.lowerings.widening import as_double, in_float32
from amp.tracing.tracer import LOWERINGS, Tracer


def _variables(x: Array, rowvar: bool) -> Array:
    if x.ndim > 2 or not x.size:
        raise NoRule
    return x.reshape(1, -1) if x.ndim < 2 else x if rowvar else x.T


def _weights(given: Any, name: str, count: int) -> Array:
    weights = as_double(given)
    if weights.shape != (count,):
        raise RuntimeError(f"incompatible numbers of samples and {name}")
    if name == "fweights" and type(weights) is not Tracer and (weights % 1).any():
        raise TypeError("fweights must be integer")
    return checked(
        weights, weights < 0, problem=f"{name} cannot be negative", remedy="", fatal=True
    )


@lowers(np.cov)
@in_float32
def _cov(
    m: Any,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: Any = None,
    fweights: Any = None,
    aweights: Any = None,
    *,
    dtype: Any = None,
) -> Array:
    if ddof is not None and ddof != int(ddof):
        raise ValueError("ddof must be integer")
    ddof = int(not bias if ddof is None else ddof)
    x = _variables(array(m), rowvar)
    if y is not None:
        y = array(y)
        x = np.concatenate([x, _variables(y, rowvar or y.shape[:1] == (1,))])
    x, count = as_double(x) if dtype is None else x.astype(dtype), x.shape[1]
    if fweights is None and aweights is None:
        x = x - x.mean(1, keepdims=True)
        return (x @ x.T.conj() / max(count - ddof, 0)).squeeze()
    reliability = 1 if aweights is None else _weights(aweights, "aweights", count)
    w = reliability if fweights is None else reliability * _weights(fweights, "fweights", count)
    total = np.sum(w)
    x = x - (x * w).sum(1, keepdims=True) / total
    degrees = np.maximum(total - ddof * np.sum(w * reliability) / total, 0)
    return (x @ (x * w).T.conj() / degrees).squeeze()


@lowers(np.corrcoef)
@in_float32
def _corrcoef(x: Any, y: Any = None, rowvar: bool = True, *, dtype: Any = None) -> Array:
    c = _cov(x, y, rowvar, dtype=dtype)
    if c.dtype.kind == "c":
        raise NoRule
    if not c.ndim:
        return c / c
    deviations = np.sqrt(c.diagonal())
    return np.clip(c / deviations[:, None] / deviations, -1, 1)


def _quantile(
    function: Callable[..., Any],
    a: Any,
    q: Any,
    axis: Any = None,
    *,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
) -> Array:
    a = array(a)
    if a.dtype.kind in "bc" or not a.size:
        raise NoRule
    over = axes(axis, a.ndim)
    rows = np.moveaxis(merged(a, over), -1, 0)
    if holds_tracer(q):
        if method != "linear":
            raise NoRule
        q, rows = array(q), np.sort(rows, 0)
        result = _at_traced_quantiles(rows, q, 100 if function is np.percentile else 1)
    else:
        # The quantiles of 0, 1, 2, ... are the places to read, whatever the method.
        places = function(np.arange(len(rows)), q, method=method)
        below, last = places.astype(np.intp), len(rows) - 1
        read = np.union1d(np.minimum([below, below + 1], last), last)
        rows = np.partition(rows, read, 0)
        if places.dtype.kind == "f":
            dtype = function(np.zeros(1, a.dtype), q, method=method).dtype
            result = _between(rows, below, (places - below).astype(dtype))
        else:
            result = rows[places]
    if is_float(a.dtype):  # NaN sorts last, and a row that has one must give NaN
        result = np.where(rows[-1] != rows[-1], rows[-1], result)
    if keepdims:
        return np.expand_dims(result, [np.ndim(q) + i for i in over])
    return result[()]


@in_float32
def _at_traced_quantiles(rows: Array, q: Array, whole: int) -> Array:
    problem, outside = f"quantiles must be in the range [0, {whole}]", ~((q >= 0) & (q <= whole))
    places = checked(q / whole * (len(rows) - 1), outside, problem=problem, remedy="", fatal=True)
    below = places.astype(np.intp)
    return _between(rows, below, places % 1)


def _between(rows: Array, below: Array, fraction: Array) -> Array:
    """Interpolate between each of the rows `below` and the next."""
    take = partial(LOWERINGS[np.take], rows, axis=0)
    low, high = take(below), take(np.minimum(below + 1, len(rows) - 1))
    return low + (high - low) * fraction.reshape(fraction.shape + (1,) * (rows.ndim - 1))


LOWERINGS.update({f: partial(_quantile, f) for f in (np.quantile, np.percentile)})


def _skipping_nan(extreme: Callable[..., Array], fill: float) -> Callable[..., Array]:
    def lowering(a: Array, axis: Any = None, *, keepdims: bool = False) -> Array:
        if not is_float(a.dtype):
            return extreme(a, axis, keepdims=keepdims)
        missing = np.isnan(a)
        result = extreme(np.where(missing, fill, a), axis, keepdims=keepdims)
        return np.where(missing.all(axis, keepdims=keepdims), np.nan, result)[()]

    return lowering


LOWERINGS[np.nanmax] = _skipping_nan(np.max, -np.inf)
LOWERINGS[np.nanmin] = _skipping_nan(np.min, np.inf)


@lowers(np.nanvar)
def _nanvar(a: Array, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Array:
    if not is_float(a.dtype):
        raise NoRule
    present = ~np.isnan(a)
    centred = np.where(present, a - np.nanmean(a, axis, keepdims=True), 0)
    total = np.square(centred).sum(axis, keepdims=keepdims)
    degrees = cast_like(present.sum(axis, keepdims=keepdims) - ddof, total)
    return total / np.where(degrees > 0, degrees, np.nan)


@lowers(np.nanstd)
def _nanstd(a: Array, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Array:
    return np.sqrt(_nanvar(a, axis, ddof=ddof, keepdims=keepdims))


@lowers(np.count_nonzero)
def _count_nonzero(a: Array, axis: Any = None, *, keepdims: bool = False) -> Array:
    return (a != 0).sum(axis, keepdims=keepdims)


@lowers(np.bincount)
@in_float32
def _bincount(x: Any, weights: Any = None, minlength: int = 0) -> Array:
    x = array(x)
    if x.ndim != 1 or x.dtype.kind not in "iu" or not x.size:
        raise NoRule
    terms = np.ones_like(x, np.intp) if weights is None else as_double(weights)
    if terms.shape != x.shape or terms.dtype.kind == "c" or minlength < 0:
        raise NoRule
    if type(x) is Tracer and is_unknown(x):
        remedy, outside = "Give a minlength that is above every index.", (x < 0) | (x >= minlength)
        if not minlength:
            refuse_compiling("the length of bincount's result depends on the data here", remedy)
        problem = "bincount's length must be fixed in compiled code, but an index is outside it"
        terms = checked(terms, outside, problem=problem, remedy=remedy, fatal=True)
    elif x.min() < 0:
        raise ValueError("'list' argument must have no negative elements")
    else:
        minlength = max(minlength, int(x.max()) + 1)
    return bind(scatter_add, terms, x, index=(OPERAND,), to=(int(minlength),))
