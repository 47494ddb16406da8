"""These ops are the symmetric eigendecomposition, the SVD, the pseudo-inverse and `expm`.

The gradient through two vectors divides by the gap between their values. Where a value is
repeated, that term is left out, which is right for a function of the values alone and for one of
the space that the vectors span. Other functions get a warning.
"""

import numpy as np

from amp.base.formats import Array
from amp.primitives.checks import checked
from amp.primitives.declaration import Primitive
from amp.primitives.factorisations import (
    factorisation,
    leading_columns,
    packed,
    packed_shape,
    square,
    symmetric_vjp,
    unpacked,
)
from amp.primitives.movement import stop_gradient
from amp.primitives.shapes import Shape

_DOUBLE_EPSILON = 2.0**-52
_NEGLIGIBLE = 1e-12


def _ratio(x: Array, y: Array, unless: Array) -> Array:
    """Return x / y, or zero where `unless` is set. Its own gradient there is zero, not NaN."""
    return np.where(unless, 0, x / np.where(unless, 1, y))


def _in_own_basis(values: Array, g_values: Array, overlaps: Array) -> Array:
    """Return the gradient of a matrix that is diagonal. `overlaps` is vectors.T @ g_vectors."""
    n, row, column = values.shape[-1], values[..., None, :], values[..., None]
    # LAPACK runs in double precision, and each value is then rounded to its own dtype.
    noise = 4 * float(np.finfo(values.dtype).eps) * (abs(row) + abs(column))
    noise = noise + 4 * n * _DOUBLE_EPSILON * abs(row).max(-1, keepdims=True)
    repeated, diagonal = abs(row - column) <= noise, np.eye(n, dtype=bool)
    turn = overlaps - overlaps.mT
    # The margins are wide because the cotangent may have been rounded to 16 bits.
    size = abs(overlaps).max((-2, -1), keepdims=True)
    uses_both = (g_values != 0)[..., None] & (abs(overlaps) > 1e-3 * size)
    return checked(
        np.where(diagonal, g_values[..., None], _ratio(turn / 2, row - column, repeated)),
        repeated & ~diagonal & (uses_both | (abs(turn) > 0.1 * size)),
        problem="the result depends on the vectors of a repeated eigenvalue or singular value, and "
        "the gradient ignores changes of the matrix that would split that value",
        remedy="Use solve, cholesky or pinv, or start from a matrix whose values are distinct.",
        fatal=False,
    )


def eigh_factors(shape: Shape) -> list[Shape]:
    return [square(shape)[-1:], shape[-2:]]


def _eigh_vjp(g: Array, out: Array, shape: Shape, lower: bool) -> Array:
    (w, v), (g_w, g_v) = unpacked(out, eigh_factors(shape)), unpacked(g, eigh_factors(shape))
    part = symmetric_vjp(v @ _in_own_basis(w, g_w, v.mT @ g_v) @ v.mT)
    return part if lower else part.mT


def _eigvalsh_vjp(g: Array, x: Array, lower: bool) -> Array:
    _, v = unpacked(eigh(x, lower=lower), eigh_factors(x.shape))
    part = symmetric_vjp(v * g[..., None, :] @ v.mT)
    return part if lower else part.mT


# Each reads one triangle. Transposing in place of `lower` would change the vectors' signs.
eigh: Primitive = factorisation(
    "eigh",
    lambda x, lower: packed(x, np.linalg.eigh(x, "L" if lower else "U")),
    lambda shape, lower: packed_shape(shape, eigh_factors(shape)),
    _eigh_vjp,
)
eigvalsh = factorisation(
    "eigvalsh",
    lambda x, lower: np.linalg.eigvalsh(x, "L" if lower else "U"),
    lambda shape, lower: square(shape)[:-1],
    _eigvalsh_vjp,
)


def svd_factors(shape: Shape, full: bool) -> list[Shape]:
    m, n, k = shape[-2], shape[-1], min(shape[-2:])
    return [(m, m), (k,), (n, n)] if full else [(m, k), (k,), (k, n)]


def thin_svd(x: Array) -> list[Array]:
    return unpacked(svd(x, full=False), svd_factors(x.shape, full=False))


def _svd_vjp(g: Array, out: Array, shape: Shape, full: bool) -> Array:
    factors, k = svd_factors(shape, full), min(shape[-2:])
    (u, s, vh), (g_u, g_s, g_vh) = unpacked(out, factors), unpacked(g, factors)
    (u, g_u), (v, g_v) = leading_columns(u, g_u, k), leading_columns(vh.mT, g_vh.mT, k)
    left, right, row = u.mT @ g_u, v.mT @ g_v, s[..., None, :]
    # U and V turn together at a rate set by the gaps, and against each other by the sums.
    against, sums = left - right, row + row.mT
    inner = _in_own_basis(s, g_s, left + right) + _ratio(
        (against - against.mT) / 2, sums, sums == 0
    )
    part = u @ inner
    if shape[-2] > k:
        part = part + _ratio(g_u - u @ left, row, row == 0)
    part = part @ v.mT
    return part + u @ _ratio(g_v - v @ right, row, row == 0).mT if shape[-1] > k else part


def _svdvals_vjp(g: Array, x: Array) -> Array:
    u, _, vh = thin_svd(x)
    return u * g[..., None, :] @ vh


svd: Primitive = factorisation(
    "svd",
    lambda x, full: packed(x, np.linalg.svd(x, full)),
    lambda shape, full: packed_shape(shape, svd_factors(shape, full)),
    _svd_vjp,
)
svdvals = factorisation(
    "svdvals",
    lambda x: np.linalg.svd(x, compute_uv=False),
    lambda shape: (*shape[:-2], min(shape[-2], shape[-1])),
    _svdvals_vjp,
)


def _pinv_vjp(g: Array, x: Array, out: Array, rcond: float) -> Array:
    """This is the derivative at constant rank. It has no gaps, so repeated values are safe."""
    if x.shape[-2] < x.shape[-1]:  # the products below are square only in the shorter side
        return _pinv_vjp(g.mT, x.mT, out.mT, rcond).mT
    left, right = g.mT @ (out @ out.mT), out.mT @ (out @ g.mT)
    part = left - x @ (out @ left) + right - right @ (out @ x) - out.mT @ (g @ out.mT)
    return part + _truncation_vjp(g, x, rcond) if rcond > _NEGLIGIBLE else part


def _truncation_vjp(g: Array, x: Array, rcond: float) -> Array:
    """Return what the singular values that are cut off, if not zero, add to the gradient."""
    u, s, vh = thin_svd(x)
    row, column, g = s[..., None, :], s[..., None], u.mT @ g.mT @ vh.mT
    low, high, cutoff = np.minimum(row, column), np.maximum(row, column), rcond * row[..., :1]
    same_side = (low > cutoff) | (high <= cutoff)
    r = _ratio(low, high, same_side)
    return u @ _ratio(r * (g * r + g.mT), (high - low) * (high + low), same_side) @ vh


pinv = factorisation(
    "pinv",
    lambda x, rcond: np.linalg.pinv(x, rcond),
    lambda shape, rcond: (*shape[:-2], shape[-1], shape[-2]),
    _pinv_vjp,
)


def _expm(x: Array) -> Array:
    import scipy.linalg

    return scipy.linalg.expm(x)


def _expm_vjp(g: Array, x: Array) -> Array:
    """The derivative is a block of a larger exponential, whose norm a loss scale must not raise."""
    n, size = x.shape[-1], stop_gradient(abs(g).max((-2, -1), keepdims=True))
    size = np.where(size > 0, size, 1)
    return expm(np.block([[x.mT, g / size], [np.zeros_like(x), x.mT]]))[..., :n, n:] * size


expm: Primitive = factorisation("expm", _expm, square, _expm_vjp)
