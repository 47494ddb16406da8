"""Lower sorting and selection. One op finds the positions, and a gather then takes the values."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from amp.base.formats import Array
from amp.primitives import Primitive, ordering
from amp.primitives.checks import checked
from amp.tracing.bind import bind
from amp.tracing.lowerings.dispatch import NoRule, array, lowers
from amp.tracing.lowerings.reductions import axes
from amp.tracing.lowerings.shapes import laid_out_as
from amp.tracing.tracer import LOWERINGS


def _position_of(op: Primitive) -> Callable[..., Array]:
    return lambda a, axis=None, *, keepdims=False: bind(op, a, axis=axis, keepdims=keepdims)


LOWERINGS[np.argmax] = _position_of(ordering.argmax)
LOWERINGS[np.argmin] = _position_of(ordering.argmin)


@lowers(np.argsort)
def _argsort(a: Array, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Array:
    return bind(ordering.argsort, a, axis=axis, kind="stable" if stable else kind)


@lowers(np.argpartition)
def _argpartition(a: Array, kth: Any, axis: int | None = -1) -> Array:
    return bind(ordering.argpartition, a, kth=np.array(kth).tolist(), axis=axis)


@lowers(np.sort)
def _sort(a: Array, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Array:
    return _in_order(a, _argsort(a, axis, "stable"), axis)


@lowers(np.partition)
def _partition(a: Array, kth: Any, axis: int | None = -1) -> Array:
    return _in_order(a, _argpartition(a, kth, axis), axis)


@lowers(np.ndarray.sort)
def _sort_in_place(a: Array, axis: int = -1, kind: Any = None, *, stable: Any = None) -> None:
    a[...] = _sort(a, normalize_axis_index(axis, a.ndim))


@lowers(np.median)
def _median(a: Array, axis: Any = None, *, keepdims: bool = False) -> Array:
    over = axes(axis, a.ndim)
    rows = _sort(merged(a, over))
    count, last = rows.shape[-1], rows[..., -1:]
    middle = rows[..., (count - 1) // 2 : count // 2 + 1]
    # NaN sorts last, and a row that has one must give NaN, as in NumPy.
    median = np.where(last != last, last, middle).mean(-1)
    return np.expand_dims(median, over) if keepdims else median


@lowers(np.searchsorted)
def _searchsorted(a: Any, v: Any, side: str = "left") -> Array:
    return bind(ordering.searchsorted, array(a), array(v), side=side)


@lowers(np.digitize)
def _digitize(x: Any, bins: Any, right: bool = False) -> Array:
    x, bins, side = array(x), array(bins), "left" if right else "right"
    if bins.ndim != 1 or not bins.size or x.dtype.kind == "c":
        raise NoRule
    places = checked(
        _searchsorted(np.sort(bins), x, side),
        (bins[1:] > bins[:-1]).any() & (bins[1:] < bins[:-1]).any(),
        problem="bins must be monotonically increasing or decreasing",
        remedy="Sort them.",
        fatal=True,
    )
    return np.where(bins[0] > bins[-1], len(bins) - places, places)[()]


def merged(a: Array, over: tuple[int, ...]) -> Array:
    """Merge the axes `over` into the last one."""
    kept = [n for i, n in enumerate(a.shape) if i not in over]
    return np.moveaxis(a, over, range(-len(over), 0)).reshape(*kept, -1)


def _in_order(a: Array, order: Array, axis: int | None) -> Array:
    if axis is None:
        return a.reshape(-1)[order]
    return laid_out_as(a, np.take_along_axis(a, order, axis))
