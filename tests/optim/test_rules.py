import itertools

import numpy as np
import pytest

import amp
from amp.optim import SGD, Adam, AdamW, Lamb, Lookahead, ModelAverage
from tests.numerics import DATA, recorded

RULES = {"sgd": SGD, "adam": Adam, "adamw": AdamW, "lamb": Lamb}


def optimizer(case):
    hyper, wrapper = dict(case["hyper"]), case["wrapper"]
    if "beta1" in hyper:
        hyper["betas"] = (hyper.pop("beta1"), hyper.pop("beta2"))
    rule = RULES[case["optimizer"]](**hyper)
    if wrapper is None:
        return rule
    if wrapper["type"] == "lookahead":
        return Lookahead(rule, alpha=wrapper["alpha"], k=wrapper["k"])
    windows = {f"{end}_window": wrapper[f"{end}_average_window"] for end in ("min", "max")}
    return ModelAverage(rule, rate=wrapper["average_window_rate"], **windows)


@pytest.mark.parametrize(
    ("dtype", "weights"),
    [("float32", "master"), *itertools.product(["float16", "bfloat16"], ["master", "kahan"])],
)
@pytest.mark.parametrize("case", recorded("optimizers"), ids=lambda case: case["name"])
def test_the_values_follow_the_recorded_trajectory(case, dtype, weights, backend):
    with np.load(DATA / "optimizers.npz") as file:
        init, grads, expected, averages = (
            [file[k] for k in case[key] or ()] for key in ("init", "grads", "params", "averages")
        )
    clip = case["clip_global_norm"]
    opt = amp.MixedPrecision(optimizer(case), init, dtype=dtype, weights=weights, clip_norm=clip)
    for t in range(case["steps"]):
        opt.step([g[t] * opt.scale for g in grads], scaled=True)
        for master, working, wanted in zip(opt.master, opt.params, expected, strict=True):
            np.testing.assert_allclose(master, wanted[t], rtol=1e-6, atol=1e-6)
            stored = master.astype(dtype if master.ndim > 1 else np.float32)
            np.testing.assert_array_equal(working, stored, strict=True)
        for mean, wanted in zip(opt.averaged if averages else (), averages, strict=True):
            np.testing.assert_allclose(mean, wanted[t], rtol=1e-6, atol=1e-6)


def test_an_average_is_of_the_weights_after_lookahead_and_ignores_skipped_steps(backend):
    rule = ModelAverage(Lookahead(SGD(1), alpha=0.5, k=3), min_window=10)
    opt = amp.MixedPrecision(rule, [np.full((1, 1), 8.0)], dtype="bfloat16")
    assert opt.averaged[0] == 8
    seen = []
    for g in (1, np.inf, 1, 1, np.nan, 1):
        if opt.step([np.full((1, 1), g)]).applied:
            seen.append(opt.master[0].item())
    assert seen == [7, 6, 6, 5]
    assert opt.averaged[0] == pytest.approx(6)


def test_a_long_average_of_a_constant_does_not_drift():
    opt = amp.MixedPrecision(ModelAverage(SGD(0), min_window=5000), [np.float32(0.1)], scaler=None)
    for _ in range(2000):
        opt.step([np.float32(1)])
    assert opt.averaged[0] == np.float32(0.1)


def test_without_model_average_there_is_no_average():
    with pytest.raises(AttributeError, match="ModelAverage"):
        _ = amp.MixedPrecision(SGD(1), [np.ones(1)]).averaged


@pytest.mark.parametrize("rule", [SGD, Adam, AdamW, Lamb])
def test_no_decay_is_a_weight_decay_of_zero_for_some(rule, backend):
    def trained(decay, **options):
        params = {"w": np.full((2, 2), 3.0), "norm": {"gain": np.full(2, 3.0)}}
        opt = amp.MixedPrecision(rule(0.1, weight_decay=decay), params, scaler=None, **options)
        for g in (1, -2):
            opt.step({"w": np.full((2, 2), g), "norm": {"gain": np.full(2, g)}})
        return opt.master

    mixed, decayed, plain = trained(0.5, no_decay=["norm"]), trained(0.5), trained(0)
    np.testing.assert_equal(mixed, {"w": decayed["w"], "norm": plain["norm"]})
    assert (decayed["norm"]["gain"] != plain["norm"]["gain"]).all()


def test_lamb_moves_a_weight_that_starts_at_zero(backend):
    opt = amp.MixedPrecision(Lamb(0.1), [np.zeros(2)], scaler=None)
    opt.step([np.ones(2)])
    np.testing.assert_allclose(opt.master[0], -0.1, rtol=1e-5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: SGD(-1), "lr must be finite and at least 0"),
        (lambda: SGD(1, nesterov=True), "needs a momentum"),
        (lambda: Adam(betas=(0.9, 1)), "betas"),
        (lambda: Adam(eps=0), "eps"),
        (lambda: AdamW(weight_decay=np.nan), "weight_decay"),
        (lambda: Lookahead(SGD(), alpha=0), "alpha"),
        (lambda: Lookahead(SGD(), k=0), "k must be at least 1"),
        (lambda: Lookahead(ModelAverage(SGD())), r"write ModelAverage\(Lookahead"),
        (lambda: Lookahead(Lookahead(SGD())), "not supported"),
        (lambda: ModelAverage(SGD(), min_window=5, max_window=4), "max_window must be at least 5"),
    ],
)
def test_a_bad_hyperparameter_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
