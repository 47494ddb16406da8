"""Lower the elementwise functions that are not ufuncs."""

from typing import Any

import numpy as np

from amp.base.devices import is_array
from amp.base.formats import Array, is_float, normal_range
from amp.primitives import complex_numbers, elementwise
from amp.tracing.bind import bind
from amp.tracing.lowerings.dispatch import NoRule, array, lowers, write_out
from amp.tracing.lowerings.widening import in_float32
from amp.tracing.tracer import Tracer


@lowers(np.clip)
def _clip(
    a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Array:
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    a = array(a)
    if is_float(a.dtype):
        return bind(
            elementwise.clip, a, -np.inf if low is None else low, np.inf if high is None else high
        )
    if a.dtype.kind in "iu":  # a bound that the dtype cannot hold clips nothing
        low = None if type(low) is int and low <= np.iinfo(a.dtype).min else low
        high = None if type(high) is int and high >= np.iinfo(a.dtype).max else high
    a = a.copy("K") if low is None else np.maximum(a, low)
    return a if high is None else np.minimum(a, high)


@lowers(np.ndarray.clip)
def _clip_method(a: Array, min: Any = None, max: Any = None, out: Any = None) -> Array:
    return np.clip(a, min, max, out=out)


@lowers(np.round, np.around)
def _round(a: Array, decimals: int = 0) -> Array:
    if not is_float(a.dtype):
        raise NoRule
    return bind(elementwise.round_, a, decimals=decimals) if decimals else np.rint(a)


@lowers(np.nan_to_num)
def _nan_to_num(
    x: Array, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Array:
    if not is_float(x.dtype):
        raise NoRule
    if not copy and is_array(x):
        return write_out(x, _nan_to_num(x, True, nan, posinf, neginf))
    if type(x) is Tracer:
        x.assume_dtype(x.current_region.scope)
    largest = normal_range(x.dtype)[1]
    x = np.where(x == np.inf, largest if posinf is None else posinf, x)
    x = np.where(x == -np.inf, -largest if neginf is None else neginf, x)
    return np.where(np.isnan(x), nan, x)[()]


@lowers(np.real)
def _real(val: Array) -> Array:
    return bind(complex_numbers.real, val) if val.dtype.kind == "c" else val


@lowers(np.imag)
def _imag(val: Array) -> Array:
    return bind(complex_numbers.imag, val) if val.dtype.kind == "c" else np.zeros_like(val)


@lowers(np.ndarray.conj)
def _conj_method(z: Array) -> Array:
    return np.conjugate(z) if z.dtype.kind == "c" else z


@lowers(np.angle)
def _angle(z: Array, deg: bool = False) -> Array:
    angle = np.arctan2(z.imag, z.real)
    return np.degrees(angle) if deg else angle


@lowers(np.sinc)
@in_float32
def _sinc(x: Array) -> Array:
    """Near zero a series takes over, since the quotient's derivative cancels there."""
    angle = np.pi * x
    is_small = abs(angle) < 0.1
    square, safe = np.square(np.where(is_small, angle, 0)), np.where(is_small, 1, angle)
    series = 1 - square / 6 * (1 - square / 20 * (1 - square / 42 * (1 - square / 72)))
    return np.where(is_small, series, np.sin(safe) / safe)[()]


@lowers(np.isclose)
@in_float32
def _isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Array:
    a, b = (x if isinstance(x, int | float | complex) else array(x) for x in (a, b))
    b = b * 1.0
    with np.errstate(invalid="ignore"):
        close = (abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b) | (a == b)
    return close | (np.isnan(a) & np.isnan(b)) if equal_nan else close


@lowers(np.isposinf)
def _isposinf(x: Array) -> Array:
    return np.isinf(x) & ~np.signbit(x)


@lowers(np.isneginf)
def _isneginf(x: Array) -> Array:
    return np.isinf(x) & np.signbit(x)


@lowers(np.real_if_close)
def _real_if_close(a: Array, tol: float = 100) -> Array:
    if a.dtype.kind == "c":  # the result's dtype then depends on the values
        raise NoRule
    return a
