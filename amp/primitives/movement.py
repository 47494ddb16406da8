"""Ops that pick, place or rearrange elements."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from amp.base.formats import Array
from amp.primitives import promotion
from amp.primitives.declaration import Kind, Primitive, Rule, declare, single_op

Shape = tuple[int, ...]
Index = tuple[Any, ...]


class _Operand:
    def __repr__(self) -> str:
        return "array"


OPERAND = _Operand()
"""In an `index` attribute, stands for the op's next index operand."""


def fill(index: Index, arrays: tuple[Array, ...]) -> Index:
    """The NumPy index that an `index` attribute and the op's index operands make together."""
    remaining = iter(arrays)
    return tuple(next(remaining) if item is OPERAND else item for item in index)


def movement(name: str, reference: Callable[..., Array], vjp: Rule) -> Primitive:
    return declare(name, reference, kind=Kind.MOVEMENT, vjp=vjp)


identity = movement("identity", lambda x: x, single_op(lambda g: g))
stop_gradient = movement("stop_gradient", lambda x: x, None)
copy = movement("copy", lambda x, order: x.copy(order), single_op(lambda g: g))
reshape = movement(
    "reshape", lambda x, to: x.reshape(to), single_op(lambda g, shape: g.reshape(shape))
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
)


def _checked_index(x: Array, count: int, names: tuple[str, str]) -> Array:
    """A copy of `x`, which must lie in `range(count)`. `names` are its own and what is counted."""
    if np.size(outside := x[(x < 0) | (x >= count)]):
        raise IndexError(f"{names[0]} {outside[0]} is out of bounds for {count} {names[1]}")
    return x.copy()


checked_index = declare("checked_index", _checked_index, discrete=True)


def _scatter_add(x: Array, *arrays: Array, index: Index, to: Shape) -> Array:
    """Zeros of shape `to`, with `x` added at the index. Duplicates accumulate."""
    out = np.zeros(to, x.dtype)
    if arrays:
        np.add.at(out, fill(index, arrays), x)
    else:
        out[index] = x
    return out


scatter_add: Primitive = declare(
    "scatter_add",
    _scatter_add,
    vjp=single_op(lambda g, indices, index: getitem(g, *indices, index=index)),
)


def _setitem(x: Array, y: Array, *arrays: Array, index: Index) -> Array:
    """A copy of `x` with `y` assigned at the index."""
    out = np.array(x, order="K")
    out[fill(index, arrays)] = y
    return out


def _assigned_vjp(g: Array, indices: tuple[Array, ...], index: Index) -> Array:
    """Of several writes to one place, the last wins and alone gets a gradient."""
    picked = getitem(g, *indices, index=index)
    if not indices:
        return picked
    writers = np.arange(math.prod(picked.shape)).reshape(picked.shape)
    winners = setitem(np.zeros(g.shape, writers.dtype), writers, *indices, index=index)
    return np.where(getitem(winners, *indices, index=index) == writers, picked, 0)


setitem: Primitive = declare(
    "setitem",
    _setitem,
    operands="x y",
    promote=promotion.first,
    vjp=(
        single_op(lambda g, indices, index: setitem(g, 0, *indices, index=index)),
        single_op(_assigned_vjp),
    ),
)


def _concatenate_vjp(g: Array, shapes: tuple[Shape, ...], position: int, axis: int) -> Array:
    start = sum(shape[axis] for shape in shapes[:position])
    return g[(slice(None),) * axis + (slice(start, start + shapes[position][axis]),)]


concatenate = declare(
    "concatenate",
    lambda *parts, axis: np.concatenate(parts, axis),
    vjp=single_op(_concatenate_vjp),
    variadic=True,
)


def _diagonal_vjp(g: Array, shape: Shape, offset: int) -> Array:
    steps = np.arange(g.shape[-1])
    rows, columns = steps + max(-offset, 0), steps + max(offset, 0)
    return scatter_add(g, rows, columns, index=(..., OPERAND, OPERAND), to=shape)


diagonal = movement(
    "diagonal", lambda x, offset: x.diagonal(offset, -2, -1), single_op(_diagonal_vjp)
)
