"""Several optimizers in one wrapper, and its `lr`."""

import numpy as np
import pytest

import amp
from amp.optim import SGD, AdamW, Custom, Lamb, ModelAverage, Muon
from tests.numerics import DATA

ONES = {"head": {"w": np.ones((2, 2)), "b": np.ones(2)}, "body": np.ones((2, 2))}


def new(rule, **options):
    return amp.MixedPrecision(rule, ONES, dtype="bfloat16", **options)


def corners(opt):
    master = opt.master
    return [x.flat[0] for x in (master["head"]["w"], master["head"]["b"], master["body"])]


def test_the_first_glob_that_matches_decides():
    opt = new({"*.b": SGD(0.5), "head": SGD(0.25), "*": SGD(0.125)})
    opt.step(ONES)
    assert corners(opt) == [0.75, 0.5, 0.875]


def test_groups_step_as_their_own_optimizers_would(backend):
    rules = {"a": ModelAverage(Lamb(0.1)), "b": AdamW(lambda n: 0.1 / (n + 1)), "c": Muon()}
    rng = np.random.default_rng(0)
    start, *grads = ({name: rng.standard_normal((3, 4)) for name in rules} for _ in range(6))
    joint = amp.MixedPrecision(rules, start)
    for g in grads:
        joint.step(g, scaled=False)
    for name, rule in rules.items():
        alone = amp.MixedPrecision(rule, start[name])
        for g in grads:
            alone.step(g[name], scaled=False)
        assert (joint.master[name] == alone.master).all()
        assert (joint.averaged[name] == getattr(alone, "averaged", alone.master)).all()


def test_groups_share_the_norm_the_skip_and_the_scale():
    scaler = amp.LossScaler(8, incr_every_n_steps=1)
    opt = amp.MixedPrecision({"0": SGD(1), "1": SGD(2)}, [0.0, 0.0], scaler=scaler, clip_norm=1)
    assert opt.step([24.0, 32.0], scaled=True).grad_norm == 5
    assert (opt.master, opt.scale) == (pytest.approx([-0.6, -1.6]), 16)
    assert opt.step([1.0, np.inf], scaled=True).skipped
    assert (opt.master, opt.scale) == (pytest.approx([-0.6, -1.6]), 8)


def test_a_tied_weight_goes_to_the_first_glob_that_matches_any_place():
    w = np.ones((2, 3))
    opt = amp.MixedPrecision({"head": SGD(0), "*": SGD(1)}, {"embed": w, "head": w.T, "x": 1.0})
    opt.step({"embed": w, "head": None, "x": 1.0}, scaled=False)
    assert (opt.master["embed"][0, 0], opt.master["x"]) == (1, 0)


@pytest.mark.parametrize(
    ("rules", "error", "message"),
    [
        ({"head": SGD()}, ValueError, "no glob of the optimizers matches 'body'"),
        ({"haed": SGD(), "*": SGD()}, ValueError, "'haed'; did you mean 'head"),
        ({"*": SGD(), "head": SGD()}, RuntimeWarning, "for 'head' trains nothing"),
        ({"*": "adam"}, TypeError, "expected an optimizer"),
        ({}, ValueError, "is empty"),
    ],
)
def test_bad_groups_are_named(rules, error, message):
    with pytest.raises(error, match=message):
        new(rules)


def test_a_group_may_be_left_with_nothing():
    opt = new({"head": SGD(1), "body": Muon(0), "*": AdamW()})
    assert opt.step(ONES).applied
    assert corners(opt) == [0, 0, 1]


def test_lr_is_that_of_the_next_step_and_can_be_set():
    opt = new(SGD(lambda applied: 0.25 / (applied + 1)))
    opt.step(ONES)
    assert opt.lr == 0.125
    opt.lr *= 4
    opt.step(ONES)
    opt.lr = lambda applied: applied / 16
    opt.step(ONES)
    assert corners(opt) == [0.125] * 3


def test_lr_of_groups_is_by_glob():
    opt = new(
        {"body": SGD(0.5), "*.b": Custom(lambda w: (), lambda w, g, s, n: (w, s)), "*": SGD()}
    )
    opt.lr = {"*": 0.25}
    assert opt.lr == {"body": 0.5, "*": 0.25}
    with pytest.raises(TypeError, match="does not support item assignment"):
        opt.lr["body"] = 0
    for bad in ({"body": 1, "*.b": 1}, {"body": 1, "*": -1}):
        with pytest.raises(ValueError, match=r"unknown group|at least 0"):
            opt.lr = bad
    opt.step(ONES)
    opt.lr = 0
    opt.step(ONES)
    assert corners(opt) == [0.75, 1, 0.5]


@pytest.mark.parametrize("name", ["learning_rate", "clip_norm", "weight_decay", "scale", "params"])
def test_a_setting_that_would_be_ignored_raises(name):
    with pytest.raises(AttributeError, match=name):
        setattr(new(SGD()), name, 0)


def test_a_rate_that_was_set_is_resumed_unless_the_run_has_another(tmp_path):
    opt = new(SGD(0.5))
    opt.lr = 0.05
    opt.save(tmp_path / "saved")
    same, other = new(SGD(0.5)), new(SGD(0.3))
    same.load(tmp_path / "saved"), other.load(tmp_path / "saved")
    assert (same.lr, other.lr) == (0.05, 0.3)


def sample_optimizer():
    counting = Custom(lambda w: {"n": 0}, lambda w, g, state, _: (w - g, {"n": state["n"] + 1}))
    return new({"body": Muon(0.1), "*.b": counting, "*": ModelAverage(SGD(0.25))})


def test_the_sample_of_version_1_with_groups_loads_whole(tmp_path):
    (opt := sample_optimizer()).load(DATA / "checkpoint_v1_groups.safetensors")
    assert (corners(opt)[:2], opt.lr) == ([0.5, -1], {"body": 0.1, "*": 0.125})
    opt.save(tmp_path / "saved")
    assert (tmp_path / "saved").read_bytes() == (
        DATA / "checkpoint_v1_groups.safetensors"
    ).read_bytes()
