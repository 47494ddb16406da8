"""These ops take sliding windows as a view, and add them back. Pooling and convolution use them."""

import itertools
from typing import NamedTuple

import numpy as np

from amp.base.devices import array_module, on_device
from amp.base.formats import Array
from amp.primitives.declaration import Primitive, declare, single_op
from amp.primitives.movement import movement
from amp.primitives.shapes import Result, Shape, memory_order


class Window(NamedTuple):
    """This describes how a window slides along one axis."""

    axis: int
    size: int
    stride: int = 1
    dilation: int = 1

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def count(self, length: int) -> int:
        """Return how many places the window has on an axis of this length."""
        return (length - self.span) // self.stride + 1


def _windows(x: np.ndarray, along: tuple[Window, ...]) -> np.ndarray:
    """Return a view with the window's positions on each axis of `along`, and its taps last."""
    shape, strides = list(x.shape), list(x.strides)
    for window in along:
        if (count := window.count(x.shape[window.axis])) < 1:
            raise ValueError(f"a window of {window.span} does not fit in the shape {x.shape}")
        shape[window.axis] = count
        strides[window.axis] *= window.stride
        shape.append(window.size)
        strides.append(x.strides[window.axis] * window.dilation)
    if on_device(x):
        return array_module(x).ndarray(tuple(shape), x.dtype, x.data, tuple(strides)).view()
    # as_strided goes through the array interface, which has no name for bfloat16.
    raw = x.view(f"V{x.itemsize}")
    return np.lib.stride_tricks.as_strided(raw, shape, strides, writeable=False).view(x.dtype)


def _overlap_add(x: Array, along: tuple[Window, ...], to: Shape) -> np.ndarray:
    """Add each window back where it was taken from. This is the transpose of `windows`."""
    out = np.zeros_like(x[(..., *[0] * len(along))], shape=to) if x.size else np.zeros(to, x.dtype)
    index = [slice(None)] * len(to)
    for offsets in itertools.product(*(range(window.size) for window in along)):
        for window, offset in zip(along, offsets, strict=True):
            start = offset * window.dilation
            index[window.axis] = slice(
                start, start + x.shape[window.axis] * window.stride, window.stride
            )
        out[tuple(index)] += x[(..., *offsets)]
    return out


windows = movement(
    "windows", _windows, single_op(lambda g, along, shape: overlap_add(g, along=along, to=shape))
)
overlap_add: Primitive = declare(
    "overlap_add",
    _overlap_add,
    vjp=single_op(lambda g, along: windows(g, along=along)),
    shape_rule=lambda x, along, to: Result(to, [i for i in memory_order(x) if i < len(to)]),
)
