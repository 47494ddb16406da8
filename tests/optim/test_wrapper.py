import copy
import functools

import numpy as np
import pytest

import amp
from amp.optim import SGD, Adam, AdamW
from amp.optim.results import HOPELESS_SKIPS
from tests.numerics import BF16

X = np.ones((1, 2), np.float32)


def model():
    return {"w": np.ones((2, 2), np.float32), "head": {"b": np.zeros(2, np.float32)}}


def loss(params, x, factor=1.0):
    return (x @ params["w"] + params["head"]["b"]).sum() * factor


def same(first, second):
    np.testing.assert_equal(first, second)


def test_matrices_are_narrowed_and_the_callers_arrays_left_alone():
    params = {**model(), "kept": [np.ones((2, 2))], "ids": np.arange(2), "name": "m"}
    before = copy.deepcopy(params)
    opt = amp.MixedPrecision(SGD(0.5), params, dtype="bfloat16", keep_fp32=["ke*"])
    w = opt.params["w"]
    step = opt.minimize(loss, X)
    same(params, before)
    assert (step.loss, step.applied, step.skipped, step.scale, step.nonfinite) == (
        4,
        True,
        False,
        1,
        (),
    )
    assert step.grad_norm == pytest.approx(6**0.5)
    assert opt.params["w"] is w
    assert (w.dtype, opt.params["head"]["b"].dtype, opt.params["kept"][0].dtype) == (
        BF16,
        "f4",
        "f4",
    )
    same(opt.master, {**before, "w": np.full((2, 2), 0.5), "head": {"b": [-0.5, -0.5]}})


def test_float32_weights_still_compute_in_16_bits():
    opt = amp.MixedPrecision(SGD(0), model(), weights="float32")
    step = opt.minimize(lambda p, x: (loss(p, x), x @ p["w"]), x=X, has_aux=True)
    assert (opt.params["w"].dtype, step.aux.dtype, step.scale) == (np.float32, np.float16, 65536)


def test_small_gradients_vanish_without_the_scaler(backend):
    def moved(scaler):
        opt = amp.MixedPrecision(SGD(1e8), model(), scaler=scaler)
        opt.minimize(loss, X, factor=1e-8)
        return 1 - opt.master["w"]

    same(moved(None), 0)
    np.testing.assert_allclose(moved("auto"), 1, rtol=1e-3)


@pytest.mark.parametrize("dtype", [np.float16, BF16])
def test_small_updates_are_lost_without_master_weights(dtype, backend):
    opt = amp.MixedPrecision(SGD(1e-4), model(), dtype=dtype, scaler=None)
    plain = opt.params["w"].copy()
    for _ in range(1000):
        opt.minimize(loss, X)
        plain = (np.float32(plain) - 1e-4).astype(dtype)
    same(np.float32(plain), 1)
    np.testing.assert_allclose(opt.master["w"], 0.9, rtol=1e-4)


def test_a_float16_loss_is_widened_before_it_is_scaled():
    opt = amp.MixedPrecision(SGD(1), model(), scaler=amp.LossScaler(1024))
    step = opt.minimize(lambda p: (X @ p["w"])[0, 0] + 1000)
    assert (step.applied, step.loss) == (True, 1002)


def test_a_skipped_step_changes_no_weight_moment_or_schedule(backend):
    def trained(poisoned):
        asked = []
        opt = amp.MixedPrecision(AdamW(lambda t: asked.append(t) or 0.1 / (t + 1)), model())
        for t in range(3):
            grads = {"w": np.full((2, 2), t + 1.0), "head": {"b": np.ones(2)}}
            opt.step(grads, scaled=False)
            if poisoned:
                grads["head"]["b"][1], scale = np.nan, opt.scale
                step = opt.step(grads, scaled=True)
                assert (step.skipped, step.applied, step.nonfinite) == (True, False, ("head.b",))
                assert (step.scale, opt.scale) == (scale, scale / 2)
        return opt.master, opt.params, asked

    same(trained(True), trained(False))


@pytest.mark.parametrize(("dtype", "falls"), [("float16", 16), ("bfloat16", 0)])
def test_a_loss_that_is_always_nan_ends_in_an_error(dtype, falls):
    opt = amp.MixedPrecision(Adam(), model(), dtype=dtype)
    for _ in range(falls + HOPELESS_SKIPS - 1):
        assert opt.minimize(loss, X, np.nan).skipped
    with pytest.raises(amp.NonFiniteError, match=r"'head.b', 'w'.*check_nan_inf"):
        opt.minimize(loss, X, np.nan)
    same(opt.master, model())
    assert opt.scale == 1
    assert opt.minimize(loss, X).applied


def test_a_nan_loss_is_skipped_even_if_its_gradients_are_finite():
    opt = amp.MixedPrecision(SGD(1), model(), dtype="bfloat16")
    assert opt.minimize(lambda p: loss(p, X) + np.nan).skipped


def test_clipping_comes_after_unscaling(backend):
    opt = amp.MixedPrecision(SGD(1), [np.zeros(2)], clip_norm=1)
    assert opt.step([np.array([3, 4]) * 65536.0], scaled=True).grad_norm == 5
    np.testing.assert_allclose(opt.params[0], [-0.6, -0.8], rtol=1e-6)


def test_a_huge_finite_gradient_is_clipped_not_skipped(backend):
    opt = amp.MixedPrecision(SGD(1), [np.zeros(2)], dtype="bfloat16", clip_norm=1)
    assert opt.step([np.array([3e30, 4e30])]).applied
    np.testing.assert_allclose(opt.params[0], [-0.6, -0.8], rtol=1e-6)


def test_adam_keeps_its_moments_and_epsilon_in_float32(backend):
    opt = amp.MixedPrecision(Adam(1e-3), [np.ones((1, 2), np.float16)])
    opt.step([np.array([[0, 1e-4]], np.float16)], scaled=False)
    np.testing.assert_allclose(opt.master[0], [[1, 0.999]], rtol=1e-6)


def test_an_unused_parameter_has_a_zero_gradient():
    opt = amp.MixedPrecision(SGD(1), {**model(), "unused": np.ones((2, 2))}, dtype="bfloat16")
    assert opt.minimize(loss, X).applied
    assert opt.step({**model(), "unused": None}).applied
    same(opt.master["unused"], 1)


def test_a_loss_that_ignores_the_parameters_warns():
    opt = amp.MixedPrecision(SGD(1), model(), dtype="float32")
    with pytest.warns(RuntimeWarning, match="nothing is learnt"):
        opt.minimize(lambda _, x: loss(model(), x), X)


def test_an_array_that_appears_twice_is_one_parameter():
    w = np.ones((2, 2), np.float32)
    opt = amp.MixedPrecision(SGD(1), {"a": w, "b": w}, dtype="bfloat16")
    assert opt.minimize(lambda p: (X @ p["a"]).sum() + 2 * p["b"].sum()).grad_norm == 6
    assert opt.step({"a": w, "b": 2 * w}).grad_norm == 6
    assert opt.params["a"] is opt.params["b"]
    same(opt.master["a"], -5)
    assert opt.step({"a": w, "b": np.nan * w}).nonfinite == ("a", "b")


def test_a_copy_of_the_optimizer_trains_on_its_own():
    opt = amp.MixedPrecision(AdamW(0.1), model(), dtype="bfloat16")
    twin = copy.deepcopy(opt)
    twin.minimize(loss, X)
    same(opt.master, model())
    opt.minimize(loss, X)
    same((opt.master, opt.params), (twin.master, twin.params))


class Module:
    @amp.autocast("bfloat16")
    def __call__(self, params, x):
        return loss(params, x)


@pytest.mark.parametrize(
    "function",
    [
        amp.autocast("bfloat16")(loss),
        amp.autocast("float32")(loss),
        functools.partial(amp.autocast("float32")(loss), factor=2),
        lambda p, x: amp.autocast("bfloat16")(loss)(p, x),
        Module(),
    ],
)
def test_a_decorator_of_another_dtype_is_an_error(function):
    opt = amp.MixedPrecision(SGD(1), model(), dtype="float16")
    with pytest.raises(ValueError, match=r"autocast\('b?float\d+'\).*dtype='float16'"):
        opt.minimize(function, X)
    same((opt.master, opt.scale), (model(), 65536))


@pytest.mark.parametrize(
    ("grads", "message"),
    [
        ({"w": X, "head": {"b": X[0]}}, r"'w' has shape \(1, 2\), but the parameter has \(2, 2\)"),
        (
            {"w": X.T @ X, "head": {"bb": X[0]}},
            "missing 'head.b'.*'head.bb'; did you mean 'head.b'",
        ),
        ({"w": X.T @ X}, "missing 'head.b'"),
        ({**model(), "extra": X}, "unknown entry 'extra'"),
        ([X.T @ X, X[0]], "tree of the gradients differs"),
    ],
)
def test_gradients_that_do_not_fit_change_nothing(grads, message):
    opt = amp.MixedPrecision(SGD(1), model(), scaler=amp.LossScaler(incr_every_n_steps=1))
    with pytest.raises(ValueError, match=message):
        opt.step(grads, scaled=True)
    same((opt.master, opt.scale), (model(), 65536))


def test_with_a_scaler_step_must_be_told_whether_gradients_are_scaled():
    with pytest.raises(TypeError, match="scaled=True or scaled=False"):
        amp.MixedPrecision(SGD(1), model()).step(model())


def test_a_schedule_that_goes_wrong_changes_nothing():
    opt = amp.MixedPrecision(SGD(lambda t: np.nan), model(), dtype="bfloat16")
    with pytest.raises(ValueError, match="learning rate of step 0"):
        opt.step(model())
    same(opt.master, model())


def test_a_change_to_the_working_tree_is_not_lost_in_silence():
    opt = amp.MixedPrecision(SGD(1), model())
    with pytest.raises(ValueError, match="read-only"):
        opt.params["w"][0] = 0
    opt.params["w"] = np.zeros((2, 2), np.float16)
    with pytest.raises(ValueError, match=r"'w' in opt\.params was replaced"):
        opt.minimize(loss, X)


@pytest.mark.parametrize(
    ("params", "options", "message"),
    [
        (model(), {"dtype": "fp61"}, "unknown dtype"),
        (model(), {"weights": "masters"}, "did you mean 'master'"),
        (model(), {"keep_fp32": ["head.bias"]}, "did you mean 'head.b'"),
        (model(), {"clip_norm": 0}, "clip_norm"),
        ({"w": 1e5 * X}, {}, r"'w' reaches 1e\+05.*keep_fp32"),
        ({"w": np.nan * X}, {}, "'w' holds an inf or a NaN"),
        ({"w": X, "t": X[:, :1]}, {}, "views of the same memory"),
        ({"n": np.arange(2)}, {}, "nothing to train"),
        ({"z": 1j * X}, {}, "real floats"),
        ({"w": np.ma.array(X)}, {}, "'w' is a MaskedArray"),
    ],
)
def test_bad_parameters_or_settings_are_named(params, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        amp.MixedPrecision(SGD(1), params, **options)


def test_a_weight_that_is_reached_by_another_way_is_the_same_parameter():
    opt = amp.MixedPrecision(SGD(1), [np.ones(1)], dtype="float32")
    assert opt.minimize(lambda p, same: (p[0] + 2 * same[0]).sum(), opt.params).grad_norm == 3


def test_code_around_a_decorated_function_is_under_autocast_too():
    inner = amp.autocast(lambda p, x: x @ p["w"])
    outer = functools.wraps(inner)(lambda p, x: ((inner(p, x) * 150) ** 2).sum())
    assert amp.MixedPrecision(SGD(0), model()).minimize(outer, X).loss == 180000


def test_a_weight_that_outgrows_float16_is_named_at_the_next_step():
    opt = amp.MixedPrecision(SGD(1e5), model(), scaler=None)
    opt.minimize(loss, X)
    with pytest.raises(amp.NonFiniteError, match=r"'w' reaches 1e\+05"):
        opt.minimize(loss, X)
