"""Define pooling and `unfold`. Channels are on axis 1."""

import math

import numpy as np

from amp.base.formats import Array
from amp.ops.conventions import Sizes, check_rank, on_tracers, per_axis
from amp.primitives import ordering
from amp.primitives.windows import Window, windows
from amp.tracing.bind import bind

Sides = list[tuple[int, int]]


@on_tracers
def unfold(
    x: Array, kernel_sizes: Sizes, *, strides: Sizes = 1, paddings: Sizes = 0, dilations: Sizes = 1
) -> Array:
    """Return the patches of (N, C, H, W) as columns: (N, C * kH * kW, places).

    `paddings` is one number, `[h, w]` or `[top, left, bottom, right]`.

    >>> unfold(np.arange(3.0).reshape(1, 1, 1, 3), [1, 2])
    array([[[0., 1.],
            [1., 2.]]])
    """
    check_rank(x, "x", 4)
    given = {"kernel_sizes": kernel_sizes, "strides": strides, "dilations": dilations}
    along = tuple(map(Window, (2, 3), *(per_axis(v, name, 2) for name, v in given.items())))
    pads = per_axis(paddings, "paddings", 4 if np.size(paddings) == 4 else 2, at_least=0)
    patches = _patches(x, along, [(pads[0], pads[-2]), (pads[1], pads[-1])])
    batch, channels, *places, height, width = patches.shape
    columns = patches.transpose(0, 1, 4, 5, 2, 3).copy()
    return columns.reshape(batch, channels * height * width, math.prod(places))


@on_tracers
def avg_pool2d(
    x: Array, kernel_size: Sizes, *, stride: Sizes | None = None, padding: Sizes = 0
) -> Array:
    """Return the mean of each window. The zeros of the padding count, as they do in PyTorch.

    >>> avg_pool2d(np.arange(4.0).reshape(1, 1, 2, 2), 2).item()
    1.5
    """
    return _patches(x, *_pooling(2, x, kernel_size, stride, padding, False)).mean((-2, -1))


@on_tracers
def max_pool2d_with_index(
    x: Array,
    kernel_size: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
) -> tuple[Array, Array]:
    """Return the largest value of each window, and its int32 position in the flattened plane.

    `stride` defaults to the kernel. The first of a tie wins, and padding never does.

    >>> [x.item() for x in max_pool2d_with_index(np.array([[[[1.0, 5], [5, 2]]]]), 2)]
    [5.0, 1]
    """
    return _max_pool(x, *_pooling(2, x, kernel_size, stride, padding, ceil_mode))


@on_tracers
def max_pool3d_with_index(
    x: Array, kernel_size: Sizes, *, stride: Sizes | None = None, padding: Sizes = 0
) -> tuple[Array, Array]:
    """Pool over three spatial axes. The arguments and results are as in `max_pool2d_with_index`.

    >>> [x.item() for x in max_pool3d_with_index(np.arange(8.0).reshape(1, 1, 2, 2, 2), 2)]
    [7.0, 7]
    """
    return _max_pool(x, *_pooling(3, x, kernel_size, stride, padding, False))


def _pooling(
    rank: int, x: Array, kernel_size: Sizes, stride: Sizes | None, padding: Sizes, ceil_mode: bool
) -> tuple[tuple[Window, ...], Sides]:
    check_rank(x, "x", rank + 2)
    sizes = per_axis(kernel_size, "kernel_size", rank)
    strides = sizes if stride is None else per_axis(stride, "stride", rank)
    along, sides = tuple(map(Window, range(2, x.ndim), sizes, strides)), []
    for window, pad in zip(along, per_axis(padding, "padding", rank, at_least=0), strict=True):
        if pad >= window.size:
            raise ValueError(f"a padding of {pad} would fill a whole window of {window.size}")
        length = pad + x.shape[window.axis]
        extra = -(length + pad - window.size) % window.stride if ceil_mode else 0
        starts_inside = length + pad + extra - window.size < length
        sides.append((pad, pad + extra * starts_inside))
    return along, sides


def _patches(x: Array, along: tuple[Window, ...], sides: Sides) -> Array:
    """Pad `x`, and return its windows with the shape (N, C, *places, *window)."""
    if any(map(any, sides)):
        x = np.pad(x, [(0, 0), (0, 0), *sides])
    return windows(x, along=along)


def _max_pool(x: Array, along: tuple[Window, ...], sides: Sides) -> tuple[Array, Array]:
    """Find the positions and then gather, so that the gradient is a scatter."""
    index = bind(ordering.pool_argmax, x, along=along, sides=tuple(sides))
    planes = np.arange(math.prod(x.shape[:2])).reshape(x.shape[:2] + (1,) * len(along))
    return x.reshape(-1)[planes * math.prod(x.shape[2:]) + index], index
