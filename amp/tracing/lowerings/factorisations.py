"""Lower `np.linalg`'s factorisations, and the functions made of them, for real matrices."""

from typing import Any

import numpy as np

from amp.base.formats import Array
from amp.primitives import determinants, factorisations, spectra
from amp.primitives.checks import checked
from amp.primitives.factorisations import symmetric, unpacked
from amp.primitives.shapes import Shape
from amp.tracing.bind import bind
from amp.tracing.escapes import is_unknown
from amp.tracing.lowerings.dispatch import NoRule, array, lowers
from amp.tracing.lowerings.widening import in_float32
from amp.tracing.tracer import Tracer

# NumPy does not export its named tuples.
_Eigh, _Qr, _Slogdet, _Svd = (
    type(function(np.empty((0, 0))))
    for function in (np.linalg.eigh, np.linalg.qr, np.linalg.slogdet, np.linalg.svd)
)


def real_matrices(a: Any) -> Array:
    """Return `a` as an array of floats, if it is one that the rules cover."""
    a = array(a)
    if a.dtype.kind == "c" or not a.size:
        raise NoRule
    return a if a.dtype.kind not in "biu" else a * 1.0


def _factors(rows: Array, shapes: list[Shape]) -> list[Array]:
    return [factor.copy() for factor in unpacked(rows, shapes)]


def _reads_lower(uplo: str) -> bool:
    if uplo.upper() not in ("L", "U"):
        raise ValueError("UPLO argument must be 'L' or 'U'")
    return uplo.upper() == "L"


@lowers(np.linalg.cholesky)
def _cholesky(a: Array, *, upper: bool = False) -> Array:
    if upper:
        return _cholesky(a.mT).mT.copy()
    return bind(factorisations.cholesky, real_matrices(a))


@lowers(np.linalg.det)
def _det(a: Array) -> Array:
    return bind(determinants.det, real_matrices(a))


@lowers(np.linalg.slogdet)
def _slogdet(a: Array) -> Any:
    return _Slogdet(*(x.copy() for x in bind(determinants.slogdet, real_matrices(a))))


@lowers(np.linalg.qr)
def _qr(a: Array, mode: str = "reduced") -> Any:
    if mode == "r":
        return _qr(a).R
    if mode not in ("reduced", "complete"):
        raise NoRule
    rows = bind(factorisations.qr, real_matrices(a), mode=mode)
    return _Qr(*_factors(rows, factorisations.qr_factors(a.shape, mode)))


@lowers(np.linalg.eigh)
def _eigh(a: Array, UPLO: str = "L") -> Any:
    rows = bind(spectra.eigh, real_matrices(a), lower=_reads_lower(UPLO))
    return _Eigh(*_factors(rows, spectra.eigh_factors(a.shape)))


@lowers(np.linalg.eigvalsh)
def _eigvalsh(a: Array, UPLO: str = "L") -> Array:
    return bind(spectra.eigvalsh, real_matrices(a), lower=_reads_lower(UPLO))


@lowers(np.linalg.svd)
def _svd(
    a: Array, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> Any:
    a, full = real_matrices(a), bool(full_matrices)
    if not compute_uv:
        return _svdvals(symmetric(a) if hermitian else a)
    if hermitian:  # NumPy then takes the vectors from `eigh`, with other signs
        raise NoRule
    return _Svd(*_factors(bind(spectra.svd, a, full=full), spectra.svd_factors(a.shape, full)))


@lowers(np.linalg.svdvals)
def _svdvals(x: Array) -> Array:
    return bind(spectra.svdvals, real_matrices(x))


@lowers(np.linalg.pinv)
def _pinv(a: Array, rcond: Any = None, hermitian: bool = False, *, rtol: Any = ...) -> Array:
    a = real_matrices(a)
    if rtol is not ...:
        if rcond is not None:
            raise ValueError("`rtol` and `rcond` can't be both set.")
        rcond = _rounding_noise(a) if rtol is None else rtol
    if type(rcond) is Tracer or np.ndim(rcond):
        raise NoRule
    cutoff = 1e-15 if rcond is None else float(rcond)
    return bind(spectra.pinv, symmetric(a) if hermitian else a, rcond=cutoff)


@lowers(np.linalg.lstsq)
@in_float32
def _lstsq(a: Any, b: Any, rcond: Any = None) -> tuple[Array, ...]:
    a, b = real_matrices(a), real_matrices(b)
    if a.ndim != 2 or b.ndim not in (1, 2) or len(a) != len(b):
        raise np.linalg.LinAlgError(f"Incompatible dimensions {a.shape} and {b.shape}")
    if type(rcond) is Tracer:
        raise NoRule
    (m, n), epsilon = a.shape, 2.0**-52
    # LAPACK takes a cutoff outside (0, 1) to mean the unit roundoff.
    cutoff = epsilon * max(m, n) if rcond is None else rcond if 0 < rcond < 1 else epsilon / 2
    a = a.astype(b.dtype) if b.dtype.itemsize > a.dtype.itemsize else a
    x, s = np.linalg.pinv(a, cutoff) @ b, np.linalg.svdvals(a)
    rank = (s > cutoff * s[0]).sum().astype(np.int32)
    residuals = np.square(b - a @ x).reshape(m, -1).sum(0)
    if m > n and type(rank) is Tracer and is_unknown(rank):
        problem = "lstsq has no residuals for a rank-deficient matrix, but compiled code uses them"
        remedy = "Compute them from the solution, as `((b - a @ x) ** 2).sum(0)`."
        residuals = checked(residuals, rank < n, problem=problem, remedy=remedy, fatal=True)
    elif m <= n or rank < n:
        residuals = residuals[:0]
    return x, residuals, rank, s


@lowers(np.linalg.matrix_rank)
def _matrix_rank(A: Any, tol: Any = None, hermitian: bool = False, *, rtol: Any = None) -> Array:
    A = real_matrices(A)
    if A.ndim < 2 or not (tol is None or rtol is None):
        raise NoRule
    s = np.linalg.svd(A, compute_uv=False, hermitian=hermitian)
    if tol is None:
        tol = s[..., 0] * (_rounding_noise(A) if rtol is None else rtol)
    return (s > array(tol)[..., None]).sum(-1)


@lowers(np.linalg.cond)
def _cond(x: Array, p: Any = None) -> Array:
    if p not in (None, 2, -2):
        raise NoRule
    s = _svdvals(x)
    ratio = s[..., -1] / s[..., 0] if p == -2 else s[..., 0] / s[..., -1]
    return np.where(s[..., 0] == 0, np.inf, ratio)[()]


def _rounding_noise(a: Array) -> float:
    """Return the size, relative to the largest, of a singular value that rounding can explain."""
    return max(a.shape[-2:]) * float(np.finfo(np.promote_types(a.dtype, np.float32)).eps)
