import numpy as np
import pytest

import amp
from amp.optim import SGD, AdamW
from tests.numerics import BF16

X = np.array([[1.0, 2.0], [3.0, 6.0]], np.float32)


def test_a_frozen_array_is_not_trained_decayed_or_counted_in_the_norm():
    params = {"base": np.eye(2, dtype=BF16), "mask": np.full(2, -np.inf), "w": np.eye(2)}
    opt = amp.MixedPrecision(AdamW(0.1), params, dtype="bfloat16", frozen=["base", "mask"])
    assert opt.minimize(lambda p: (p["base"] @ p["w"]).sum()).grad_norm == 2
    assert opt.step({"base": np.nan * X, "mask": None, "w": 0 * X}).grad_norm == 0
    assert opt.step({"base": None, "mask": None, "w": np.nan * X}).nonfinite == ("w",)
    np.testing.assert_array_equal(opt.params["base"], params["base"], strict=True)
    np.testing.assert_array_equal(opt.master["base"], np.eye(2, dtype=np.float32), strict=True)


def in_place(p, h):
    return amp.ops.batch_norm(h, p["stats"]["mean"], p["stats"]["var"], training=True)


def by_replacement(p, h):
    p["stats"] = {**p["stats"], "mean": 0.9 * p["stats"]["mean"] + 0.1 * h.mean(0)}
    return h


def by_assignment(p, h):
    p["stats"]["mean"] += 0.1 * (h.mean(0) - p["stats"]["mean"])
    return h


@pytest.mark.parametrize("layer", [in_place, by_replacement, by_assignment])
def test_the_model_may_keep_running_statistics_in_the_tree(layer, tmp_path):
    def new():
        return amp.MixedPrecision(SGD(0), params, dtype="bfloat16", frozen="stats")

    params = {"w": np.eye(2), "stats": {"mean": np.zeros(2), "var": np.ones(2)}}
    opt, resumed = new(), new()
    for _ in range(2):
        opt.minimize(lambda p, x: layer(p, x @ p["w"]).sum(), X)
    np.testing.assert_allclose(opt.params["stats"]["mean"], [0.38, 0.76], rtol=1e-6)
    assert not params["stats"]["mean"].any()

    opt.save(tmp_path / "run")
    resumed.minimize(lambda p, x: layer(p, x @ p["w"]).sum(), X)
    resumed.load(tmp_path / "run")
    np.testing.assert_equal(resumed.master, opt.master)


def test_a_frozen_array_that_appears_twice_stays_one():
    opt = amp.MixedPrecision(SGD(1), {"a": X, "b": X, "w": 2 * X}, frozen=["b"])
    assert opt.params["a"] is opt.params["b"]
    assert opt.params["a"] is not X


def test_a_complex_constant_may_be_frozen(tmp_path):
    params = {"w": X, "turn": np.array([1j, -1])}
    opt = amp.MixedPrecision(SGD(1), params, dtype="float32", frozen=["turn"])
    assert opt.minimize(lambda p: (p["w"] * p["turn"]).real.sum()).applied
    opt.save(tmp_path / "run")
    opt.load(tmp_path / "run")
    np.testing.assert_equal(opt.master, {**params, "w": X + np.array([0, 1])})


def test_statistics_that_an_overflow_spoilt_are_named():
    params = {"w": np.eye(2), "stats": {"mean": np.zeros(2)}}
    opt = amp.MixedPrecision(SGD(1), params, frozen=["stats"])
    with pytest.warns(RuntimeWarning, match="'stats.mean' holds an inf"):
        opt.minimize(lambda p, x: by_assignment(p, x @ p["w"]).sum(), 1e5 * X)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frozen": ["*"]}, "every float array is frozen"),
        ({"frozen": ["bais"]}, "in frozen 'bais'; did you mean 'bias'"),
        ({"no_decay": ["*.bias"]}, r"in no_decay '\*.bias'"),
        ({"no_decay": [0]}, "no_decay takes globs"),
        ({"accumulate": 0}, "accumulate must be at least 1"),
        ({"seed": 0.5}, "seed must be an integer"),
    ],
)
def test_a_bad_setting_is_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        amp.MixedPrecision(SGD(1), {"w": X, "bias": np.ones(2)}, **options)
