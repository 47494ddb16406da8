"""Find the part of an array that a chain of views picks, as one index into that array."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from amp.base.devices import phantom
from amp.base.formats import Array
from amp.primitives import Primitive
from amp.primitives.movement import OPERAND, Index, Span, getitem, identity, reshape, transpose
from amp.primitives.shapes import Shape

Look = tuple[Primitive, Mapping[str, Any]]
"""A look is an op that takes a view, with its attributes."""


class Region(NamedTuple):
    """A region is a basic index, with the way to arrange a view's elements for it."""

    at: Index
    shape: Shape
    """The shape of the view."""
    lengths: Shape
    axes: tuple[int, ...]

    def arranged(self, x: Array) -> Array:
        """Return `x`, which has the view's shape, with its elements where the index has them."""
        x = x if x.shape == self.lengths else x.reshape(self.lengths)
        return x if list(self.axes) == sorted(self.axes) else x.transpose(self.axes)


def is_small(part: int, whole: int) -> bool:
    """Return whether a part has so few elements that work on the whole would dwarf its own."""
    return 0 < 8 * part <= whole


def is_basic(index: Index) -> bool:
    """Return whether an `index` attribute takes a view, and always the same one."""
    return not any(x is OPERAND or isinstance(x, Span | bool | np.bool_) for x in index)


def look_through(array: np.ndarray, looks: Iterable[Look]) -> np.ndarray | None:
    """Return the view of `array` that the ops take in turn, or None if one of them might copy."""
    for op, attrs in looks:
        if op is getitem and is_basic(index := attrs["index"]):
            array = array[index if ... in index else (*index, ...)]  # even one element is a view
        elif op is transpose:
            array = array.transpose(attrs["axes"])
        elif op is reshape:
            try:
                array = array.reshape(attrs["to"], copy=False)
            except ValueError:
                return None
        elif op is not identity:
            return None
    return array


def locate(shape: Shape, looks: Iterable[Look]) -> Region | None:
    """Return the region that the ops pick from an array of `shape`, if a basic index can name it.

    >>> locate((2, 5, 3), [(getitem, {"index": (1,)}), (getitem, {"index": (4,)})]).at
    (1, 4, slice(0, 3, 1))
    """
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    view = look_through(whole := phantom(shape, strides), looks)
    if view is None or not view.size:
        return None
    offset = view.ctypes.data - whole.ctypes.data
    starts = [offset // stride % n for stride, n in zip(strides, shape, strict=True)]
    index: list[Any] = list(starts)
    found: list[tuple[int, int]] = []  # the axes that the view runs along, innermost first
    for length, stride in reversed(_merged(view)):
        while length > 1:  # a reshape may have joined several axes
            axis = next(i for i, step in enumerate(strides) if step <= abs(stride))
            step, start = stride // strides[axis], starts[axis]
            count = min(length, len(range(start, shape[axis] if step > 0 else -1, step)))
            if stride % strides[axis] or count == 1 or length % count or index[axis] != start:
                return None
            stop = start + count * step
            index[axis] = slice(start, None if stop < 0 else stop, step)
            found.append((axis, count))
            length, stride = length // count, stride * count
    found.reverse()
    order = tuple(sorted(range(len(found)), key=found.__getitem__))
    return Region(tuple(index), view.shape, tuple(n for _, n in found), order)


def _merged(view: np.ndarray) -> list[tuple[int, int]]:
    """Return the length and stride of each long axis, joining those that continue each other."""
    loops: list[tuple[int, int]] = []
    for length, stride in zip(view.shape, view.strides, strict=True):
        if length > 1:
            is_continued = loops and loops[-1][1] == length * stride
            loops.append((length * loops.pop()[0] if is_continued else length, stride))
    return loops
