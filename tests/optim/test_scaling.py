import copy

import numpy as np
import pytest

import amp
from tests.numerics import recorded

RECORDED = recorded("loss_scaling")
SETTINGS = {
    "incr_every_n_steps": 2,
    "decr_every_n_nan_or_inf": 1,
    "incr_ratio": 2,
    "decr_ratio": 0.5,
}


@pytest.mark.parametrize("trace", RECORDED["traces"], ids=lambda trace: trace["name"])
def test_the_scale_follows_paddles_traces_exactly(trace):
    config = dict(trace["config"])
    state = (config.pop("init_loss_scaling"), 0, 0)
    scaler = amp.LossScaler(state[0], **config)
    for step in trace["steps"]:
        state = amp.update_loss_scaling(step["found_inf"], *state, **config)
        scaler.update(step["found_inf"])
        assert state == (step["scale"], step["good_steps"], step["bad_steps"])
        assert state == (scaler.scale, scaler.good_steps, scaler.bad_steps)


@pytest.mark.parametrize("case", RECORDED["unscale"], ids=lambda case: case["name"])
def test_unscaling_matches_paddle_exactly(case, backend):
    grads = [np.array(list(map(float, g)), np.float32) for g in case["grads"]]
    unscaled, found_inf = amp.check_finite_and_unscale(grads, case["scale"])
    assert found_inf is case["found_inf"]
    for got, wanted in zip(unscaled, case["unscaled"] or (), strict=not found_inf):
        np.testing.assert_array_equal(got, np.float32(wanted), strict=True)


def test_unscaling_neither_underflows_nor_writes_to_its_input(backend):
    grads = {"w": np.array([[1e-3, 1]], np.float16).T, "n": None, "wide": np.array([1e300])}
    unscaled, found_inf = amp.check_finite_and_unscale(grads, 2**20)
    assert (found_inf, unscaled["n"], grads["w"][1], unscaled["wide"]) == (
        False,
        None,
        1,
        1e300 / 2**20,
    )
    np.testing.assert_array_equal(unscaled["w"], np.float32(grads["w"]) / 2**20, strict=True)


def test_an_overflow_zeroes_the_gradients_even_when_the_update_is_stopped():
    grads = {"w": np.array([np.inf, 1])}
    assert amp.update_loss_scaling(False, 8, 0, 0, grads=grads, **SETTINGS) == (8, 1, 0)
    assert grads["w"].all()
    assert amp.update_loss_scaling(True, 8, 1, 0, grads=grads, stop_update=True, **SETTINGS) == (
        8,
        1,
        0,
    )
    assert not grads["w"].any()


def test_a_scaler_that_an_optimizer_uses_can_be_read_set_and_copied():
    scaler = amp.LossScaler(8)
    opt = amp.MixedPrecision(amp.optim.SGD(1), [np.zeros(1)], scaler=scaler)
    scaler.scale, before = 4, copy.copy(scaler)
    opt.step([np.full(1, 4.0)], scaled=True)
    assert (opt.master, before.good_steps) == ([-1], 0)
    assert repr(scaler).endswith("scale=4.0, good_steps=1, bad_steps=0)")


def test_a_static_scale_never_moves():
    scaler = amp.LossScaler(8, incr_every_n_steps=1, dynamic=False)
    for found_inf in (True, False):
        scaler.update(found_inf)
        assert scaler.scale == 8


@pytest.mark.parametrize(
    "setting",
    [
        {"init_scale": 0},
        {"init_scale": np.inf},
        {"incr_ratio": 0.5},
        {"decr_ratio": 1},
        {"incr_every_n_steps": 0},
        {"min_scale": 2**17},
    ],
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        amp.LossScaler(**setting)


@pytest.mark.parametrize("trace", RECORDED["traces"], ids=lambda trace: trace["name"])
def test_compiled_code_follows_paddles_traces(trace):
    config = dict(trace["config"])
    state = (np.array(config.pop("init_loss_scaling"), np.float32), np.array(0), np.array(0))

    @amp.compile
    def step(g, *state):
        grads, found_inf = amp.check_finite_and_unscale({"g": g, "none": None}, state[0])
        return grads, amp.update_loss_scaling(found_inf, *state, grads=grads, **config)

    for expected in trace["steps"]:
        g = np.array([3, np.inf if expected["found_inf"] else 0], np.float16)
        with np.errstate(over="ignore"):
            unscaled = np.float32(0 if expected["found_inf"] else 3) * (1 / state[0])
        grads, state = step(g, *state)
        assert state == (expected["scale"], expected["good_steps"], expected["bad_steps"])
        np.testing.assert_array_equal(grads["g"], np.float32([unscaled, 0]), strict=True)


def test_a_whole_training_step_compiles():
    def loss(w, x, scale):
        return np.mean((x @ w - 1) ** 2) * scale

    def step(w, x, scale, good, bad):
        g = amp.grad(amp.autocast("float16")(loss))(w, x, scale)
        g, found_inf = amp.check_finite_and_unscale(g, scale)
        state = amp.update_loss_scaling(found_inf, scale, good, bad, **SETTINGS)
        return np.where(found_inf, w, w - 0.1 * g), *state

    def train(step):
        w, *state = np.zeros((2, 1), np.float32), np.float32(2**17), np.array(0), np.array(0)
        for _ in range(12):
            w, *state = step(w, np.eye(2), *state)
        return w.tolist(), state

    assert train(amp.compile(step)) == train(step)
    assert 0.5 < train(step)[0][0][0] < 1


@pytest.mark.parametrize("wrap", [lambda f: f, amp.compile])
def test_a_scale_of_shape_1_is_a_number(wrap):
    @wrap
    def step(g, scale):
        g, found_inf = amp.check_finite_and_unscale(g, scale)
        return g, amp.update_loss_scaling(found_inf, scale, 1, 0, **SETTINGS)

    assert step(np.array(8, np.float16), np.array([4], np.float32)) == (2, (8, 0, 0))
    with pytest.raises(TypeError, match=r"one number, not an array of shape \(2,\)"):
        step(np.ones(2), np.ones(2))


@pytest.mark.parametrize("scale", [np.inf, np.nan, 0, -1])
def test_compiled_code_skips_a_step_whose_scale_is_invalid(scale):
    assert amp.compile(amp.check_finite_and_unscale)(np.ones(2), np.array(scale, np.float32))[1]
