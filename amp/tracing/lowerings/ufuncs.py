"""Implement `__array_ufunc__`: calls with `out`, `where` and `dtype`, and the ufuncs' methods."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from amp.base.devices import array_module
from amp.base.formats import Array, is_float, is_inexact
from amp.primitives import PRIMITIVES, Kind, elementwise, scans, special
from amp.primitives.accumulation import AT
from amp.primitives.normalisation import logsumexp
from amp.tracing.bind import bind
from amp.tracing.lowerings.dispatch import NoRule, array, lowers, with_dtype, write_out
from amp.tracing.lowerings.fallback import run_untraced
from amp.tracing.lowerings.indexing import parse_index
from amp.tracing.lowerings.reductions import reduce, scan
from amp.tracing.tracer import LOWERINGS, Tracer
from amp.tracing.writes import add_at

for _op in PRIMITIVES.values():
    if _op.kind is Kind.ELEMENTWISE and isinstance(_op.reference, np.ufunc):
        LOWERINGS[_op.reference] = functools.partial(bind, _op)

_REDUCTIONS: dict[Any, Callable[..., Array]] = {
    np.add: np.sum,
    np.multiply: np.prod,
    np.maximum: np.max,
    np.minimum: np.min,
    np.logical_and: np.all,
    np.logical_or: np.any,
}
_SCANS: dict[Any, Callable[..., Array]] = {
    np.add: np.cumsum,
    np.multiply: np.cumprod,
    np.maximum: scan(scans.cummax),
    np.minimum: scan(scans.cummin),
    np.logaddexp: scan(scans.logcumsumexp),
}


@lowers(np.multiply)
def _multiply(x: Array, y: Array) -> Array:
    if x is y and type(x) is Tracer and is_inexact(x.dtype):
        return bind(elementwise.square, x)
    return bind(elementwise.multiply, x, y)


@lowers(np.power)
def _power(x: Array, y: Array) -> Array:
    if type(y) in (int, float) and y == 2 and type(x) is Tracer and is_inexact(x.dtype):
        return bind(elementwise.square, x)
    return bind(elementwise.power, x, y)


@lowers(np.sign)
def _sign(x: Array) -> Array:
    if x.dtype.kind == "c":  # the complex sign is x / |x|, which has a gradient
        return x / (abs(x) + (x == 0))
    return bind(PRIMITIVES["sign"], x)


@lowers(np.divmod)
def _divmod(x: Array, y: Array) -> tuple[Array, Array]:
    return np.floor_divide(x, y), np.remainder(x, y)


@lowers("ufunc")
def _apply(ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    lowering = LOWERINGS.get(ufunc) or _from_scipy(ufunc, inputs)
    if method == "__call__" and lowering is not None and not kwargs:
        return lowering(*inputs)
    outs = kwargs.pop("out", ())
    where = kwargs.pop("where", True) if method == "__call__" else True
    casting = kwargs.pop("casting", "same_kind")
    if where is not True:
        inputs = tuple(_masked(x, where) for x in inputs)
    try:
        if lowering is None or method not in _METHODS:
            raise NoRule
        result = _METHODS[method](ufunc, lowering, *inputs, **kwargs)
    except NoRule:
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        result = run_untraced(function, inputs, kwargs, partly_covered=lowering is not None)

    def finish(result: Array, out: Array) -> Array:
        if where is not True:  # without `out`, NumPy leaves masked elements undefined
            result = np.where(where, result, False if out is None else out)
        return result if out is None else write_out(out, result, casting)

    if method == "at":
        return None
    if isinstance(result, tuple):
        return tuple(map(finish, result, outs or [None] * len(result)))
    return finish(result, outs[0] if outs else None)


def _masked(x: Array, where: Array) -> Array:
    """Replace the elements that `where=` masks, so that they cannot put NaN in the gradient."""
    return np.where(where, x, 0.5) if type(x) is Tracer and is_float(x.dtype) else x


def _call(
    ufunc: np.ufunc, lowering: Callable[..., Array], *inputs: Any, dtype: Any = None, **rest: Any
) -> Array:
    if rest:
        raise NoRule
    if dtype is None:
        return lowering(*inputs)
    if not is_inexact(np.dtype(dtype)):
        raise NoRule
    return with_dtype(dtype, lowering, *inputs)


def _reduce(ufunc: np.ufunc, lowering: object, x: Array, axis: Any = 0, **options: Any) -> Array:
    options = {key: value for key, value in options.items() if value is not None}
    if ufunc is np.logaddexp and set(options) <= {"keepdims"}:
        return reduce(logsumexp, x, axis, **options)
    if ufunc not in _REDUCTIONS:
        raise NoRule
    return _REDUCTIONS[ufunc](x, axis, **options)


def _accumulate(
    ufunc: np.ufunc, lowering: object, x: Array, axis: int = 0, dtype: Any = None
) -> Array:
    if ufunc not in _SCANS:
        raise NoRule
    return _SCANS[ufunc](x, axis, dtype)


def _outer(
    ufunc: np.ufunc, lowering: Callable[..., Array], x: Any, y: Any, **options: Any
) -> Array:
    x, y = array(x), array(y)
    return _call(ufunc, lowering, x.reshape(x.shape + (1,) * y.ndim), y, **options)


def _at(ufunc: np.ufunc, lowering: object, target: Array, index: Any, *values: Any) -> None:
    if (ufunc in AT or ufunc is np.subtract) and is_inexact(target.dtype):
        template, arrays = parse_index(index, target.shape)
        value = values[0] if isinstance(values[0], int | float) else array(values[0])
        op, value = (AT[np.add], -value) if ufunc is np.subtract else (AT[ufunc], value)
        if op is AT[np.add] and type(target) is Tracer:
            return add_at(target, template, arrays, value)
        result = bind(op, target, value, *arrays, index=template)
    else:

        def at(*arguments: Any) -> np.ndarray:
            module = array_module(arguments[0])
            copy = module.array(arguments[0])
            (ufunc if module is np else getattr(module, ufunc.__name__)).at(copy, *arguments[1:])
            return copy

        at.__name__ = f"{ufunc.__name__}.at"
        result = run_untraced(at, (target, index, *values), {})
    write_out(target, result)


_METHODS: dict[str, Callable[..., Any]] = {
    "__call__": _call,
    "reduce": _reduce,
    "accumulate": _accumulate,
    "outer": _outer,
    "at": _at,
}


def _from_scipy(ufunc: np.ufunc, inputs: tuple[Any, ...]) -> Callable[..., Array] | None:
    """Return the lowering of a `scipy.special` ufunc, found by name since SciPy is optional."""
    name = ufunc.__name__
    if any(map(np.iscomplexobj, inputs)):
        return None
    if name in special.SCIPY and getattr(sys.modules.get("scipy.special"), name, None) is ufunc:
        return functools.partial(bind, special.SCIPY[name])
    return None
