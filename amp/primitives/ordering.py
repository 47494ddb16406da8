"""These ops choose positions. A rounding error can change what they choose."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from amp.base.devices import array_module
from amp.primitives.declaration import Primitive, declare
from amp.primitives.shapes import Result, extremum
from amp.primitives.windows import Window, windows


def _top_k(x: np.ndarray, k: int, largest: bool) -> np.ndarray:
    """Rank the last axis and keep `k` positions. The first of a tie wins, and NaN is largest."""
    if not largest:
        return np.argsort(x, kind="stable")[..., :k].copy()
    return x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable")[..., ::-1][..., :k]


def _pool_argmax(
    x: np.ndarray, along: tuple[Window, ...], sides: tuple[tuple[int, int], ...]
) -> np.ndarray:
    """Find each window's maximum, as a position in its plane. NaN wins, then the first of a tie."""
    plane = array_module(x).arange(math.prod(x.shape[2:]), dtype=np.int32)
    # Repeating the edge pads a window with elements that it holds anyway, in the same order.
    values, positions = (
        windows(np.pad(array, ((0, 0), (0, 0), *sides), "edge"), along=along)
        for array in (x, plane.reshape(1, 1, *x.shape[2:]))
    )
    first, *others = ((..., *offset) for offset in np.ndindex(values.shape[x.ndim :]))
    best = values[first]
    index = np.broadcast_to(positions[first], best.shape).copy()
    for offset in others:
        better = ~(values[offset] <= best) & (best == best)
        index += better * (positions[offset] - index)
        best = np.maximum(best, values[offset])
    return index


def _pool_shape(x: np.ndarray, along: tuple[Window, ...], sides: Any) -> Result:
    places = (w.count(x.shape[w.axis] + sum(pad)) for w, pad in zip(along, sides, strict=True))
    return Result((*x.shape[:2], *places))


def _position_shape(x: np.ndarray, axis: int | None, keepdims: bool) -> Result:
    over = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim or 1)[: x.ndim]
    return Result(extremum(x, tuple(over), keepdims).shape)


def _ranking_shape(x: np.ndarray, axis: int | None, kind: Any = None, kth: Any = ()) -> Result:
    shape = (x.size,) if axis is None or not x.ndim else x.shape
    np.argsort((), kind=kind)  # this and the next line raise for an option that NumPy refuses
    normalize_axis_tuple(kth if x.size else (), shape[axis or 0], allow_duplicate=True)
    return Result(shape)


def _choice(
    name: str, reference: Callable[..., Any], rule: Callable[..., Result], dtype: type = np.intp
) -> Primitive:
    return declare(
        name, reference, discrete=True, shape_rule=rule, promote=lambda x: np.dtype(dtype)
    )


pool_argmax = _choice("pool_argmax", _pool_argmax, _pool_shape, np.int32)
topk = _choice("topk", _top_k, lambda x, k, largest: Result((*x.shape[:-1], k)))
argmax = _choice("argmax", np.argmax, _position_shape)
argmin = _choice("argmin", np.argmin, _position_shape)
argsort = _choice("argsort", np.argsort, _ranking_shape)
argpartition = _choice("argpartition", np.argpartition, _ranking_shape)


def _insertion_shape(x: np.ndarray, y: np.ndarray, side: Any) -> Result:
    np.searchsorted(np.empty((0,) * x.ndim), 0, side)  # this raises for a bad rank or side
    return Result(y.shape)


searchsorted = declare(
    "searchsorted",
    lambda x, y, side: np.searchsorted(x, array_module(x).asarray(y), side),
    operands="x y",
    discrete=True,
    shape_rule=_insertion_shape,
    promote=lambda x, y: np.dtype(np.intp),
)
