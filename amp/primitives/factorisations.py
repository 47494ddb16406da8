"""These ops are the triangular factorisations, and the solver for their factors.

They take real matrices, with any leading axes, and run on LAPACK through NumPy or else on CuPy.
An op has one result, so one with several factors returns them `packed` into a single array.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from amp.base.formats import Array
from amp.primitives import promotion
from amp.primitives.checks import checked
from amp.primitives.declaration import GradientRule, Primitive, declare
from amp.primitives.shapes import Result, Shape, require_equal

_BLOCK = 64


def factorisation(
    name: str,
    reference: Callable[..., Array],
    shape: Callable[..., Shape],
    *vjp: GradientRule,
    operands: str = "x",
) -> Primitive:
    """Declare an op with a C-ordered result. `shape` maps its operands' shapes to the result's."""

    def in_c_order(*arrays: Array, **attrs: Any) -> Array:
        result = reference(*arrays, **attrs)
        return result if result.flags.c_contiguous else result.copy()

    return declare(
        name,
        in_c_order,
        operands=operands,
        vjp=vjp,
        shape_rule=lambda *arrays, **attrs: Result(shape(*(x.shape for x in arrays), **attrs)),
        promote=promotion.solver,
        reads_double=True,
    )


def square(shape: Shape) -> Shape:
    """Return `shape`, if it is that of square matrices."""
    require_equal(shape[-2], shape[-1])
    return shape


def packed(x: Array, factors: Sequence[Array]) -> Array:
    """Join the factors of each matrix in `x` into one row."""
    batch = x.shape[:-2]
    return np.concatenate(
        [f.reshape(*batch, math.prod(f.shape[len(batch) :])) for f in factors], -1
    )


def packed_shape(shape: Shape, factors: Sequence[Shape]) -> Shape:
    return (*shape[:-2], sum(map(math.prod, factors)))


def unpacked(rows: Array, factors: Sequence[Shape]) -> list[Array]:
    """Undo `packed`, given the shapes of one matrix's factors."""
    bounds = itertools.pairwise([0, *itertools.accumulate(map(math.prod, factors))])
    return [
        rows[..., start:stop].reshape((*rows.shape[:-1], *shape))
        for (start, stop), shape in zip(bounds, factors, strict=True)
    ]


def symmetric(x: Array) -> Array:
    """Return the symmetric matrix that has the lower triangle of `x`."""
    return np.where(np.tri(x.shape[-1], dtype=bool), x, x.mT)


def symmetric_vjp(g: Array) -> Array:
    """Move a symmetric matrix's gradient to the lower triangle, which is all that was read."""
    return np.tril(g) + np.tril(g.mT, -1)


def leading_columns(q: Array, g: Array, count: int) -> tuple[Array, Array]:
    """Return the first columns of the orthogonal `q`, with the cotangent of all of them.

    The other columns span the complement of these, and turn when these do. Their basis is
    LAPACK's arbitrary choice, so only what does not depend on it has a gradient.
    """
    if q.shape[-1] == count:
        return q, g
    q, rest, g, g_rest = q[..., :count], q[..., count:], g[..., :count], g[..., count:]
    turn = rest.mT @ g_rest
    # The margin is wide because the cotangent may have been rounded to 16 bits.
    depends = abs(turn - turn.mT) > 0.1 * abs(g_rest).max((-2, -1), keepdims=True)
    return q, checked(
        g - rest @ (g_rest.mT @ q),
        depends,
        problem="the result depends on the arbitrary vectors that complete the basis of a QR or "
        "an SVD, and the gradient ignores how LAPACK chooses them",
        remedy="Use the reduced factorisation, or only the space that those vectors span.",
        fatal=False,
    )


def _back_substituted(u: Array, y: Array) -> Array:
    """Solve an upper triangular system in blocks, since NumPy has only the general solver."""
    if (n := u.shape[-1]) <= _BLOCK:
        return np.linalg.solve(np.triu(u), y)
    top, bottom = slice(n // 2), slice(n // 2, n)
    last = _back_substituted(u[..., bottom, bottom], y[..., bottom, :])
    first = _back_substituted(u[..., top, top], y[..., top, :] - u[..., top, bottom] @ last)
    return np.concatenate([first, last], -2)


def _solve_triangular(x: Array, y: Array, lower: bool) -> Array:
    _solution_shape(x.shape, y.shape, lower)
    if lower:
        return _back_substituted(x[..., ::-1, ::-1], y[..., ::-1, :])[..., ::-1, :].copy()
    return _back_substituted(x, y)


def _solution_shape(x: Shape, y: Shape, lower: bool) -> Shape:
    require_equal(square(x)[-1], y[-2])
    return (*np.broadcast_shapes(x[:-2], y[:-2]), *y[-2:])


def _solved_transpose(g: Array, x: Array, lower: bool) -> Array:
    return solve_triangular(x.mT, g, lower=not lower)


def _triangle_vjp(g: Array, x: Array, out: Array, lower: bool) -> Array:
    return (np.tril if lower else np.triu)(-_solved_transpose(g, x, lower) @ out.mT)


# It reads one triangle of `x`.
solve_triangular: Primitive = factorisation(
    "solve_triangular",
    _solve_triangular,
    _solution_shape,
    _triangle_vjp,
    _solved_transpose,
    operands="x y",
)


def _cholesky_vjp(g: Array, out: Array) -> Array:
    half = solve_triangular(out.mT, symmetric(out.mT @ g) / 2, lower=False)
    return symmetric_vjp(solve_triangular(out.mT, half.mT, lower=False))


cholesky = factorisation("cholesky", np.linalg.cholesky, square, _cholesky_vjp)


def qr_factors(shape: Shape, mode: str) -> list[Shape]:
    m, n = shape[-2:]
    k = m if mode == "complete" else min(m, n)
    return [(m, k), (k, n)]


def _qr_vjp(g: Array, x: Array, out: Array, mode: str) -> Array:
    k, factors = min(x.shape[-2:]), qr_factors(x.shape, mode)
    (q, r), (g_q, g_r) = unpacked(out, factors), unpacked(g, factors)
    q, g_q = leading_columns(q, g_q, k)
    # The columns of a wide matrix after the first k do not change Q, and give R = Q.T @ x.
    r, g_r, g_wide = r[..., :k, :k], g_r[..., :k, :k], g_r[..., :k, k:]
    if is_wide := x.shape[-1] > k:
        g_q = g_q + x[..., k:] @ g_wide.mT
    scaled = g_q + q @ symmetric(r @ g_r.mT - g_q.mT @ q)
    part = solve_triangular(r, scaled.mT, lower=False).mT
    return np.concatenate([part, q @ g_wide], -1) if is_wide else part


qr = factorisation(
    "qr",
    lambda x, mode: packed(x, np.linalg.qr(x, mode)),
    lambda shape, mode: packed_shape(shape, qr_factors(shape, mode)),
    _qr_vjp,
)
