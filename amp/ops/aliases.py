"""Provide ops that NumPy has, under the names and arguments that frameworks give them.

Unlike NumPy's own, they keep the rounding contract on plain 16-bit arrays.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from amp.base.arguments import count
from amp.base.formats import Array
from amp.ops.conventions import on_tracers
from amp.primitives import promotion
from amp.tracing.lowerings.shapes import integers
from amp.tracing.tracer import Tracer


@on_tracers
def fmax(x: Array, y: Array) -> Array:
    """Return the larger of each pair, ignoring a lone NaN. A tie's gradient goes to `x`.

    >>> fmax(np.array([1.0, np.nan]), np.array([2.0, 0.0]))
    array([2., 0.])
    """
    return _in_common_dtype(np.fmax, x, y)


@on_tracers
def fmin(x: Array, y: Array) -> Array:
    """Return the smaller of each pair, as in `fmax`.

    >>> fmin(np.array([1.0, np.nan]), np.array([2.0, 0.0]))
    array([1., 0.])
    """
    return _in_common_dtype(np.fmin, x, y)


@on_tracers
def min(x: Array, *, axis: int | Sequence[int] | None = None, keepdim: bool = False) -> Array:
    """Return the least value. Ties share the gradient equally.

    >>> min(np.array([[2, 1], [0, 3]]), axis=[1])
    array([1, 0])
    """
    return np.min(x, None if axis is None else integers(axis), keepdims=keepdim)


@on_tracers
def cumsum(x: Array, *, axis: int | None = None) -> Array:
    """Return running sums, kept in float32. With no axis, `x` is flattened.

    >>> float(cumsum(np.ones(4096, np.float16))[-1])  # NumPy's stalls at 2048
    4096.0
    """
    return np.cumsum(x, axis)


@on_tracers
def trace(x: Array, *, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    """Return the sum along a diagonal.

    >>> float(trace(np.eye(3)))
    3.0
    """
    return np.trace(x, offset, axis1, axis2)


@on_tracers
def tril(x: Array, *, diagonal: int = 0) -> Array:
    """Return `x` with zeros above a diagonal of the last two axes.

    >>> tril(np.ones((2, 2), int)).tolist()
    [[1, 0], [1, 1]]
    """
    return np.tril(x, diagonal)


@on_tracers
def triu(x: Array, *, diagonal: int = 0) -> Array:
    """Return `x` with zeros below a diagonal of the last two axes.

    >>> triu(np.ones((2, 2), int), diagonal=1).tolist()
    [[0, 1], [0, 0]]
    """
    return np.triu(x, diagonal)


def broadcast_tensors(input: Sequence[Array]) -> list[Array]:
    """Return read-only views of the arrays, all of one shape.

    >>> [x.shape for x in broadcast_tensors([np.ones(3), np.ones((2, 1))])]
    [(2, 3), (2, 3)]
    """
    shape = np.broadcast_shapes(*map(np.shape, input))
    return [np.broadcast_to(x, shape) for x in input]


@on_tracers
def split(x: Array, num_or_sections: Any, *, axis: int = 0) -> list[Array]:
    """Return views of equal parts, or of parts with the given sizes, of which one may be -1.

    >>> split(np.arange(4), [1, -1])
    [array([0]), array([1, 2, 3])]
    """
    if not np.ndim(num_or_sections):
        return split_with_num(x, num_or_sections, axis=axis)
    sizes, length = list(integers(num_or_sections)), x.shape[normalize_axis_index(axis, x.ndim)]
    if sizes.count(-1) == 1:
        sizes[sizes.index(-1)] = length - sum(sizes) - 1
    if sum(sizes) != length or any(size < 0 for size in sizes):
        raise ValueError(f"the sections {num_or_sections} do not add up to a length of {length}")
    return np.split(x, list(itertools.accumulate(sizes[:-1])), axis)


@on_tracers
def split_with_num(x: Array, num: int, *, axis: int = 0) -> list[Array]:
    """Return views of `num` equal parts.

    >>> split_with_num(np.arange(4), 2)
    [array([0, 1]), array([2, 3])]
    """
    return np.split(x, count("num", num, at_least=1), normalize_axis_index(axis, x.ndim))


def _in_common_dtype(ufunc: np.ufunc, *operands: Array) -> Array:
    """Apply a ufunc, and keep bfloat16 beside a Python float, where NumPy would give float32."""
    result = ufunc(*operands)
    if type(result) is not Tracer or result.current_region.scope.policy is not None:
        return result
    stand_ins = (np.empty(0, x.dtype) if hasattr(x, "dtype") else x for x in operands)
    dtype = promotion.common(*stand_ins)
    return result if result.dtype == dtype else result.astype(dtype)
