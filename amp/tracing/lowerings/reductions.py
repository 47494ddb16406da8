"""Lower NumPy's reductions, cumulative sums and products, and norms."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from amp.base.formats import Array, is_inexact
from amp.primitives import Primitive, reductions, scans
from amp.tracing.bind import bind
from amp.tracing.conversions import cast_like
from amp.tracing.lowerings.dispatch import NoRule, array, lowers, reuse, with_dtype
from amp.tracing.tracer import LOWERINGS, Tracer

reuse(np.linalg.vector_norm, np.linalg.matrix_norm, np.linalg.trace)


def axes(axis: Any, ndim: int) -> tuple[int, ...]:
    """Normalise NumPy's `axis` argument to a sorted tuple of non-negative axes."""
    if type(axis) is int and ndim:
        return (normalize_axis_index(axis, ndim),)
    if axis is None or (not ndim and axis in (0, -1)):
        return tuple(range(ndim))
    return tuple(sorted(normalize_axis_tuple(axis, ndim)))


def reduce(
    op: Primitive, a: Array, axis: Any, dtype: Any = None, keepdims: bool = False, **attrs: Any
) -> Array:
    attrs.update(axis=axes(axis, a.ndim), keepdims=bool(keepdims))
    return with_dtype(dtype, lambda x: bind(op, x, **attrs), a)


def _accumulating(op: Primitive, combine: np.ufunc) -> Callable[..., Array]:
    def lowering(
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        *,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> Array:
        a = array(a) if where is True else np.where(where, array(a), bool(combine.identity))
        result = reduce(op, a, axis, dtype, keepdims)
        if initial is not None and type(result) is Tracer:
            result.assume_dtype(result.current_region.scope, double_as_single=True)
        return result if initial is None else combine(result, result.dtype.type(initial))

    return lowering


def _extreme(op: Primitive, combine: np.ufunc) -> Callable[..., Array]:
    def lowering(
        a: Array,
        axis: Any = None,
        *,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> Array:
        if initial is None and where is True:
            return reduce(op, a, axis, None, keepdims)
        if initial is None or not a.size or not is_inexact(a.dtype):
            raise NoRule
        masked = np.where(where, a, float(initial))
        return combine(reduce(op, masked, axis, None, keepdims), float(initial))

    return lowering


def _spread(op: Primitive) -> Callable[..., Array]:
    def lowering(
        a: Array, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False
    ) -> Array:
        if a.dtype.kind == "c":
            parts = (np.var(part, axis, ddof=ddof, keepdims=keepdims) for part in (a.real, a.imag))
            return sum(parts) if op is reductions.var else np.sqrt(sum(parts))
        return reduce(op, a, axis, dtype, keepdims, ddof=ddof)

    return lowering


def _truth(op: Primitive) -> Callable[..., Array]:
    return lambda a, axis=None, *, keepdims=False: reduce(op, a, axis, None, keepdims)


def scan(op: Primitive) -> Callable[..., Array]:
    def lowering(a: Array, axis: int | None = None, dtype: Any = None) -> Array:
        a = a.reshape(-1) if axis is None or not a.ndim else a
        along = normalize_axis_index(axis or 0, a.ndim)
        return with_dtype(dtype, lambda x: bind(op, x, axis=along), a)

    return lowering


LOWERINGS[np.sum] = _accumulating(reductions.sum_, np.add)
LOWERINGS[np.prod] = _accumulating(reductions.prod, np.multiply)
lowers(np.max, np.amax)(_extreme(reductions.max_, np.maximum))
lowers(np.min, np.amin)(_extreme(reductions.min_, np.minimum))
LOWERINGS[np.var] = _spread(reductions.var)
LOWERINGS[np.std] = _spread(reductions.std)
LOWERINGS[np.any] = _truth(reductions.any_)
LOWERINGS[np.all] = _truth(reductions.all_)
LOWERINGS[np.cumsum] = scan(scans.cumsum)
LOWERINGS[np.cumprod] = scan(scans.cumprod)


@lowers(np.mean)
def _mean(
    a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: Any = True
) -> Array:
    if dtype is not None and not is_inexact(np.dtype(dtype)):
        raise NoRule
    if where is True:
        return reduce(reductions.mean, a, axis, dtype, keepdims)
    total = np.sum(a, axis, dtype, keepdims=keepdims, where=where)
    count = np.sum(np.broadcast_to(where, np.shape(a)), axis, keepdims=keepdims)
    return total / (cast_like(count, total) if is_inexact(total.dtype) else count)


@lowers(np.nansum)
def _nansum(a: Array, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Array:
    return np.sum(a, axis, dtype, keepdims=keepdims, where=~np.isnan(a))


@lowers(np.nanmean)
def _nanmean(a: Array, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Array:
    return _mean(a, axis, dtype, keepdims=keepdims, where=~np.isnan(a))


@lowers(np.average)
def _average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Array:
    if weights is None:
        return np.mean(a, axis, keepdims=keepdims)
    a, weights = array(a), array(weights)
    if weights.shape != a.shape:
        if not isinstance(axis, int) or weights.shape != (a.shape[axis],):
            raise NoRule
        weights = weights.reshape(-1, *[1] * (a.ndim - 1 - axis % a.ndim))
    dtype = np.result_type(a, weights, 1.0)
    total = np.sum(np.broadcast_to(weights, a.shape), axis, dtype, keepdims=keepdims)
    return np.sum(np.multiply(a, weights, dtype=dtype), axis, keepdims=keepdims) / total


@lowers(np.ptp)
def _ptp(a: Array, axis: Any = None, *, keepdims: bool = False) -> Array:
    return a.max(axis, keepdims=keepdims) - a.min(axis, keepdims=keepdims)


@lowers(np.trace)
def _trace(a: Array, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Array:
    return a.diagonal(offset, axis1, axis2).sum(-1, dtype)


@lowers(np.linalg.norm)
def _norm(x: Array, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Array:
    over = axes(axis, x.ndim)
    if is_complex := x.dtype.kind == "c":
        x = abs(x)
    elif not is_inexact(x.dtype):
        x = x.astype(float)
    is_euclidean = (ord, len(over)) in ((2, 1), ("fro", 2))
    if is_euclidean or (ord is None and (axis is None or len(over) <= 2)):
        return reduce(reductions.norm, x, over, None, keepdims)
    if len(over) == 2 and ord in (1, -1, math.inf, -math.inf):
        rows, columns = (0, 1) if axis is None else axis
        sums = abs(x).sum(rows if abs(ord) == 1 else columns, keepdims=True)
        return (np.max if ord > 0 else np.min)(sums, over, keepdims=keepdims)
    if len(over) == 2 and ord in (2, -2, "nuc") and not is_complex:
        values = np.linalg.svdvals(np.moveaxis(x, over, (-2, -1)))
        norms = values.sum(-1) if ord == "nuc" else (values.max if ord == 2 else values.min)(-1)
        return np.expand_dims(norms, over) if keepdims else norms
    if len(over) != 1 or isinstance(ord, str):
        raise NoRule
    if ord == 0:
        return cast_like((x != 0).sum(over, keepdims=keepdims), x)
    if math.isinf(ord):
        return (np.max if ord > 0 else np.min)(abs(x), over, keepdims=keepdims)
    if ord == 1:
        return abs(x).sum(over, keepdims=keepdims)
    return (abs(x) ** float(ord)).sum(over, keepdims=keepdims) ** (1 / float(ord))
