"""Lower the array constructors. They return tracers, so a buffer can be assigned traced values."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from amp.base.devices import device_of, on_device
from amp.base.formats import FLOAT32, Array, is_float
from amp.tracing.conversions import cast_like
from amp.tracing.lowerings.dispatch import array, lowers, traced
from amp.tracing.lowerings.shapes import integers
from amp.tracing.tracer import LOWERINGS, Tracer
from amp.tracing.writes import put


@lowers(np.full_like)
def _full_like(
    a: Tracer,
    fill_value: Any,
    dtype: Any = None,
    order: Any = "K",
    subok: bool = True,
    shape: Any = None,
) -> Array:
    region = a.current_region
    is_noted = region.call.notes and dtype is None and region.scope.policy is None
    if is_noted and is_float(a.dtype) and (a.dtype != FLOAT32 or region.scope.requests):
        # Under another policy `a` reports another dtype, so the graph casts exact values to it.
        return cast_like(_full_like(a, fill_value, np.float64, order, subok, shape), a)
    shape = None if shape is None else integers(shape)
    with device_of(a.term.data) or contextlib.nullcontext():
        buffer = np.empty_like(a.term.data, a.dtype if dtype is None else dtype, order, shape=shape)
    if type(fill_value) is not Tracer:
        if on_device(buffer):
            put(buffer, ..., array(fill_value))
        else:
            np.copyto(buffer, fill_value, casting="unsafe")
        return traced(buffer, a)
    result = traced(buffer, a)
    result[...] = fill_value
    return result


def _filled_with(value: int) -> Callable[..., Array]:
    def like(
        a: Tracer, dtype: Any = None, order: Any = "K", subok: bool = True, shape: Any = None
    ) -> Array:
        return _full_like(a, value, dtype, order, subok, shape)

    return like


lowers(np.zeros_like, np.empty_like)(_filled_with(0))
lowers(np.ones_like)(_filled_with(1))


def _given_like(function: Callable[..., np.ndarray]) -> Callable[..., Array]:
    return lambda *args, **kwargs: traced(function(*args, **kwargs), None)


# NumPy dispatches these to a tracer only when given `like=`, as in `np.zeros(shape, like=x)`.
LOWERINGS.update({f: _given_like(f) for f in (np.zeros, np.ones, np.full, np.eye, np.arange)})
LOWERINGS[np.empty] = LOWERINGS[np.zeros]


@lowers(np.asarray, np.asanyarray)
def _asarray(a: Any, dtype: Any = None) -> Array:
    return array(a) if dtype is None else array(a).astype(dtype, copy=False)


@lowers(np.array)
def _array(object: Any, dtype: Any = None, *, copy: bool | None = True) -> Array:
    return np.copy(_asarray(object, dtype)) if copy else _asarray(object, dtype)
