"""Lower `scipy.linalg`, and products with a sparse matrix.

SciPy may use an operand as scratch if `overwrite_*` allows it, and these never do. They ignore
`check_finite`, since overflow is routine under a loss scaler.
"""

import itertools
from typing import Any

import numpy as np

from amp.base.devices import on_device
from amp.base.formats import Array
from amp.primitives.factorisations import solve_triangular, symmetric
from amp.primitives.sparse import sparse_matmul
from amp.primitives.spectra import expm
from amp.tracing.bind import bind
from amp.tracing.lowerings.dispatch import NoRule, array, lowers
from amp.tracing.lowerings.factorisations import real_matrices
from amp.tracing.lowerings.widening import as_double
from amp.tracing.tracer import term_of


def _square(a: Any) -> Array:
    a = real_matrices(a)
    if a.ndim < 2:
        raise NoRule
    return a


@lowers("scipy.linalg.solve_triangular")
def _solve_triangular(
    a: Any,
    b: Any,
    trans: Any = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Array:
    a, b = _square(a), real_matrices(b)
    if trans not in (0, 1, 2, "N", "T", "C") or not b.ndim:
        raise NoRule
    if trans not in (0, "N"):
        a, lower = a.mT, not lower
    if unit_diagonal:
        a = np.where(np.eye(a.shape[-1], dtype=bool), 1, a)
    x = bind(solve_triangular, a, b if b.ndim > 1 else b[:, None], lower=bool(lower))
    return x if b.ndim > 1 else x[..., 0]


@lowers("scipy.linalg.cholesky")
def _cholesky(
    a: Any, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> Array:
    return np.linalg.cholesky(np.atleast_2d(real_matrices(a)), upper=not lower)


@lowers("scipy.linalg.cho_factor")
def _cho_factor(
    a: Any, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> tuple[Array, bool]:
    if (a := np.atleast_2d(real_matrices(a))).ndim > 2:
        raise NoRule
    below = np.tri(len(a), dtype=bool)
    return np.where(below if lower else below.T, _cholesky(a, lower), a), lower


@lowers("scipy.linalg.cho_solve")
def _cho_solve(
    c_and_lower: Any, b: Any, overwrite_b: bool = False, check_finite: bool = True
) -> Array:
    c, lower = c_and_lower
    if np.ndim(lower):
        raise NoRule
    c, b = _square(c) if lower else _square(c).mT, array(b)
    y = _solve_triangular(c, b[:, None] if b.ndim == 1 else b, lower=True)
    x = _solve_triangular(c, y, "T", lower=True)
    return x[..., 0] if b.ndim == 1 else x


@lowers("scipy.linalg.solve")
def _solve(
    a: Any,
    b: Any,
    lower: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    assume_a: str | None = None,
    transposed: bool = False,
) -> Array:
    a, b = _square(a), real_matrices(b)
    if assume_a in ("pos", "positive definite"):
        return _cho_solve((_cholesky(a, lower), lower), b)
    if assume_a in ("sym", "symmetric", "her", "hermitian"):
        a = symmetric(a if lower else a.mT)
    elif assume_a not in (None, "gen", "general") or not b.ndim:
        raise NoRule
    return np.linalg.solve(a.mT if transposed else a, b)


@lowers("scipy.linalg.inv")
def _inv(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> Array:
    return np.linalg.inv(_square(a))


@lowers("scipy.linalg.det")
def _det(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> Array:
    return np.linalg.det(as_double(_square(a)))


@lowers("scipy.linalg.expm")
def _expm(A: Any) -> Array:
    if on_device(term_of(A := _square(A)).data):
        raise NoRule
    return bind(expm, A)


@lowers("scipy.linalg.block_diag")
def _block_diag(*arrs: Any) -> Array:
    blocks = [np.atleast_2d(array(x)) for x in arrs]
    if any(x.ndim > 2 for x in blocks):
        raise NoRule
    ends = list(itertools.accumulate(x.shape[1] for x in blocks))
    margins = [(end - x.shape[1], ends[-1] - end) for x, end in zip(blocks, ends, strict=True)]
    return np.vstack([np.pad(x, ((0, 0), m)) for x, m in zip(blocks, margins, strict=True)])


@lowers("scipy.linalg.toeplitz")
def _toeplitz(c: Any, r: Any = None) -> Array:
    c = array(c)
    r = c.conj() if r is None else array(r)
    if c.ndim != 1 or r.ndim != 1:
        raise NoRule
    diagonals = np.concatenate([c[::-1], r[1:]])
    return diagonals[np.arange(len(c))[::-1, None] + np.arange(len(r))]


@lowers("scipy.sparse.matmul")
def _sparse_matmul(a: Any, b: Any) -> Array:
    on_left = hasattr(a, "tocsr")
    matrix, dense = (a, array(b)) if on_left else (b, array(a).T)
    if matrix.ndim != 2 or dense.ndim not in (1, 2):
        raise NoRule
    of, transposed = matrix.shape, not on_left
    if matrix.format == "csc":  # its arrays are those of its transpose in CSR
        of, transposed = of[::-1], on_left
    elif matrix.format != "csr":
        matrix = matrix.tocsr()
    columns = dense if dense.ndim == 2 else dense[:, None]
    operands = matrix.data, columns, matrix.indices, matrix.indptr
    product = bind(sparse_matmul, *operands, of=of, transposed=transposed)
    return product[:, 0] if dense.ndim == 1 else product if on_left else product.T
