"""A placeholder is an array of zeros that stands for a value which a recording does not compute.

It has the layout that eager execution would give, so views and writes behave the same, and its
pages are never touched.
"""

import math
import mmap
from typing import Any

import numpy as np

from amp import backends
from amp.backends import reference
from amp.base.devices import Device, common_device, device_of, on_device, zeros
from amp.base.formats import Array
from amp.primitives import Kind, Primitive, linalg


def like_argument(x: Array) -> Array:
    """Return a placeholder with the type, device, gaps and directions of `x`."""
    steps = _steps(x)
    shape = tuple(n * abs(step) for n, step in zip(x.shape, steps, strict=True))
    roomy = _zeros(x, shape, device_of(x))
    return roomy[tuple(slice(None, None, s) for s in steps)] if steps else roomy


def like_result(
    op: Primitive, operands: list[Array], attrs: dict[str, Any], dtype: np.dtype | None
) -> Array:
    """Zeros like the op's result. A costly op runs on a corner of its operands for its layout."""
    shapes: list[tuple[int, ...]] = [getattr(x, "shape", ()) for x in operands]
    device = common_device(operands)
    if op.kind is Kind.ELEMENTWISE:
        shape = np.broadcast_shapes(*shapes)
    elif op.kind is Kind.REDUCTION:
        lengths = [None if i in attrs["axis"] else n for i, n in enumerate(shapes[0])]
        shape = tuple(1 if n is None else n for n in lengths if n is not None or attrs["keepdims"])
    elif op.plain in (linalg.matmul, linalg.solve) and shapes[0][-1] == shapes[1][-2]:
        batch = np.broadcast_shapes(shapes[0][:-2], shapes[1][:-2])
        op, shape = linalg.matmul, (*batch, shapes[0][-2], shapes[1][-1])
    else:
        result = compute(op, operands, attrs, dtype)
        return result if op.kind is Kind.MOVEMENT else _zeros(result, result.shape, device)
    return _zeros(reference.run(op, list(map(_corner, operands)), attrs, dtype), shape, device)


def compute(op: Primitive, operands: list[Array], attrs: dict[str, Any], dtype: Any) -> Array:
    """On the host, without kernels that the replay might never need built."""
    backend = backends.of(operands) if any(map(on_device, operands)) else reference
    return backend.run(op, operands, attrs, dtype)


def _corner(x: Array) -> Array:
    """At most two elements along each axis, on the host."""
    if on_device(x):
        return _zeros(x, tuple(min(n, 2) for n in x.shape), None)
    return x[(slice(2),) * x.ndim] if np.ndim(x) else x


def _steps(x: Array) -> list[int]:
    """Steps that give an array the gaps and directions of `x`, which decide if a reshape copies."""
    steps, extent = [1] * x.ndim, x.itemsize
    for axis in sorted(range(x.ndim), key=lambda axis: abs(x.strides[axis])):
        if x.shape[axis] > 1:
            stride = x.strides[axis]
            steps[axis] = (1 if abs(stride) == extent else 2) * (-1 if stride < 0 else 1)
            extent = abs(stride) * x.shape[axis]
    return steps


def _zeros(like: Array, shape: tuple[int, ...], device: Device) -> Array:
    """`np.zeros_like`, which would write to every page."""
    order = sorted(range(len(shape)), key=lambda axis: -abs(like.strides[axis]))
    lengths, dtype = tuple(shape[axis] for axis in order), like.dtype.newbyteorder("=")
    if device is None and (size := math.prod(shape) * dtype.itemsize) >= 1 << 18:
        # `np.zeros` would clear memory that malloc has used before.
        made = np.ndarray(lengths, dtype, mmap.mmap(-1, size, access=mmap.ACCESS_COPY))
    else:
        made = zeros(lengths, dtype, device)
    if isinstance(like, np.generic) and device is None:
        return made[()]
    return made if order == sorted(order) else made.transpose(np.argsort(order).tolist())
