"""A cast to a float of 8 bits or fewer rounds as ml_dtypes does, and passes its gradient on."""

import ml_dtypes
import numpy as np
import pytest

import amp

FORMATS = [getattr(ml_dtypes, name) for name in dir(ml_dtypes) if name.startswith("float")]
E4M3 = ml_dtypes.float8_e4m3fn
W = np.float32([[0.6, 1.1], [2.3, 3.9]])
G = np.float32([[1e-7, -0.3], [1e6, 3]])
"""No minifloat holds all of these."""

eager_and_compiled = pytest.mark.parametrize(
    "run", [lambda f: f, amp.compile], ids=["eager", "compiled"]
)


@eager_and_compiled
@pytest.mark.parametrize("dtype", FORMATS)
def test_the_value_is_rounded_and_the_gradient_is_not(dtype, run):
    def rounded(w):
        return w.astype(dtype).T.astype(np.float32)

    result, pullback = amp.vjp(run(rounded), W)
    np.testing.assert_array_equal(result, rounded(W), strict=True)
    np.testing.assert_array_equal(pullback(G)[0], G.T, strict=True)


@eager_and_compiled
def test_a_minifloat_may_be_a_result_and_an_argument(run):
    narrow, widen = run(lambda w: w.astype(E4M3)), run(lambda q: q.astype(np.float32))
    np.testing.assert_array_equal(amp.autocast("float32")(narrow)(W), W.astype(E4M3), strict=True)
    np.testing.assert_array_equal(amp.vjp(lambda w: widen(narrow(w)), W)[1](G)[0], G)


@pytest.mark.parametrize(
    "use",
    [
        lambda q, w: q * 2.5,
        lambda q, w: q + q,
        lambda q, w: q * w,
        lambda q, w: q @ w,
        lambda q, w: q @ q,
        lambda q, w: q + W.astype(q.dtype),
        lambda q, w: np.where(q > 1, q, w),
        lambda q, w: np.concatenate([q, q])[[0, 3]],
        lambda q, w: abs(q).max(),
    ],
)
@pytest.mark.parametrize("dtype", [E4M3, ml_dtypes.float8_e5m2])
def test_arithmetic_on_one_is_numpys(use, dtype):
    def function(w):
        return use(w.astype(dtype), w)

    result, pullback = amp.vjp(function, W)
    np.testing.assert_array_equal(result, function(W), strict=True)
    q = W.astype(dtype).astype(np.float32)
    expected, straight = amp.vjp(lambda w: use(w + (q - W), w), W)
    g = np.full_like(expected, 1e-7)
    np.testing.assert_allclose(pullback(g)[0], straight(g)[0], rtol=1e-6)


@eager_and_compiled
def test_quantised_weights_train_under_autocast(run):
    def loss(w, x):
        return (x @ w.astype(E4M3)).sum()

    opt = amp.MixedPrecision(amp.optim.SGD(1), W, dtype="bfloat16")
    step = opt.minimize(run(loss), np.full((1, 2), 2.0**-12))
    assert step.loss == pytest.approx(2**-12 * (0.625 + 1.125 + 2.25 + 4), rel=1e-2)
    np.testing.assert_array_equal(opt.master, W - 2**-12)


def test_a_gradient_has_the_dtype_of_a_minifloat_parameter():
    w = W.astype(ml_dtypes.float8_e5m2)
    gradient = amp.grad(lambda w: (w.astype(np.float32) * 3).sum())(w)
    np.testing.assert_array_equal(gradient, np.full_like(w, 3), strict=True)


def test_the_audit_measures_the_cast():
    def loss(w):
        return (w.astype(E4M3).astype(np.float32) @ w).sum()

    assert amp.audit(loss, W, grad=True).passed
    np.testing.assert_allclose(amp.make_graph(loss)(W)(2 * W), loss(2 * W), rtol=1e-6)
