"""What the table of spellings cannot show of SciPy: sparse matrices, masks and its switch."""

import itertools
import os
import subprocess
import sys

import numpy as np
import pytest
import scipy.signal
import scipy.sparse
import scipy.special
import scipy.stats

import amp
from tests.numerics import check_gradients

pytestmark = pytest.mark.usefixtures("reference_backend")
RNG = np.random.default_rng(0)
DENSE = np.array([[0, 2.0, 0], [1, 0, 3]])
both_ways = pytest.mark.parametrize("run", [lambda f: f, amp.compile], ids=["eager", "compiled"])


@both_ways
def test_a_sparse_matrix_is_never_made_dense(run):
    n = 300_000  # 360 GB if it were
    shift = scipy.sparse.eye_array(n, k=1, dtype=np.float32)
    gradient = run(amp.grad(lambda x: (shift @ x) @ np.arange(n)))(np.ones(n))
    np.testing.assert_array_equal(gradient, np.maximum(np.arange(n) - 1, 0))


@both_ways
@pytest.mark.parametrize("kind", ["csr_matrix", "csc_array", "coo_matrix", "lil_array"])
def test_a_sparse_argument_is_read_at_every_call(run, kind):
    gradient = run(amp.grad(lambda w, a: (a @ w).sum() + (w @ a.T).sum()))
    for dense in (DENSE, 2 * DENSE, DENSE[:, ::-1], np.ones((4, 3))):
        actual = gradient(np.ones(3), getattr(scipy.sparse, kind)(dense))
        np.testing.assert_allclose(actual, 2 * dense.sum(0))


def test_a_compiled_function_knows_a_sparse_argument_by_its_entries():
    product, first = amp.compile(lambda a, w: a @ w), scipy.sparse.csr_array(DENSE)
    product(first, np.ones(3))
    first.data *= 2
    np.testing.assert_array_equal(product(scipy.sparse.csr_array(DENSE), np.ones(3)), [2, 4])
    np.testing.assert_array_equal(product(first, np.ones(3)), [4, 8])


@both_ways
def test_a_change_to_a_sparse_matrix_in_a_closure_is_seen(run):
    a = scipy.sparse.csr_array(DENSE)
    gradient = run(amp.grad(lambda w: (a @ w).sum()))
    gradient(np.ones(3))
    a.data *= 2
    np.testing.assert_allclose(gradient(np.ones(3)), 2 * DENSE.sum(0))


@pytest.mark.parametrize(
    "function",
    [
        lambda *args: scipy.signal.convolve2d(*args),
        lambda *args: scipy.signal.correlate2d(*args),
        lambda *args: scipy.signal.correlate(*args),
        lambda *args: scipy.signal.fftconvolve(*args),
    ],
)
def test_every_mode_is_centred_as_in_scipy(function):
    x = RNG.standard_normal((3, 4))
    for shape, mode in itertools.product([(1, 2), (2, 3), (5, 6)], ["full", "same", "valid"]):
        y = RNG.standard_normal(shape)
        result, _ = amp.vjp(lambda x, y, mode=mode: function(x, y, mode), x, y)
        np.testing.assert_allclose(result, function(x, y, mode), 1e-10, strict=True)


def test_a_weight_of_zero_hides_a_term_of_logsumexp():
    a, b = np.array([0, 1e4, np.log(3), -np.inf]), np.array([1.0, 0, 1, 1])
    value, gradient = amp.value_and_grad(lambda a: scipy.special.logsumexp(a, b=b))(a)
    np.testing.assert_allclose([value, *gradient], [np.log(4), 0.25, 0, 0.75, 0])


def test_a_frozen_normal_and_its_far_tail():
    check_gradients(lambda x: scipy.stats.norm(1, 2).logcdf(x), np.array([-80.0, 0, 9]), order=2)


def test_a_scale_that_is_not_positive_gives_nan():
    result, _ = amp.vjp(lambda s: scipy.stats.norm.cdf(0, 0, s), np.array([-1.0, 0, 1]))
    np.testing.assert_array_equal(result, [np.nan, np.nan, 0.5])


def test_ufuncs_keep_their_rules_under_scipys_array_api_switch():
    code = """if True:
        import amp, numpy as np, scipy.special as sp
        from scipy.special import erf
        print(*amp.grad(lambda x: sp.expit(x[0]) + erf(x[1]) + sp.xlogy(3, x[2] + 1))(np.zeros(3)))
    """
    environment = os.environ | {"SCIPY_ARRAY_API": "1", "AMP_BACKEND": "reference"}
    output = subprocess.check_output([sys.executable, "-c", code], env=environment)
    np.testing.assert_allclose([*map(float, output.split())], [0.25, 2 / np.sqrt(np.pi), 3])
