"""These ops pick, place or rearrange elements."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from amp.base.devices import on_device, phantom, to_host
from amp.base.formats import Array
from amp.primitives import promotion, shapes
from amp.primitives.declaration import GradientRule, Kind, Primitive, declare, single_op
from amp.primitives.shapes import Result, Shape, hollow, memory_order, miniature

Index = tuple[Any, ...]


class _IndexPlaceholder:
    def __repr__(self) -> str:
        return "array"


OPERAND = _IndexPlaceholder()
"""In an `index` attribute, this stands for the op's next index operand."""


@dataclass(frozen=True, repr=False)
class Span:
    """In an `index` attribute, this is a slice that starts at the op's next index operand.

    That operand comes from `slice_start`, so the slice is never clipped.
    """

    extent: int
    """The stop minus the start."""
    step: int

    def __repr__(self) -> str:
        return f"start:start+{self.extent}" + f":{self.step}" * (self.step > 1)


def fill(index: Index, arrays: tuple[Array, ...]) -> Index:
    """Return the NumPy index that an `index` attribute and the op's index operands make."""
    remaining = iter(arrays)
    filled = list(index)
    for position, item in enumerate(index):
        if item is OPERAND:
            filled[position] = next(remaining)
        elif type(item) is Span:
            filled[position] = slice(start := int(next(remaining)), start + item.extent, item.step)
    return tuple(filled)


def movement(
    name: str, reference: Callable[..., Array], vjp: GradientRule, **fields: Any
) -> Primitive:
    """Declare a movement. One without a `shape_rule` is a view, whose shape NumPy works out."""

    def viewed(x: Array, **attrs: Any) -> Result:
        return Result(reference(phantom(x.shape, (0,) * x.ndim), **attrs).shape)

    fields.setdefault("shape_rule", viewed)
    return declare(name, reference, kind=Kind.MOVEMENT, vjp=vjp, **fields)


def _copy_shape(x: Array, order: str) -> Result:
    like = shapes.like_first(x)._replace(copies=True)
    fortran = order == "F" or (order == "A" and x.flags.f_contiguous and not x.flags.c_contiguous)
    return like if order == "K" else like._replace(order=range(x.ndim)[:: -1 if fortran else 1])


def _reshape_shape(x: Array, to: Shape) -> Result:
    try:
        return Result(phantom(x.shape, x.strides).reshape(to, copy=False).shape)
    except ValueError:
        return Result(hollow(x.shape).reshape(to).shape, copies=True)


def _host_index(index: Index, arrays: tuple[Array, ...]) -> Index:
    """Return an index that picks the same shape on the host. Only a mask is read from a GPU."""
    zeroed = (np.zeros(x.shape, x.dtype) if on_device(x) and x.dtype != bool else x for x in arrays)
    return fill(index, tuple(map(to_host, zeroed)))


def _getitem_shape(x: Array, *arrays: Array, index: Index) -> Result:
    """Describe a view, or else a gather, whose order NumPy shows on a miniature of the operands."""
    shape = hollow(x.shape)[_host_index(index, arrays)].shape
    if not any(array.ndim for array in arrays):
        return Result(shape)
    small: list[Any] = []
    for item in fill(index, arrays):
        if getattr(item, "ndim", 0):
            small += [[0, 0]] * item.ndim if item.dtype == bool else [miniature(item, int)]
        elif item is None or item is ... or isinstance(item, bool | np.bool_):
            small.append(item)
        else:
            small.append(slice(None) if isinstance(item, slice) else 0)
    in_c_order = on_device(x) or 0 in shape
    return Result(shape, () if in_c_order else memory_order(miniature(x)[*small]), copies=True)


identity = movement("identity", lambda x: x, single_op(lambda g: g))
stop_gradient = movement("stop_gradient", lambda x: x, None)
copy = movement(
    "copy", lambda x, order: x.copy(order), single_op(lambda g: g), shape_rule=_copy_shape
)
reshape = movement(
    "reshape",
    lambda x, to: x.reshape(to),
    single_op(lambda g, shape: g.reshape(shape)),
    shape_rule=_reshape_shape,
)
transpose = movement(
    "transpose",
    lambda x, axes: x.transpose(axes),
    single_op(lambda g, axes: g.transpose(sorted(range(len(axes)), key=axes.__getitem__))),
)
broadcast_to = movement(
    "broadcast_to", lambda x, to: np.broadcast_to(x, to), single_op(lambda g: g)
)
getitem = movement(
    "getitem",
    lambda x, *arrays, index: x[fill(index, arrays)],
    single_op(lambda g, indices, index, shape: scatter_add(g, *indices, index=index, to=shape)),
    shape_rule=_getitem_shape,
)


def _checked_index(x: Array, count: int, names: tuple[str, str]) -> Array:
    """Copy `x`, which must lie in `range(count)`. `names` say what it is and what it counts."""
    if np.size(outside := x[(x < 0) | (x >= count)]):
        raise IndexError(f"{names[0]} {outside[0]} is out of bounds for {count} {names[1]}")
    return x.copy()


checked_index = declare(
    "checked_index", _checked_index, discrete=True, shape_rule=lambda x, **_: _copy_shape(x, "C")
)


def _slice_start(start: Array, stop: Array, extent: int, size: int) -> Array:
    """Return where `start:stop` begins in an axis of `size`, if it has `extent` elements there."""
    bounds = int(start), int(stop)
    if len(picked := range(size)[slice(*bounds)]) != extent:
        raise IndexError(
            f"the slice {bounds[0]}:{bounds[1]} has {len(picked)} elements in an axis of size "
            f"{size}, and the function was recorded for {extent}. A traced slice is never clipped."
        )
    return np.intp(picked.start)


slice_start = declare(
    "slice_start",
    _slice_start,
    operands="start stop",
    discrete=True,
    shape_rule=lambda start, stop, **_: Result(()),
    promote=lambda start, stop: np.dtype(np.intp),
)


def _scatter_add(x: Array, *arrays: Array, index: Index, to: Shape) -> Array:
    """Return zeros of shape `to`, with `x` added at the index. Duplicates accumulate."""
    out = np.zeros(to, x.dtype)
    if arrays:
        np.add.at(out, fill(index, arrays), x)
    else:
        out[index] = x
    return out


def _scatter_shape(x: Array, *arrays: Array, index: Index, to: Shape) -> Result:
    hollow(to)[_host_index(index, arrays)] = hollow(x.shape)
    return Result(tuple(to), is_array=True)


def assigned_shape(x: Array, y: Array, *arrays: Array, index: Index) -> Result:
    """Describe a copy of `x` into which `y` has been written at the index."""
    return _scatter_shape(y, *arrays, index=index, to=x.shape)._replace(order=memory_order(x))


scatter_add: Primitive = declare(
    "scatter_add",
    _scatter_add,
    shape_rule=_scatter_shape,
    vjp=single_op(lambda g, indices, index: getitem(g, *indices, index=index)),
)


def _setitem(x: Array, y: Array, *arrays: Array, index: Index) -> Array:
    """Return a copy of `x` with `y` assigned at the index."""
    out = np.array(x, order="K")
    out[fill(index, arrays)] = y
    return out


def _assigned_vjp(g: Array, indices: tuple[Array, ...], index: Index) -> Array:
    """Give the gradient only to the last of several writes to one place, since that one wins."""
    picked = getitem(g, *indices, index=index)
    if not any(map(np.ndim, indices)):
        return picked
    writers = np.arange(math.prod(picked.shape)).reshape(picked.shape)
    winners = setitem(np.zeros(g.shape, writers.dtype), writers, *indices, index=index)
    return np.where(getitem(winners, *indices, index=index) == writers, picked, 0)


setitem: Primitive = declare(
    "setitem",
    _setitem,
    operands="x y",
    shape_rule=assigned_shape,
    promote=promotion.first,
    vjp=(
        single_op(lambda g, indices, index: setitem(g, 0, *indices, index=index)),
        single_op(_assigned_vjp),
    ),
)


def _concatenate_vjp(g: Array, shapes: tuple[Shape, ...], position: int, axis: int) -> Array:
    start = sum(shape[axis] for shape in shapes[:position])
    return g[(slice(None),) * axis + (slice(start, start + shapes[position][axis]),)]


def _concatenate_shape(*parts: Array, axis: int) -> Result:
    shape = np.concatenate([hollow(x.shape) for x in parts], axis).shape
    order = memory_order(np.concatenate(list(map(miniature, parts)), axis))
    return Result(shape, () if any(map(on_device, parts)) else order)


concatenate = declare(
    "concatenate",
    lambda *parts, axis: np.concatenate(parts, axis),
    vjp=single_op(_concatenate_vjp),
    shape_rule=_concatenate_shape,
    variadic=True,
)


def on_diagonal(g: Array, shape: Shape, offset: int) -> Array:
    """Return zeros of `shape`, with `g` on a diagonal of the last two axes."""
    steps = np.arange(g.shape[-1])
    rows, columns = steps + max(-offset, 0), steps + max(offset, 0)
    return scatter_add(g, rows, columns, index=(..., OPERAND, OPERAND), to=shape)


diagonal = movement(
    "diagonal", lambda x, offset: x.diagonal(offset, -2, -1), single_op(on_diagonal)
)
