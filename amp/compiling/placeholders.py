"""A placeholder is an array of zeros that stands for a value which a recording does not compute.

It has the layout that eager execution would give, so views and writes behave the same, and its
pages are never touched.
"""

import contextlib
import math
import mmap
from typing import Any

import numpy as np

from amp import backends
from amp.backends import reference
from amp.base.devices import Device, common_device, device_of, on_device, zeros
from amp.base.formats import Array
from amp.primitives import Kind, Primitive
from amp.primitives.shapes import Result, like_first


def like_argument(x: Array) -> Array:
    """Return a placeholder with the type, device, gaps and directions of `x`."""
    steps = _steps(x)
    shape = tuple(n * abs(step) for n, step in zip(x.shape, steps, strict=True))
    roomy = _zeros(like_first(x)._replace(shape=shape, dtype=x.dtype), device_of(x))
    return roomy[tuple(slice(None, None, s) for s in steps)] if steps else roomy


def like_result(
    op: Primitive, operands: list[Array], attrs: dict[str, Any], dtype: np.dtype | None
) -> Array:
    """Return a placeholder for the result of `op`, as its shape rule describes it.

    The op runs only if it takes a view, which reads no element, or if the rule refuses the
    operands, so that the user gets the error that eager execution gives.
    """
    with contextlib.suppress(ValueError, IndexError, TypeError):
        (result,) = op.results(operands, attrs, dtype)
        if op.kind is not Kind.MOVEMENT or result.copies:
            return _zeros(result, common_device(operands))
    return compute(op, operands, attrs, dtype)


def compute(op: Primitive, operands: list[Array], attrs: dict[str, Any], dtype: Any) -> Array:
    """Run `op`. On the host it uses the reference, so no kernel is built for a single use."""
    backend = backends.of(operands) if any(map(on_device, operands)) else reference
    return backend.run(op, operands, attrs, dtype)


def _steps(x: Array) -> list[int]:
    """Return slice steps that copy the gaps and directions of `x`, on which a reshape depends."""
    steps, extent = [1] * x.ndim, x.itemsize
    for axis in sorted(range(x.ndim), key=lambda axis: abs(x.strides[axis])):
        if x.shape[axis] > 1:
            stride = x.strides[axis]
            steps[axis] = (1 if abs(stride) == extent else 2) * (-1 if stride < 0 else 1)
            extent = abs(stride) * x.shape[axis]
    return steps


def _zeros(like: Result, device: Device) -> Array:
    """Allocate the array that `like` describes, without writing to its pages on the host."""
    shape, order = like.shape, list(like.order or range(len(like.shape)))
    lengths, dtype = tuple(shape[axis] for axis in order), like.dtype.newbyteorder("=")
    if device is None and (size := math.prod(shape) * dtype.itemsize) >= 1 << 18:
        # `np.zeros` would clear memory that malloc has used before.
        made = np.ndarray(lengths, dtype, mmap.mmap(-1, size, access=mmap.ACCESS_COPY))
    else:
        made = zeros(lengths, dtype, device)
    if not (shape or like.is_array) and device is None:
        return made[()]
    return made if order == sorted(order) else made.transpose(np.argsort(order).tolist())
