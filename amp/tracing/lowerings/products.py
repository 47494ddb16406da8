"""Lower NumPy's products and linear solvers. Every product that sums becomes a `matmul`."""

from typing import Any

import numpy as np

from amp.base.formats import Array
from amp.primitives import linalg
from amp.tracing.bind import bind
from amp.tracing.lowerings.dispatch import NoRule, array, lowers, reuse
from amp.tracing.lowerings.shapes import shape_only

reuse(np.tensordot, np.linalg.multi_dot, np.linalg.matrix_power)
reuse(np.linalg.cross, np.linalg.outer, np.linalg.tensordot)


@lowers(np.matmul, np.linalg.matmul)
def matmul(x1: Any, x2: Any) -> Array:
    x, y = array(x1), array(x2)
    if x.ndim > 1 and y.ndim > 1:
        return bind(linalg.matmul, x, y)
    if not (x.ndim and y.ndim) or x.shape[-1] != y.shape[-min(y.ndim, 2)]:
        np.matmul(shape_only(x), shape_only(y))  # raises NumPy's error for these shapes
    if y.ndim == 1 and x.ndim <= 2:  # At rank 2, a recipe would take the vector for the weight.
        product = bind(linalg.matmul, x if x.ndim > 1 else x[None, None], y[None, :, None])
        return _scalar_if_0d(product.reshape(x.shape[:-1]))
    product = bind(linalg.matmul, x if x.ndim > 1 else x[None], y if y.ndim > 1 else y[:, None])
    rows, columns = x.shape[-2:-1], y.shape[-1:] if y.ndim > 1 else ()
    return product.reshape(product.shape[:-2] + rows + columns)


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
    return matmul(a, b) if np.ndim(b) == 1 else np.tensordot(a, b, (-1, -1))


@lowers(np.vdot)
def _vdot(a: Any, b: Any) -> Array:
    return matmul(array(a).conj().reshape(-1), array(b).reshape(-1))


@lowers(np.vecdot, np.linalg.vecdot)
def _vecdot(x1: Any, x2: Any, *, axis: int = -1) -> Array:
    if axis != -1:
        x1, x2 = (np.moveaxis(array(x), axis, -1) for x in (x1, x2))
    return matmul(array(x1).conj()[..., None, :], array(x2)[..., None])[..., 0, 0][()]


@lowers(np.matvec)
def _matvec(x1: Any, x2: Any) -> Array:
    if np.ndim(x1) == 2 and np.ndim(x2) == 1:
        return matmul(x1, x2)
    return bind(linalg.matmul, array(x1), array(x2)[..., None])[..., 0]


@lowers(np.vecmat)
def _vecmat(x1: Any, x2: Any) -> Array:
    return bind(linalg.matmul, array(x1).conj()[..., None, :], array(x2))[..., 0, :]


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


@lowers(np.cross)
def _cross(
    a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None
) -> Array:
    if axis is not None:
        axisa = axisb = axisc = axis
    a, b = np.moveaxis(array(a), axisa, -1), np.moveaxis(array(b), axisb, -1)
    if (a.shape[-1], b.shape[-1]) != (3, 3):
        np.cross(np.zeros(a.shape[-1]), np.zeros(b.shape[-1]))  # NumPy raises, or deprecates
    if a.shape[-1] == b.shape[-1] == 2:
        return (a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0])[...]
    u, v = ([x[..., i] if i < x.shape[-1] else 0 for i in range(3)] for x in (a, b))
    parts = [u[i - 2] * v[i - 1] - u[i - 1] * v[i - 2] for i in range(3)]
    return np.moveaxis(np.stack(np.broadcast_arrays(*parts), -1), -1, axisc)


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
