"""Lower the functions that read and write by index or by mask."""

import dis
import operator
import sys
from types import FrameType
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from amp.base.devices import is_array
from amp.base.errors import TracingError
from amp.base.formats import Array
from amp.base.sites import caller
from amp.primitives.elementwise import where
from amp.primitives.movement import OPERAND, Index, Span, getitem, on_diagonal, slice_start
from amp.primitives.shapes import Shape
from amp.tracing import integers
from amp.tracing.bind import bind
from amp.tracing.escapes import is_unknown, refuse_compiling
from amp.tracing.lowerings.dispatch import NoRule, array, lowers, reuse, write_out
from amp.tracing.lowerings.selection import Selection
from amp.tracing.term import resolved
from amp.tracing.tracer import Tracer, term_of
from amp.tracing.writes import assign

reuse(np.take_along_axis)


_FIXED_LENGTH = (
    "A slice may start at a traced integer if its length is fixed and its step is positive, as in "
    "`x[t : t + 4]`. In place of `x[:t]`, take all of `x` and mask it with `np.arange(len(x)) < t`."
)


def parse_index(index: Any, shape: Shape) -> tuple[Index, tuple[Array, ...]]:
    """Split an index into an array of `shape` into its fixed part and the operands of the op."""
    items = index if isinstance(index, tuple) else (index,)
    template: list[Any] = []
    arrays = []
    for position, item in enumerate(items):
        if type(item) is slice:
            is_traced = type(item.start) is Tracer or type(item.stop) is Tracer
            if is_traced and (found := _span(item, _size_at(position, items, shape))):
                template.append(found[0])
                arrays.append(found[1])
            else:
                bounds = (item.start, item.stop, item.step)
                template.append(slice(*[n if n is None else operator.index(n) for n in bounds]))
        elif type(item) is Tracer or is_array(item):
            template.append(OPERAND)
            arrays.append(item)
        elif isinstance(item, list | tuple | range):
            template.append(OPERAND)
            arrays.append(np.array(item, None if np.size(item) else np.intp))
        else:
            template.append(item)
    return tuple(template), tuple(arrays)


def _size_at(position: int, items: Index, shape: Shape) -> int:
    """Return the length of the axis that the item at `position` of an index applies to."""

    def axes(item: Any) -> int:
        if item is None or item is ... or type(item) is slice:
            return int(type(item) is slice)
        item = item if hasattr(item, "dtype") else np.asarray(item)
        return item.ndim if item.dtype == bool else 1

    if (taken := sum(map(axes, items))) > len(shape):
        raise IndexError(f"too many indices: the array has {len(shape)} axes, and not {taken}")
    before = items[:position]
    return shape[sum(map(axes, before)) - taken * any(item is ... for item in before)]


def _span(item: slice, size: int) -> tuple[Span, Array] | None:
    """Return the span and the start of a slice that moves with a graph's arguments, if it does.

    Otherwise the caller reads the bounds. `make_graph` allows that, for a graph that is not called.
    """
    call = (item.start if type(item.start) is Tracer else item.stop).current_region.call
    bounds = [term_of(x) for x in (item.start, item.stop) if x is not None]
    if not any(integers.varies(x, call) for x in bounds):
        return None
    if not all(map(integers.is_integer, bounds)):
        raise TypeError("the bounds of a slice must be integers of rank 0, or None")
    step = 1 if item.step is None else operator.index(item.step)
    extent = integers.difference(bounds[0], bounds[1], call) if len(bounds) == 2 else None
    if extent is None or extent < 0 or step < 1:
        if call.recording is not None:
            refuse_compiling("a slice has a length that depends on the data here", _FIXED_LENGTH)
        return None
    if call.recording is None:
        if len(range(size)[int(bounds[0].data) : int(bounds[1].data)]) != extent:
            return None
    elif extent > size:
        refuse_compiling(f"a traced slice of {extent} elements is clipped to {size}", "Shorten it.")
    return Span(extent, step), bind(slice_start, item.start, item.stop, extent=extent, size=size)


@lowers(operator.getitem)
def _getitem(x: Array, index: Any) -> Array:
    if type(index) is not slice and _is_unknown_mask(mask := resolved(index), x):
        return Selection.of(x, mask)
    template, arrays = parse_index(index, x.shape)
    picked = bind(getitem, x, *arrays, index=template)
    # An index array of rank 0 makes NumPy copy, but the backend gets it as a scalar and may not.
    copies = any(isinstance(item, np.ndarray) and not item.ndim for item in arrays)
    return picked.copy() if copies else picked


def _is_unknown_mask(index: Any, x: Array) -> bool:
    if type(index) is not Tracer or index.term.dtype != bool or not index.ndim:
        return False
    return index.shape == x.shape[: index.ndim] and is_unknown(index)


@lowers(operator.setitem)
def _setitem(x: Tracer, index: Any, value: Any) -> None:
    if type(value) is Selection:
        return value.assign_to(x, index)
    value = value if isinstance(value, int | float | complex) else array(value)
    if type(value) is Tracer and value.root is x.root and _is_called_from_c(sys._getframe(2)):
        # `rng.shuffle` swaps a tracer's rows as a list's items. They are views, so it loses rows.
        remedy = "Write `x = x[rng.permutation(len(x))]`."
        raise TracingError(caller().explain("a traced array cannot be shuffled in place", remedy))
    assign(x, *parse_index(index, x.shape), value)


def _is_called_from_c(frame: FrameType) -> bool:
    """Return whether an assignment comes from C code that `frame` called, not from `x[i] = y`."""
    return "CALL" in dis.opname[frame.f_code.co_code[frame.f_lasti]]


@lowers(np.ndarray.fill)
def _fill(x: Tracer, value: Any) -> None:
    if is_array(x):
        x[...] = value


@lowers(np.copyto)
def _copyto(dst: Array, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    chosen = np.where(where, src, dst) if where is not True or np.isscalar(src) else array(src)
    if all(n == 1 for n in chosen.shape[: -dst.ndim or None]):
        chosen = chosen.reshape(chosen.shape[max(chosen.ndim - dst.ndim, 0) :])
    write_out(dst, np.broadcast_to(chosen, dst.shape).copy(), casting)


@lowers(np.putmask)
def _putmask(a: Array, mask: Any, values: Any) -> None:
    if np.shape(values) not in ((), a.shape) or np.shape(mask) != a.shape:
        raise NoRule
    _copyto(a, values, where=mask)


@lowers(np.put_along_axis)
def _put_along_axis(arr: Array, indices: Array, values: Any, axis: int | None) -> None:
    if axis is None:
        raise NoRule
    np.put_along_axis.__wrapped__(arr, indices, values, axis)  # type: ignore[attr-defined]


@lowers(np.fill_diagonal)
def _fill_diagonal(a: Array, val: Any) -> None:
    has_diagonal = a.ndim == 2 or (a.ndim > 2 and len(set(a.shape)) == 1)
    if not has_diagonal or np.shape(val) not in ((), (min(a.shape),)):
        raise NoRule
    a[np.diag_indices(min(a.shape), a.ndim)] = val


@lowers(np.take)
def _take(a: Any, indices: Any, axis: int | None = None) -> Array:
    a, indices = array(a), array(indices)
    if axis is None or not a.ndim:
        a, axis = a.reshape(-1), 0
    if indices.dtype.kind == "b" or not indices.size:
        indices = indices.astype(np.intp)
    taken = _getitem(a, (slice(None),) * normalize_axis_index(axis, a.ndim) + (indices,))
    return taken if indices.ndim and taken.flags.c_contiguous else taken.copy()


@lowers(np.where)
def _where(condition: Any, *choices: Any) -> Any:
    if len(choices) != 2:
        raise NoRule
    condition = array(condition)
    choices = tuple(x if isinstance(x, int | float | complex) else array(x) for x in choices)
    return bind(where, condition if condition.dtype == bool else condition != 0, *choices)


@lowers(np.select)
def _select(condlist: Any, choicelist: Any, default: Any = 0) -> Array:
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        default = _where(condition, choice, default)
    return default


def _lower_triangle(m: Array, k: int) -> np.ndarray:
    return np.tri(m.shape[-2:][0], m.shape[-1], k, bool)


@lowers(np.tril)
def _tril(m: Array, k: int = 0) -> Array:
    return _where(_lower_triangle(m, k), m, False)


@lowers(np.triu)
def _triu(m: Array, k: int = 0) -> Array:
    return _where(_lower_triangle(m, k - 1), False, m)


@lowers(np.diag)
def _diag(v: Array, k: int = 0) -> Array:
    if v.ndim != 1:
        np.diag(np.empty((0,) * v.ndim))  # raises NumPy's error unless the rank is 2
        return v.diagonal(k)
    return on_diagonal(v, (len(v) + abs(k),) * 2, k)


@lowers(np.diagflat)
def _diagflat(v: Array, k: int = 0) -> Array:
    return _diag(v.reshape(-1), k)
