"""Lower NumPy's products and linear solvers. Every product that sums becomes a `matmul`."""

from typing import Any

import numpy as np

from amp.base.formats import Array
from amp.primitives import linalg
from amp.tracing.bind import bind
from amp.tracing.lowerings.dispatch import NoRule, array, lowers, reuse
from amp.tracing.lowerings.shapes import shape_only

reuse(np.tensordot, np.linalg.multi_dot, np.linalg.matrix_power)


@lowers(np.matmul, np.linalg.matmul)
def matmul(x1: Any, x2: Any) -> Array:
    x, y = array(x1), array(x2)
    if x.ndim > 1 and y.ndim > 1:
        return bind(linalg.matmul, x, y)
    if not (x.ndim and y.ndim) or x.shape[-1] != y.shape[-min(y.ndim, 2)]:
        np.matmul(shape_only(x), shape_only(y))  # raises NumPy's error for these shapes
    product = bind(linalg.matmul, x if x.ndim > 1 else x[None], y if y.ndim > 1 else y[:, None])
    rows, columns = x.shape[-2:-1], y.shape[-1:] if y.ndim > 1 else ()
    return _scalar_if_0d(product.reshape(product.shape[:-2] + rows + columns))


@lowers(np.dot)
def _dot(a: Any, b: Any) -> Array:
    a, b = array(a), array(b)
    if not (a.ndim and b.ndim):
        return a * b
    return matmul(a, b) if b.ndim <= 2 else np.tensordot(a, b, (-1, -2))


@lowers(np.inner)
def _inner(a: Any, b: Any) -> Array:
    if not (np.ndim(a) and np.ndim(b)):
        return array(a) * array(b)
    return _scalar_if_0d(np.tensordot(a, b, (-1, -1)))


@lowers(np.vdot)
def _vdot(a: Any, b: Any) -> Array:
    return matmul(array(a).conj().reshape(-1), array(b).reshape(-1))


@lowers(np.vecdot)
def _vecdot(x1: Any, x2: Any) -> Array:
    return matmul(array(x1).conj()[..., None, :], array(x2)[..., None])[..., 0, 0][()]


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


@lowers(np.linalg.solve)
def _solve(a: Any, b: Any) -> Array:
    a, b = array(a), array(b)
    return bind(linalg.solve, a, b) if b.ndim != 1 else bind(linalg.solve, a, b[:, None])[..., 0]


@lowers(np.linalg.inv)
def _inv(a: Array) -> Array:
    if a.ndim < 2:
        raise NoRule
    return bind(linalg.solve, a, np.eye(a.shape[-1], dtype=a.dtype))


def _scalar_if_0d(x: Array) -> Array:
    return x if x.ndim else x[()]
