"""Singular matrices, repeated values, ties, infinities and bad input."""

import itertools

import numpy as np
import pytest

import amp
from tests.numerics import check_gradients

pytestmark = pytest.mark.usefixtures("reference_backend")
la = np.linalg
RNG = np.random.default_rng(0)
ROTATION = la.qr(RNG.standard_normal((4, 4))).Q
REPEATED = [np.eye(4), ROTATION * [1, 1, 3, 3] @ ROTATION.T]
RANK_TWO = RNG.standard_normal((5, 2)) @ RNG.standard_normal((2, 3))
both_ways = pytest.mark.parametrize("run", [lambda f: f, amp.compile], ids=["eager", "compiled"])


@pytest.mark.parametrize("diagonal", [[2.0, 3, 0], [2.0, 0, 0], [0.0, 0, 0], [0.0], [0.0, -1]])
def test_a_singular_determinant_has_two_derivatives(diagonal):
    singular = np.roll(np.diag(diagonal), 1, 0)
    check_gradients(la.det, np.stack([singular, np.eye(len(diagonal))]), order=2)


def test_so_has_one_that_only_rounding_keeps_from_zero():
    check_gradients(la.det, np.arange(9.0).reshape(3, 3) / 7, order=2)


@pytest.mark.parametrize("a", REPEATED)
@pytest.mark.parametrize(
    "function",
    [
        lambda a: np.log(la.eigh(a).eigenvalues).sum(),
        lambda a: np.log(la.eigvalsh(a)).sum(),
        lambda a: np.log(la.svd(a).S).sum(),
        lambda a: la.norm(a, "nuc"),
        lambda a: np.matmul(*la.svd(a)[::2]),
        la.pinv,
        lambda a: la.pinv(a, 0.5),
        lambda a: la.lstsq(a, np.arange(4.0))[0],
    ],
)
def test_repeated_values_do_not_disturb_an_invariant(function, a):
    check_gradients(function, a)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_projector_onto_a_repeated_eigenvalues_space_has_a_gradient(dtype):
    def projected(a):
        top = la.eigh(a).eigenvectors[:, 2:]
        return (top @ top.T * np.arange(16).reshape(4, 4) ** 2).sum() / 100

    check_gradients(projected, REPEATED[1])
    gradient = amp.grad(projected)
    np.testing.assert_allclose(gradient(REPEATED[1].astype(dtype)), gradient(REPEATED[1]), 0, 1e-5)


@both_ways
def test_a_gradient_that_a_repeated_value_leaves_open_warns(run):
    def root(a):
        w, v = la.eigh(a)
        return (v * np.sqrt(w) @ v.T).sum()

    gradient = run(amp.grad(root))
    gradient(np.diag([1.0, 2, 3]))
    with pytest.warns(RuntimeWarning, match="(?s)test_degenerate.py.*repeated eigenvalue"):
        assert np.isfinite(gradient(np.eye(3))).all()


@pytest.mark.parametrize("basis", [lambda a: la.svd(a).U, lambda a: la.qr(a, "complete").Q])
def test_a_completed_basis_has_a_gradient_only_as_a_space(basis):
    a = RNG.standard_normal((5, 2))
    check_gradients(lambda a: basis(a)[:, :2], a, order=2)
    check_gradients(lambda a: (rest := basis(a)[:, 2:]) @ rest.T, a)
    with pytest.warns(RuntimeWarning, match="arbitrary vectors"):
        amp.grad(lambda a: basis(a)[:, 3].sum())(a)


@pytest.mark.parametrize("solver", [la.pinv, lambda a: la.lstsq(a, np.arange(5.0))[0]])
def test_a_rank_deficient_solution_has_the_gradient_at_constant_rank(solver):
    left, right = RNG.integers(-3, 4, (5, 2)) * 1.0, RNG.integers(-3, 4, (2, 3)) * 1.0
    check_gradients(lambda left, right: solver(left @ right), left, right)


@both_ways
@pytest.mark.filterwarnings("ignore:no op in")
def test_autocast_does_not_round_a_float64_matrix_to_full_rank(run):
    solve = run(amp.autocast("float16")(lambda a, b: (la.pinv(a), la.lstsq(a, b)[::2])))
    inverse, (x, rank) = solve(RANK_TWO, np.arange(5.0))
    assert (inverse.dtype, x.dtype, rank) == (np.float32, np.float32, 2)
    np.testing.assert_allclose(inverse, la.pinv(RANK_TWO), 1e-6)
    np.testing.assert_allclose(x, la.lstsq(RANK_TWO, np.arange(5.0))[0], 1e-5)


def test_residuals_are_empty_at_deficient_rank_and_compiled_code_says_so():
    def residuals(a):
        return la.lstsq(a, np.arange(5.0))[1]

    assert amp.autocast(enabled=False)(residuals)(RANK_TWO).shape == (0,)
    with pytest.raises(ValueError, match="no residuals for a rank-deficient matrix"):
        amp.compile(residuals)(RANK_TWO)


def test_a_compiled_factorisation_fails_on_the_data_and_not_on_placeholders():
    gradient = amp.compile(amp.grad(lambda a: np.log(la.cholesky(a).diagonal()).sum()))
    np.testing.assert_allclose(gradient(4 * np.eye(2)), np.eye(2) / 8)
    with pytest.raises(la.LinAlgError, match="not positive definite"):
        gradient(-np.eye(2))


@both_ways
@pytest.mark.parametrize("function", [la.cholesky, la.det, la.slogdet, la.eigh, la.eigvalsh])
@pytest.mark.parametrize("shape", [(3,), (2, 3)])
def test_a_matrix_that_is_not_square_gets_numpys_error(run, function, shape):
    with pytest.raises(la.LinAlgError):
        run(amp.autocast(enabled=False)(function))(np.ones(shape))


def test_a_large_triangle_is_solved_in_blocks():
    a = RNG.standard_normal((150, 150)) / 30 + 4 * np.eye(150)
    check_gradients(la.cholesky, a, order=2)


def test_complex_matrices_still_factorise_without_a_gradient():
    a = np.array([[2, 1j], [-1j, 3]])
    np.testing.assert_allclose(amp.autocast(enabled=False)(la.eigvalsh)(a), la.eigvalsh(a))
    with pytest.raises(amp.TracingError, match="no rule for eigvalsh with these arguments"):
        amp.grad(lambda a: la.eigvalsh(a).sum())(a)


@pytest.mark.parametrize(("ufunc", "extreme"), [(np.maximum, np.max), (np.minimum, np.min)])
def test_ties_in_a_running_extremum_share_as_they_do_in_a_reduction(ufunc, extreme):
    x, weights = np.array([1.0, 1, 0, 2, 0, 2, 2, -np.inf]), np.arange(1.0, 9)
    expected = amp.grad(lambda x: sum(extreme(x[: i + 1]) * w for i, w in enumerate(weights)))(x)
    np.testing.assert_allclose(amp.grad(lambda x: ufunc.accumulate(x) @ weights)(x), expected)


@pytest.mark.parametrize(
    "total",
    [
        lambda x: np.logaddexp.accumulate(x)[-1],
        lambda x: np.logaddexp.reduce(np.logaddexp.reduce(x.reshape(3, 2), 1)),
        lambda x: np.logaddexp.reduce(np.logaddexp(x[::2], x[1::2])),
    ],
)
def test_impossible_log_probabilities_get_no_gradient(total):
    x = np.array([-np.inf, -np.inf, -2000, -np.inf, 1000, 1000 + np.log(3)])
    np.testing.assert_allclose(amp.grad(total)(x), [0, 0, 0, 0, 0.25, 0.75])


@pytest.mark.parametrize("ufunc", [np.maximum, np.logaddexp])
def test_a_long_scan_has_a_gradient(ufunc):
    check_gradients(ufunc.accumulate, RNG.standard_normal((600, 2)).cumsum(0), order=2)


def test_interpolation_at_knots_steps_and_infinities():
    x = np.array([-np.inf, -1, 0, 0.5, 1, 1.5, 2, 2.5, 3, 4, np.inf, np.nan])
    xp = np.array([0.0, 1, 1, 2, 3])
    for fp in ([1.0, 2, 5, 3, 4], [-np.inf, 2, 5, np.inf, 4]):
        for ends in ((), (8, 9)):
            actual = amp.autocast(enabled=False)(np.interp)(x, xp, np.array(fp), *ends)
            np.testing.assert_allclose(actual, np.interp(x, xp, fp, *ends))


@pytest.mark.parametrize("function", [np.convolve, np.correlate])
def test_every_mode_is_centred_as_in_numpy(function):
    for n, k, mode in itertools.product(range(1, 6), range(1, 6), ["full", "same", "valid"]):
        a, v = RNG.integers(-9, 9, n), RNG.integers(-9, 9, k)
        actual = amp.autocast(enabled=False)(function)(a, v, mode)
        np.testing.assert_array_equal(actual, function(a, v, mode), strict=True)


def test_a_quantile_of_a_row_with_nan_is_nan():
    a = np.array([[1, np.nan, 3], [4, 5, 6]])
    actual = amp.compile(lambda a: np.quantile(a, [0, 0.25], 1))(a)
    np.testing.assert_array_equal(actual, [[np.nan, 4], [np.nan, 4.5]])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda v: np.quantile(v, v), r"range \[0, 1\]"),
        (lambda v: np.cov(v, aweights=1 - v), "aweights cannot be negative"),
        (lambda v: np.bincount(v.astype(int), v, 2), "minlength"),
        (lambda v: np.digitize(v, np.append(v, 1)), "monotonically"),
    ],
)
def test_compiled_code_checks_the_values_that_numpy_checks(function, message):
    compiled = amp.compile(function)
    compiled(np.array([0.25, 0.5]))
    with pytest.raises(ValueError, match=message):
        compiled(np.array([0.25, 2]))
