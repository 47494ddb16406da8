"""Linear algebra, statistics, signals and SciPy, against the libraries and finite differences."""

import numpy as np
import pytest
import scipy.linalg
import scipy.signal
import scipy.sparse
import scipy.special
import scipy.stats

import amp
from amp.base import trees
from amp.base.devices import to_host
from tests.numerics import check_gradients
from tests.tracing.test_lowerings import expressions

# x is 2x3x4, m is 3x4, s is 3x3 and v has length 4. Either triangle of p, which is 2x3x3 and not
# symmetric, makes a positive definite matrix. K is a constant, sorted vector of length 4.
NUMPY = """
la.cholesky(p); la.cholesky(p[0], upper=True); la.det(s); la.det(p); la.slogdet(s); la.slogdet(-p)
la.eigh(s); la.eigh(p, "U"); la.eigvalsh(p); la.eigvalsh(s, UPLO="U"); la.svd(s); la.svd(x)
la.svd(m.T); la.svd(x.mT, full_matrices=False); la.svd(m, False); la.svd(x, compute_uv=False)
la.svdvals(m.T); la.svd(s, compute_uv=False, hermitian=True); la.qr(s); la.qr(x); la.qr(x.mT)
la.qr(m.T, "complete"); la.qr(m.T, mode="r"); la.pinv(x); la.pinv(m.T, rtol=None); la.pinv(m, 0.5)
la.pinv(s, hermitian=True); la.lstsq(m.T, v); la.lstsq(m, s, rcond=None); la.lstsq(s, m, -1)
la.lstsq(m.T, x[0].T); la.lstsq(np.vander(K, 2), v); la.lstsq(m.T, K); la.cond(p); la.cond(m, -2)
la.norm(m, 2); la.norm(x, "nuc", (2, 0), True); la.matrix_norm(x, ord=-2); la.norm(v, 0) * v
la.matrix_rank(x) * v[0]; la.cross(s, p); la.outer(v, v); la.trace(p); la.diagonal(x, offset=1)
la.vecdot(x, v); la.tensordot(x, m); np.matvec(x, v); np.vecmat(s[0], x)
np.convolve(v, s[0]); np.convolve(v[:2], x.ravel(), "same"); np.convolve(m.ravel(), K, "valid")
np.convolve([1, 2, 1], v, "same"); np.correlate(m.ravel(), v); np.correlate(v, m.ravel(), "same")
np.correlate(v, s[0], "full"); np.correlate(m.ravel(), v, "same"); abs(np.correlate(v, v + 1j))
np.interp(x, K, v); np.interp(m, np.sort(v), v * v); np.interp(0.3, K, v); np.interp(m, [0], v[:1])
np.interp(x, np.sort(v), K, s[0, 0], 7); np.interp(m, v, K, period=2.5); np.interp(K / 2, K, v)
np.cov(m); np.cov(v); np.cov(m, v, bias=True); np.cov(m, s, rowvar=False); np.cov(m, ddof=2)
np.cov(m, aweights=v * v); np.cov(m, fweights=[1, 2, 3, 1], aweights=K + 2); np.corrcoef(m)
np.corrcoef(v, K); np.cross(s, s[0]); np.cross(x, m, axis=-2); np.cross([0, 0, 1], p, axisc=0)
np.quantile(x, 0.3); np.quantile(x, [0, 0.4, 1], 1)
np.percentile(x, [[10, 75]], (0, 2), keepdims=True); np.percentile(m, [5, 50], 0, method="lower")
np.quantile(m, 0.6, 1, method="nearest"); np.percentile(x, 40, method="median_unbiased")
np.quantile(m, 1 / (2 + v * v), 1); np.quantile(v, 0.5, method="midpoint"); np.quantile(v, 1)
np.maximum.accumulate(x); np.minimum.accumulate(x, -1); np.logaddexp.accumulate(x, axis=1)
np.gradient(v); np.gradient(m, 0.5); np.gradient(x, K, axis=-1, edge_order=2); np.gradient(K, v[0])
np.gradient(m, 2, np.sort(v), edge_order=2); np.trapezoid(x, dx=0.1); np.trapezoid(m, v)
np.polyval(v, m); np.polyval([1, -2, 3], x); np.polyval(m, K); np.vander(v); np.vander(v, 2, True)
np.linspace(v[0], 2, 5); np.linspace(v, m, 3, False, True, axis=-1); np.sinc(x); np.sinc(v / 50)
np.diff(x, prepend=0); np.diff(m, 2, 0, v[None], v[0]); np.ediff1d(m); np.unwrap(4 * x)
np.insert(v, 0, 1); np.insert(m, 1, v, 0); np.insert(m, [0, 4], 2.5, 1); np.insert(K, [1, 1], v[:2])
np.block([[s, m], [np.ones(3), v]]); np.block([v, 1, v[0]]); np.resize(m, (5, 3)); np.diagflat(s, 1)
np.apply_along_axis(lambda r: r @ r, 1, x); np.apply_along_axis(np.outer, 1, x, v)
np.nanmax(np.where(x > 1, np.nan, x), (0, 1)); np.nanmin(m); np.real_if_close(v)
np.nanstd(np.where(x > 1, np.nan, x), (0, 2), ddof=1); np.nanvar(m, 1, keepdims=True)
np.bincount([0, 2, 2, 5], v); np.bincount(m.argmax(0), v, 5); np.searchsorted(K, x) * v
np.searchsorted(np.sort(v), 0, "right") * v; np.digitize(m, K[::-1], True) * v
np.isneginf(np.where(m > 0, np.inf, -np.inf)) * v; np.isposinf(np.where(m > 0, np.inf, m)) * v
np.count_nonzero(x > 0, 1) * v; np.isclose(m, v, atol=1) * v; np.diff(x > 0) * s
"""
SCIPY = """
sp.logsumexp(x); sp.logsumexp(x, (0, 2), keepdims=True); sp.logsumexp([v, 2 * v], axis=0)
sp.logsumexp(x, -1, v * v); sp.logsumexp(m, 1, b=v, return_sign=True); sp.logsumexp(K, b=m * m)
sp.softmax(x); sp.softmax(x, axis=-1); sp.log_softmax(x, 1); sp.softplus(x); sp.log_ndtr(3 * x)
sl.solve_triangular(p[0], m); sl.solve_triangular(p[0], s[0], lower=True, trans="T")
sl.solve_triangular(s, m, unit_diagonal=True); sl.solve_triangular(np.tri(4), v, 0, True)
sl.cholesky(p[0]); sl.cholesky(p[0], lower=True); sl.cho_solve(sl.cho_factor(p[0]), m)
sl.cho_solve(sl.cho_factor(p[1], True), s[0]); sl.solve(p[0], m); sl.inv(p[0]); sl.det(s)
sl.solve(p[0], s[0], assume_a="pos"); sl.solve(p[0], m, lower=True, assume_a="sym")
sl.expm(s); sl.block_diag(m, np.eye(2), v); sl.toeplitz(v); sl.toeplitz(K, s[0])
sg.convolve2d(m, s); sg.convolve2d(m, x[:, 0], "same"); sg.convolve2d(s[:2, :2], m, "valid")
sg.convolve2d(m, s[:2], "same", "wrap"); sg.convolve2d(m, s, fillvalue=2); sg.correlate2d(m, s)
sg.correlate2d(m, x[:, 0], "same"); sg.correlate2d(s[:2, :2], m, "same")
sg.correlate2d(s, m, "valid"); sg.convolve(v, K, method="fft"); sg.fftconvolve(v, s[0], "valid")
sg.correlate2d(m, s[:2, :2], mode="same", boundary="symm"); sg.convolve(v[:2], m.ravel(), "same")
sg.correlate(x, p[:, :2], "valid"); sg.correlate(m, s[:2, :2], "same")
sg.fftconvolve(m, s, "same"); sg.fftconvolve(x, v[None, None], axes=-1)
st.norm.pdf(x); st.norm.logpdf(x, v, 1 + m * m); st.norm.cdf(K, loc=m, scale=2); st.norm.sf(x, 1)
st.norm.logcdf(x, v); st.norm.logsf(v[0]); st.norm.ppf(1 / (2 + m * m), v, 3)
st.multivariate_normal.logpdf(x.mT, s[0], p[0]); st.multivariate_normal.pdf(s[0], cov=p[1])
st.multivariate_normal.logpdf(m, K, 1 + v * v); st.multivariate_normal.logpdf(v, 0.5, 2)
A @ m.T; A @ v; s @ A; s[0] @ A.tocsc(); A.T @ m; A.tocoo() @ x[0].T
"""
K = np.array([-1, -0.25, 0.5, 1.5])
A = scipy.sparse.csr_array(np.array([[0, 2, 0, 1], [0, 0, 0, 0], [3, 0, -1, 0]], np.float32))
NAMES = {"np": np, "la": np.linalg, "K": K, "A": A}
NAMES |= {"sl": scipy.linalg, "sg": scipy.signal, "sp": scipy.special, "st": scipy.stats}
EVERY = expressions(NUMPY) + expressions(SCIPY)
ONLY_ON_THE_HOST = ("sl.expm(s)", "A.tocoo() @ x[0].T")  # SciPy refuses the CuPy array
ALL_ARGUMENTS = (0, 1, 2, 3, 4)


def function_of(expression):
    return eval(f"lambda x, m, s, v, p: {expression}", dict(NAMES))


def arguments(dtype):
    rng = np.random.default_rng(3)
    *arrays, p = map(rng.standard_normal, [(2, 3, 4), (3, 4), (3, 3), 4, (2, 3, 3)])
    return [x.astype(dtype) for x in (*arrays, p / 2 + np.diag([3, 4, 5]))]


def leaves(result):
    return trees.flatten(result)[0]


def differentiated(expression, wrap=lambda f: f):
    """Return a function that gives the gradients of a weighted sum of the results, and those."""
    function = function_of(expression)

    def total(*args):
        args[2] @ args[2]  # autocast warns if no op runs in 16 bits
        outputs = leaves(function(*args))
        weights = [np.cos(np.arange(x.size)).reshape(x.shape) for x in outputs]
        return sum((x * w).sum() for x, w in zip(outputs, weights, strict=True)), outputs

    return amp.grad(wrap(total), ALL_ARGUMENTS, True)


def assert_close(actual, expected, tolerance):
    for got, wanted in zip(leaves(actual), leaves(expected), strict=True):
        scale = max(np.abs(wanted).max(initial=0), 1)
        np.testing.assert_allclose(np.float64(got), wanted, rtol=0, atol=tolerance * scale)


@pytest.mark.parametrize("expression", EVERY)
def test_the_result_is_the_librarys_and_the_gradient_is_its_slope(expression, reference_backend):
    function = function_of(expression)
    for dtype in (np.float64, np.float32):
        expected = function(*arguments(dtype))
        actual = amp.autocast(enabled=False)(function)(*arguments(dtype))
        assert type(actual) is type(expected)
        for got, wanted in zip(leaves(actual), leaves(expected), strict=True):
            assert type(got) is type(wanted)
            tolerance = 100 * np.finfo(dtype).eps
            np.testing.assert_allclose(got, wanted, tolerance, tolerance, strict=True)
    check_gradients(function, *arguments(np.float64))


@pytest.mark.parametrize("expression", EVERY)
def test_it_compiles_under_autocast(expression, reference_backend):
    args = [x.astype(np.float32) for x in arguments(np.float16)]
    run = amp.compile(differentiated(expression, amp.autocast("float16")))
    assert_close(run(*args), differentiated(expression)(*args), 4e-3)


@pytest.mark.slow
@pytest.mark.parametrize("expression", EVERY)
def test_second_derivatives_match_finite_differences(expression):
    check_gradients(function_of(expression), *arguments(np.float64), order=2)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 4e-3), ("bfloat16", 3e-2)])
@pytest.mark.parametrize("expression", EVERY)
def test_16_bit_operands_work_eagerly_and_in_generated_kernels(expression, dtype, tolerance):
    narrow = arguments(dtype)
    expected = differentiated(expression)(*(x.astype(np.float32) for x in narrow))
    run = differentiated(expression, amp.autocast(dtype))
    assert_close(run(*narrow), expected, tolerance)
    assert_close(amp.compile(run)(*narrow), expected, tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("expression", EVERY)
def test_it_can_be_audited(expression):
    report = amp.audit(function_of(expression), *arguments(np.float32))
    assert report.passed
    assert not [note for note in report.notes if "leaves the trace" in note]


@pytest.mark.slow
@pytest.mark.parametrize("expression", [e for e in EVERY if e not in ONLY_ON_THE_HOST])
def test_cupy_gives_the_same(cp, expression):
    run, args = differentiated(expression), arguments(np.float32)
    assert_close([*map(to_host, leaves(run(*map(cp.asarray, args))))], run(*args), 2e-5)
