"""A shape rule describes an op's result without computing it.

A rule takes the op's operands and attributes and returns a `Result`. It reads the operands' shapes
and strides, and the contents of an index, but no other element. It raises if the shapes do not
fit. This module has the rules that several families of ops share.

NumPy's own logic is asked wherever it can be: for a shape on `hollow` arrays, which have no bytes,
and for a memory order on `miniature` ones, which have at most two elements along each axis.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from amp.base.formats import Array

Shape = tuple[int, ...]


class Result(NamedTuple):
    """A result describes the array that an op would return."""

    shape: Shape
    order: Sequence[int] = ()
    """The axes in memory order, outermost first, or none for C order.

    The order decides whether a later reshape is a view, and so what a write to it changes.
    """
    is_array: bool = False
    """Whether a result of rank 0 is an array. Most ops give a NumPy scalar."""
    copies: bool = False
    """Whether a movement makes a new array. A view takes its layout from its operand."""
    dtype: Any = None
    """A rule sets this only where an op has several results that differ in dtype."""


def memory_order(x: Array) -> list[int]:
    """Return the axes of `x` from the largest stride to the smallest."""
    return sorted(range(x.ndim), key=lambda axis: -abs(x.strides[axis]))


def hollow(shape: Shape) -> np.ndarray:
    """Return an array whose elements have no bytes, to ask NumPy for shapes and for its errors."""
    return np.empty(shape, [])


def miniature(x: Array, dtype: type = bool) -> np.ndarray:
    """Return at most two zeros along each axis of `x`, with strides that sort as its own do."""
    sizes = sorted({0, *map(abs, x.strides)})
    strides = [8 * sizes.index(abs(stride)) for stride in x.strides]
    return np.ndarray([min(n, 2) for n in x.shape], dtype, bytes(8 * sum(strides) + 8), 0, strides)


def broadcast(*operands: Array, **attrs: Any) -> Result:
    """Describe the result of a ufunc. This is the rule of an op that declares no other."""
    shape = np.broadcast_shapes(*(x.shape for x in operands))
    if all(x.flags.c_contiguous for x in operands):
        return Result(shape)
    loop = np.nditer([*map(miniature, operands), None], ["zerosize_ok"])
    return Result(shape, memory_order(loop.operands[-1]))


def selected(*operands: Array) -> Result:
    """Describe the result of `np.where`, which never gives a scalar."""
    return broadcast(*operands)._replace(is_array=True)


def like_first(x: Array, *others: Array, **attrs: Any) -> Result:
    """Describe a copy of the first operand that keeps its layout."""
    return Result(x.shape, memory_order(x), not isinstance(x, np.generic))


def reduced(x: Array, axis: Shape, keepdims: bool, fold: np.ufunc = np.add, **attrs: Any) -> Result:
    """Describe a reduction, whose remaining axes keep their order in memory."""
    shape = tuple(1 if i in axis else n for i, n in enumerate(x.shape) if keepdims or i not in axis)
    return Result(shape, memory_order(fold.reduce(miniature(x), axis, keepdims=keepdims)))


def extremum(x: Array, axis: Shape, keepdims: bool) -> Result:
    """Describe a reduction that has no identity, and so refuses an empty axis."""
    return reduced(x, axis, keepdims, np.maximum)


def product(x: Array, y: Array, **attrs: Any) -> Result:
    """Describe a matrix product, whose leading axes broadcast."""
    require_equal(x.shape[-1], y.shape[-2])
    shape = (*np.broadcast_shapes(x.shape[:-2], y.shape[:-2]), x.shape[-2], y.shape[-1])
    return Result(shape, memory_order(miniature(x) @ miniature(y)))


def require_equal(found: int | Shape, expected: int | Shape) -> None:
    """Raise unless two lengths, or two shapes, are equal."""
    if found != expected:
        raise ValueError(f"the sizes {found} and {expected} must match")
