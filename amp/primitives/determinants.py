"""These ops are the determinant, its logarithm and its derivative."""

import numpy as np

from amp.base.formats import Array
from amp.primitives.declaration import Primitive
from amp.primitives.factorisations import factorisation, square
from amp.primitives.linalg import solve
from amp.primitives.reductions import product_of_others
from amp.primitives.spectra import thin_svd


def _slogdet_vjp(g: Array, x: Array) -> Array:
    return g[1][..., None, None] * solve(x.mT, np.eye(x.shape[-1], dtype=x.dtype))


# The first axis of the result holds the sign, and then the logarithm.
slogdet = factorisation(
    "slogdet",
    lambda x: np.stack([*np.linalg.slogdet(x)]),
    lambda shape: (2, *square(shape)[:-2]),
    _slogdet_vjp,
)


def _oriented_svd(x: Array) -> tuple[Array, Array, Array, Array]:
    """Return the SVD of `x`, and the determinant of U @ Vh, which is 1 or -1."""
    u, s, vh = thin_svd(x)
    return u, s, vh, np.sign(det(u @ vh))[..., None, None]


def _cofactors(x: Array) -> Array:
    """Return det(x) * inv(x).T, which a singular matrix has too."""
    wide = x.astype(np.promote_types(x.dtype, np.float64))
    determinant = np.linalg.det(wide)
    if (determinant != 0).all():
        result = determinant[..., None, None] * np.linalg.inv(wide).mT
    else:
        u, s, vh, sign = _oriented_svd(wide)
        result = sign * (u * product_of_others(s)[..., None, :] @ vh)
    return result.astype(np.result_type(x, 1.0))


def _cofactors_vjp(g: Array, x: Array) -> Array:
    """In the basis of the SVD, entry (i, j) has the product of all the other singular values."""
    (u, s, vh, sign), diagonal = _oriented_svd(x), np.eye(x.shape[-1], dtype=bool)
    others = np.where(diagonal, 0, product_of_others(np.where(diagonal, 1, s[..., None, :])))
    g = u.mT @ g @ vh.mT
    inner = np.where(diagonal, others @ g.diagonal(0, -2, -1)[..., None], -others * g.mT)
    return sign * (u @ inner @ vh)


cofactors = factorisation("cofactors", _cofactors, square, _cofactors_vjp)
det: Primitive = factorisation(
    "det",
    np.linalg.det,
    lambda shape: square(shape)[:-2],
    lambda g, x: g[..., None, None] * cofactors(x),
)
