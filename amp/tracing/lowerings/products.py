"""Every spelling of a product that sums. They all end in the one `matmul` primitive."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from amp.base.formats import Array
from amp.primitives import linalg
from amp.tracing.bind import bind
from amp.tracing.lowerings.dispatch import NoRule, array, lowers
from amp.tracing.lowerings.shapes import shape_only


@lowers(np.matmul, np.linalg.matmul)
def matmul(x1: Any, x2: Any) -> Array:
    x, y = array(x1), array(x2)
    if x.ndim > 1 and y.ndim > 1:
        return bind(linalg.matmul, x, y)
    if not (x.ndim and y.ndim) or x.shape[-1] != y.shape[-min(y.ndim, 2)]:
        np.matmul(shape_only(x), shape_only(y))
    product = bind(linalg.matmul, x if x.ndim > 1 else x[None], y if y.ndim > 1 else y[:, None])
    rows, columns = x.shape[-2:-1], y.shape[-1:] if y.ndim > 1 else ()
    return _scalar_if_0d(product.reshape(product.shape[:-2] + rows + columns))


@lowers(np.dot)
def _dot(a: Any, b: Any) -> Array:
    if not (np.ndim(a) and np.ndim(b)):
        return array(a) * array(b)
    return matmul(a, b) if np.ndim(b) <= 2 else tensordot(a, b, (-1, -2))


@lowers(np.inner)
def _inner(a: Any, b: Any) -> Array:
    if not (np.ndim(a) and np.ndim(b)):
        return array(a) * array(b)
    return _scalar_if_0d(tensordot(a, b, (-1, -1)))


@lowers(np.vdot)
def _vdot(a: Any, b: Any) -> Array:
    return matmul(_conjugate(array(a)).reshape(-1), array(b).reshape(-1))


@lowers(np.vecdot)
def _vecdot(x1: Any, x2: Any) -> Array:
    return matmul(_conjugate(array(x1))[..., None, :], array(x2)[..., None])[..., 0, 0][()]


@lowers(np.outer)
def _outer(a: Any, b: Any) -> Array:
    return array(a).reshape(-1, 1) * array(b).reshape(1, -1)


@lowers(np.kron)
def _kron(a: Any, b: Any) -> Array:
    rank = max(np.ndim(a), np.ndim(b))
    left, right = ((1,) * (rank - np.ndim(x)) + np.shape(x) for x in (a, b))
    a = array(a).reshape([m for n in left for m in (n, 1)])
    b = array(b).reshape([m for n in right for m in (1, n)])
    return (a * b).reshape([m * n for m, n in zip(left, right, strict=True)])


@lowers(np.tensordot)
def tensordot(a: Any, b: Any, axes: Any = 2) -> Array:
    a, b = array(a), array(b)
    left, right = (range(-axes, 0), range(axes)) if isinstance(axes, int | np.integer) else axes
    left, right = normalize_axis_tuple(left, a.ndim), normalize_axis_tuple(right, b.ndim)
    summed = [a.shape[i] for i in left]
    if summed != [b.shape[i] for i in right]:
        raise ValueError(f"shape-mismatch for sum: axes {left} of {a.shape}, {right} of {b.shape}")
    rows = [i for i in range(a.ndim) if i not in left]
    columns = [i for i in range(b.ndim) if i not in right]
    row_sizes, column_sizes = [a.shape[i] for i in rows], [b.shape[i] for i in columns]
    x = a.transpose([*rows, *left]).reshape(math.prod(row_sizes), math.prod(summed))
    y = b.transpose([*right, *columns]).reshape(math.prod(summed), math.prod(column_sizes))
    return matmul(x, y).reshape([*row_sizes, *column_sizes])


@lowers(np.linalg.multi_dot)
def multi_dot(arrays: Sequence[Any]) -> Array:
    chain = [array(x) for x in arrays]
    if len(chain) < 2:
        raise ValueError("Expecting at least two arrays.")
    if len(chain) == 2:
        return _dot(*chain)
    if any(x.ndim != 2 for x in chain[1:-1]) or not {chain[0].ndim, chain[-1].ndim} <= {1, 2}:
        raise np.linalg.LinAlgError("multi_dot takes matrices, with a vector only at either end")
    # The product of chain[i:j] is a matrix of sizes[i] by sizes[j].
    sizes = [math.prod(chain[0].shape[:-1]), *map(len, chain[1:]), math.prod(chain[-1].shape[1:])]

    @functools.cache
    def cheapest(i: int, j: int) -> tuple[int, int]:
        """The least cost of that product, and where to split it."""
        splits = range(i + 1, j)
        costs = (
            cheapest(i, k)[0] + cheapest(k, j)[0] + sizes[i] * sizes[k] * sizes[j] for k in splits
        )
        return min(zip(costs, splits, strict=True), default=(0, i))

    def product(i: int, j: int) -> Array:
        split = cheapest(i, j)[1]
        return chain[i] if j == i + 1 else matmul(product(i, split), product(split, j))

    return product(0, len(chain))


@lowers(np.linalg.matrix_power)
def _matrix_power(a: Array, n: int) -> Array:
    if n < 1 or a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise NoRule
    if n == 1:
        return a
    half = _matrix_power(matmul(a, a), n // 2)
    return matmul(half, a) if n % 2 else half


@lowers(np.linalg.solve)
def _solve(a: Any, b: Any) -> Array:
    a, b = array(a), array(b)
    return bind(linalg.solve, a, b) if b.ndim != 1 else bind(linalg.solve, a, b[:, None])[..., 0]


@lowers(np.linalg.inv)
def _inv(a: Array) -> Array:
    if a.ndim < 2:
        raise NoRule
    return bind(linalg.solve, a, np.eye(a.shape[-1], dtype=a.dtype))


def _conjugate(x: Array) -> Array:
    return x.conj() if x.dtype.kind == "c" else x


def _scalar_if_0d(x: Array) -> Array:
    return x if x.ndim else x[()]
