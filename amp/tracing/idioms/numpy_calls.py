"""These handlers run in place of NumPy's constructors, and of functions that are given lists."""

import contextlib
from typing import Any

import numpy as np

from amp.base.devices import on_device
from amp.base.formats import Array, is_numeric
from amp.tracing.idioms.buffer import Buffer, adopted, copied, lent, needs_tracer
from amp.tracing.idioms.interception import substitute
from amp.tracing.idioms.operands import SEQUENCES, arrays_in
from amp.tracing.lowerings.dispatch import NoRule, array, holds_tracer
from amp.tracing.lowerings.strided import strided_view
from amp.tracing.tracer import Tracer

_CONSTRUCTORS = """
    append arange copy diag empty_like eye full_like identity linspace ones ones_like outer pad
    repeat tile tri zeros zeros_like
"""
_TAKE_ARRAYS = """
    all amax amin any argmax argmin argsort atleast_1d atleast_2d average clip corrcoef cov cross
    cumprod cumsum diff dot expand_dims inner linalg.det linalg.inv linalg.norm linalg.solve max
    mean median min nanmean nansum percentile prod quantile ravel reshape sort squeeze
    std sum trace transpose var
"""
_UFUNCS = "abs cos exp log sin sqrt square"
"""Those that are often given a list. Each costs its other callers half a microsecond."""
_JOIN_ARRAYS = "column_stack concatenate dstack hstack stack vstack"


def _construct(original: Any, *args: Any, **kwargs: Any) -> Array:
    return adopted(_take_arrays(original, *args, **kwargs))


def _empty(original: Any, *args: Any, **kwargs: Any) -> Array:
    """Return zeros, so that a graph's constant and an audit's runs are the same each time."""
    return adopted(np.zeros(*args, **kwargs))


def _full(
    original: Any, shape: Any, fill_value: Any, dtype: Any = None, *rest: Any, **kw: Any
) -> Any:
    if not holds_tracer(fill_value):
        return adopted(original(shape, fill_value, dtype, *rest, **kw))
    value = array(fill_value)
    filled = adopted(np.zeros(shape, value.dtype if dtype is None else dtype, *rest, **kw))
    filled[...] = value
    return filled


def _take_arrays(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Stack the lists of tracers among the first two arguments. Later ones are options."""
    for x in args[:2]:
        if type(x) in SEQUENCES:
            return original(*map(_stacked, args[:2]), *args[2:], **kwargs)
    return original(*args, **kwargs)


def _join_arrays(original: Any, *args: Any, **kwargs: Any) -> Any:
    if args and type(args[0]) in SEQUENCES and not SEQUENCES.isdisjoint(map(type, args[0])):
        args = (list(map(_stacked, args[0])), *args[1:])
    result = original(*args, **kwargs)
    is_new = type(result) is np.ndarray and len(args) < 3 and "out" not in kwargs
    return adopted(result) if is_new else result


def _stacked(x: Any) -> Any:
    """Return a list of traced floats as one array. One of integers may be a shape, and stays."""
    if type(x) not in SEQUENCES or not holds_tracer(x):
        return x
    is_discrete = all(part.dtype.kind in "biu" and not needs_tracer(part) for part in arrays_in(x))
    return x if is_discrete else _array(np.array, x)


def _array(original: Any, object: Any, dtype: Any = None, **options: Any) -> Array:
    return _converted(original, object, dtype, {"copy": True, **options}, options)


def _asarray(original: Any, a: Any, dtype: Any = None, order: Any = None, **options: Any) -> Array:
    options = options if order is None else {"order": order, **options}
    return _converted(original, a, dtype, options, options)


def _ascontiguousarray(original: Any, a: Any, dtype: Any = None, **options: Any) -> Array:
    order = "F" if original is np.asfortranarray else "C"
    return _converted(original, a, dtype, {"order": order, "ndmin": 1}, options)


def _converted(
    original: Any, x: Any, dtype: Any, meaning: dict[str, Any], options: dict[str, Any]
) -> Array:
    """Do `original(x, dtype, **options)`, which is `np.array` with the options in `meaning`."""
    parts = arrays_in([x])
    is_ours = (dtype is None or is_numeric(np.dtype(dtype))) and options.get("like") is None
    if not (is_ours and holds_tracer(parts)) or any(on_device(_data(part)) for part in parts):
        plain = x.resolved() if type(x) is Buffer else x
        result = original(plain, dtype, **options)
        if result is plain:
            return x
        return adopted(result) if type(result) is np.ndarray and result.base is None else result
    source = array(x)
    held = (x if type(x) is Buffer else source).dtype
    wanted = held if dtype is None else np.dtype(dtype)
    is_alias = type(x) is Buffer and wanted == held == np.float64  # its tracer may be narrower
    result = source if dtype is None or is_alias else source.astype(wanted, copy=False)
    if (missing := meaning.get("ndmin", 0) - result.ndim) > 0:
        result = result[(None,) * missing]
    order = (meaning.get("order") or "K").upper()
    is_misplaced = order in "CF" and not result.flags[f"{order}_CONTIGUOUS"]
    if is_misplaced or (meaning.get("copy") and type(x) not in SEQUENCES):
        result = result.copy(order)
    if isinstance(result.term.data, np.generic):  # A scalar becomes an array that takes writes.
        return _full(np.full, (), result, wanted)
    if type(x) is Buffer and result is source and wanted == held:
        return x
    if needs_tracer(result):
        return result
    is_shared = type(x) not in SEQUENCES and result.root is source.root and wanted == source.dtype
    return lent(result) if is_shared else copied(result, wanted, is_asked=dtype is not None)


def _as_strided(original: Any, x: Any, *args: Any, **kwargs: Any) -> Array:
    """Follow it where a plain view would raise. Elsewhere it is NumPy's, on the real memory."""
    if needs_tracer(x) or (type(x) is Tracer and x.current_region.scope.policy is not None):
        with contextlib.suppress(NoRule):
            return strided_view(x, *args, **kwargs)
    return original(x, *args, **kwargs)


def _data(x: Array) -> Array:
    return x.term.data if type(x) is Tracer else x


def _concatenate_along(original: Any, key: Any) -> Array:
    """Do `np.r_[key]` or `np.c_[key]`."""
    items = list(key) if type(key) is tuple else [key]
    if not holds_tracer(items):
        return adopted(original[key])
    axis, rank, place = original.axis, original.ndmin, original.trans1d
    if isinstance(items[0], str):
        if items[0] in ("r", "c"):
            return original[key]
        numbers = [int(number) for number in items.pop(0).split(",")]
        axis, rank, place = numbers + [axis, rank, place][len(numbers) :]

    def shaped(item: Any) -> Array:
        x = np.r_[item] if type(item) is slice else array(item)
        missing = max(rank - x.ndim, 0)
        before = place + missing + 1 if place < 0 else place
        return x.reshape((1,) * before + x.shape + (1,) * (missing - before)) if missing else x

    # As in NumPy, a Python number takes the dtype of the arrays beside it.
    dtype = np.result_type(*(x if type(x) in (int, float) else shaped(x).dtype for x in items))
    parts = [shaped(np.array(x, dtype) if type(x) in (int, float) else x) for x in items]
    return _asarray(np.asarray, np.concatenate(parts, axis))


for _handler, _names in (
    (_construct, _CONSTRUCTORS),
    (_empty, "empty"),
    (_full, "full"),
    (_take_arrays, _TAKE_ARRAYS),
    (_join_arrays, _JOIN_ARRAYS),
    (_array, "array"),
    (_asarray, "asarray asanyarray"),
    (_ascontiguousarray, "ascontiguousarray asfortranarray"),
    (_concatenate_along, "c_ r_"),
    (_as_strided, "lib.stride_tricks.as_strided"),
):
    for _name in _names.split():
        substitute(f"numpy.{_name}", _handler)
for _name in _UFUNCS.split():
    substitute(f"numpy.{_name}", _take_arrays, by_name=False)
