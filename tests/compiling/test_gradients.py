"""A compiled function under `grad`, `vjp` and the optimizer."""

import digits_cnn
import gpt
import numpy as np
import pytest

import amp
from amp import backends
from amp.base import trees
from tests.models import attention, char_gru, cnn, fno, llama, lstm, mlp, pinn, vae
from tests.models.test_models import Outcome, build, name_of
from tests.numerics import check_gradients, relative_l2

X = np.linspace(-1, 1, 6).reshape(2, 3)


def worst_error(found, expected):
    return max(map(relative_l2, trees.flatten(found)[0], trees.flatten(expected)[0]))


def test_the_gpt_trains_as_it_does_eagerly_while_the_scale_changes(monkeypatch):
    for name, value in {"LAYERS": 2, "WIDTH": 36, "TIME": 19, "VOCAB": 50}.items():
        monkeypatch.setattr(gpt, name, value)
    rng, calls = np.random.default_rng(0), []
    params, batches = gpt.init(rng), rng.integers(gpt.VOCAB, size=(14, 2, 5, gpt.TIME))

    def train(loss):
        scaler = amp.LossScaler(2.0**24, incr_every_n_steps=3)
        opt = amp.MixedPrecision(amp.optim.SGD(0.1), params, scaler=scaler)
        return [opt.minimize(loss, *batch) for batch in batches], opt.master

    steps, master = train(amp.compile(lambda *args: calls.append(None) or gpt.loss(*args)))
    expected_steps, expected = train(gpt.loss)
    assert len(calls) == 1
    assert [step.scale for step in steps] == [step.scale for step in expected_steps]
    assert {step.skipped for step in steps} == {False, True}
    assert worst_error(master, expected) < 2**-9


def test_the_digits_cnn_has_its_eager_gradients_and_running_statistics():
    def run(wrap):
        rng = np.random.default_rng(0)
        params, stats = digits_cnn.init(rng)
        batch = rng.random((9, 1, 8, 8), np.float32), rng.integers(10, size=9)
        gradient = amp.value_and_grad(wrap(amp.autocast("float32")(digits_cnn.loss)))
        return [gradient(params, stats, *batch, rng) for _ in range(2)], stats

    assert worst_error(run(amp.compile), run(lambda f: f)) < 1e-5


@pytest.mark.parametrize(
    "model", [attention, char_gru, cnn, fno, lstm, mlp, pinn, vae], ids=name_of
)
def test_models_that_were_written_without_amp_compile(model):
    with backends.use("reference"):
        found = Outcome(model, lambda f: amp.compile(amp.autocast("float16")(f)))
        found.assert_matches(Outcome(model, amp.autocast("float16")), 2**-10)


def test_one_that_looks_at_values_is_refused_at_its_own_line():
    function, args = build(llama)
    with pytest.raises(amp.TracingError, match=r"^llama\.py:\d+ .*cannot be compiled"):
        amp.compile(function)(*args)


def test_gradients_of_every_order_match_finite_differences():
    check_gradients(amp.compile(lambda x, y: (np.tanh(x @ y.T), x.sum(0) * y)), X, X + 0.3, order=2)


def test_a_result_that_the_loss_does_not_use_cannot_spoil_the_gradient():
    f = amp.compile(lambda x: ((x * x).sum(), np.log(x - x).sum()))
    np.testing.assert_array_equal(amp.grad(lambda x: f(x)[0])(X), 2 * X)


def test_a_pullback_outlives_writes_and_later_calls():
    f, x = amp.compile(lambda x: np.exp(x) * x), X.copy()
    result, pullback = amp.vjp(f, x)
    x[...] = result[...] = 0
    amp.vjp(f, x)
    for _ in range(2):
        np.testing.assert_allclose(pullback(np.ones_like(X))[0], np.exp(X) * (1 + X))


def test_a_custom_gradient_is_compiled_too():
    @amp.custom_vjp
    def clipped(x):
        return x

    clipped.defvjp(lambda x: (x, None), lambda _, g: (np.minimum(g, 1),))
    f = amp.compile(lambda x: clipped(x).sum())
    assert [amp.grad(lambda x, k: k * f(x))(X, k)[0, 0] for k in (0.5, 5)] == [0.5, 1]


def test_the_audit_and_check_nan_inf_see_inside():
    f, x = amp.compile(amp.autocast("float16")(lambda x: np.sqrt(x @ x))), np.array([[300.0]])
    assert amp.audit(f, x).findings[0].kind == "overflow"
    with pytest.raises(amp.NonFiniteError, match="matmul overflows"), amp.check_nan_inf():
        f(x)


def test_tf32_is_emulated_as_it_is_eagerly():
    x = np.random.default_rng(0).random((4, 4), np.float32)
    exact, f = (
        amp.grad(amp.autocast("float32", tf32=t)(lambda x: (x @ x).sum())) for t in (False, True)
    )
    assert worst_error(amp.compile(f)(x), f(x)) < 1e-6 < worst_error(exact(x), f(x))
