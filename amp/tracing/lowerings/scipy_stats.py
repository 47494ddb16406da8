"""Lower the normal distributions of `scipy.stats`, and `scipy.special`'s softmax family."""

import functools
import math
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from amp.base.formats import Array
from amp.primitives import normalisation
from amp.primitives.factorisations import solve_triangular
from amp.primitives.movement import stop_gradient
from amp.primitives.special import SCIPY
from amp.tracing.bind import bind
from amp.tracing.lowerings.dispatch import NoRule, array, holds_tracer, lowers
from amp.tracing.lowerings.reductions import axes, reduce
from amp.tracing.lowerings.widening import as_double, in_float32

_LOG_ROOT_TAU = math.log(math.tau) / 2
_SAFE_EXPONENT = 80


def _real(x: Any) -> Array:
    x = array(x)
    if x.dtype.kind == "c" or not x.size:
        raise NoRule
    return x


@lowers("scipy.special.softmax")
def _softmax(x: Any, axis: Any = None) -> Array:
    x = _real(x)
    return bind(normalisation.softmax, x, axis=axes(axis, x.ndim))


@lowers("scipy.special.log_softmax")
def _log_softmax(x: Any, axis: Any = None) -> Array:
    x = _real(x)
    return bind(normalisation.log_softmax, x, axis=axes(axis, x.ndim))


@lowers("scipy.special.logsumexp")
def _logsumexp(
    a: Any, axis: Any = None, b: Any = None, keepdims: bool = False, return_sign: bool = False
) -> Any:
    a = np.atleast_1d(_real(a))
    if b is None and not return_sign:
        return reduce(normalisation.logsumexp, a, axis, keepdims=keepdims)
    b = 1.0 if b is None else b if isinstance(b, int | float) else _real(b)
    log, sign = _weighted_logsumexp(a, b, axis, keepdims)
    return (log, sign) if return_sign else np.where(sign < 0, np.nan, log)[()]


@in_float32
def _weighted_logsumexp(a: Array, b: Array, axis: Any, keepdims: bool) -> tuple[Array, Array]:
    top = stop_gradient(np.where(b != 0, a, -np.inf).max(axis, keepdims=True))
    top = np.where(np.isfinite(top), top, 0)
    shifted = a - top
    # A weight of zero hides any term, and still has a gradient if that term is in range.
    shifted = np.where((b != 0) | (shifted < _SAFE_EXPONENT), shifted, -np.inf)
    total = (b * np.exp(shifted)).sum(axis, keepdims=keepdims)
    log = np.where(total == 0, -np.inf, np.log(abs(total) + (total == 0)))
    return log + top.reshape(total.shape), np.sign(total)


@lowers("scipy.special.softplus")
def _softplus(x: Any) -> Array:
    return np.logaddexp(0, array(x))


def _as_ufunc(name: str, *operands: Any) -> Array:
    if len(operands) != len(SCIPY[name].operands):
        raise NoRule
    return bind(SCIPY[name], *(x if isinstance(x, int | float) else _real(x) for x in operands))


# With this switch, SciPy wraps its ufuncs in functions that convert their arguments first.
if os.environ.get("SCIPY_ARRAY_API"):
    for _name, _listed in {**{name: name for name in SCIPY}, "digamma": "psi"}.items():
        lowers(f"scipy.special.{_name}")(functools.partial(_as_ufunc, _listed))


def _normal(name: str, formula: Callable[[Array, Array], Array]) -> None:
    """Register a method of `norm`, as a formula of the standardised value and the scale."""

    @lowers(f"scipy.stats.norm.{name}")
    @in_float32
    def lowering(x: Any, loc: Any = 0, scale: Any = 1) -> Array:
        scale = _scale(scale)
        return formula((as_double(_real(x)) - _real(loc)) / scale, scale)


def _scale(scale: Any) -> Array:
    """SciPy answers NaN for a scale that is not positive."""
    scale = as_double(_real(scale))
    return np.where(scale > 0, scale, np.nan)[()]


_normal("pdf", lambda z, scale: np.exp(-0.5 * np.square(z) - _LOG_ROOT_TAU) / scale)
_normal("logpdf", lambda z, scale: -0.5 * np.square(z) - (np.log(scale) + _LOG_ROOT_TAU))
_normal("cdf", lambda z, scale: SCIPY["ndtr"](z))
_normal("sf", lambda z, scale: SCIPY["ndtr"](-z))
_normal("logcdf", lambda z, scale: SCIPY["log_ndtr"](z))
_normal("logsf", lambda z, scale: SCIPY["log_ndtr"](-z))


@lowers("scipy.stats.norm.ppf")
@in_float32
def _ppf(q: Any, loc: Any = 0, scale: Any = 1) -> Array:
    return SCIPY["ndtri"](as_double(_real(q))) * _scale(scale) + _real(loc)


@lowers("scipy.stats.multivariate_normal.logpdf")
@in_float32
def _multivariate_logpdf(
    x: Any, mean: Any = None, cov: Any = 1, allow_singular: bool = False
) -> Array:
    if allow_singular or not (holds_tracer(cov) or np.asarray(cov).dtype.kind in "iuf"):
        raise NoRule
    x, cov = as_double(_real(x)), as_double(_real(cov))
    n = _real(mean).size if mean is not None else len(cov) if cov.ndim == 2 else 1
    mean = np.zeros(n) if mean is None else array(mean).reshape(-1) if n == 1 else array(mean)
    if mean.shape != (n,) or cov.shape not in ((), (n,), (n, n)):
        raise NoRule
    if x.ndim < 2:
        x = x.reshape((-1, 1) if n == 1 else (1, -1))
    root, centred = np.linalg.cholesky(cov if cov.ndim == 2 else cov * np.eye(n)), x - mean
    white = solve_triangular(root, centred.reshape(-1, n).T, lower=True)
    normaliser = np.log(root.diagonal()).sum() + n * _LOG_ROOT_TAU
    return (-0.5 * np.square(white).sum(0) - normaliser).reshape(centred.shape[:-1]).squeeze()[()]


@lowers("scipy.stats.multivariate_normal.pdf")
def _multivariate_pdf(
    x: Any, mean: Any = None, cov: Any = 1, allow_singular: bool = False
) -> Array:
    return np.exp(_multivariate_logpdf(x, mean, cov, allow_singular))
