import numpy as np
import pytest

import amp
from tests.numerics import DATA, recorded

RULES = {"sgd": amp.optim.SGD, "adam": amp.optim.Adam, "adamw": amp.optim.AdamW}
CASES = [c for c in recorded("optimizers") if c["optimizer"] in RULES and not c["wrapper"]]


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_the_masters_follow_pytorchs_trajectory(case, dtype, backend):
    with np.load(DATA / "optimizers.npz") as file:
        init, grads, expected = (
            [file[k] for k in case[key]] for key in ("init", "grads", "params")
        )
    hyper = dict(case["hyper"])
    if "beta1" in hyper:
        hyper["betas"] = (hyper.pop("beta1"), hyper.pop("beta2"))
    rule = RULES[case["optimizer"]](**hyper)
    opt = amp.MixedPrecision(rule, init, dtype=dtype, clip_norm=case["clip_global_norm"])
    for t in range(case["steps"]):
        opt.step([g[t] * opt.scale for g in grads], scaled=True)
        for master, working, wanted in zip(opt.master, opt.params, expected, strict=True):
            np.testing.assert_allclose(master, wanted[t], rtol=1e-6, atol=1e-6)
            stored = master.astype(dtype if master.ndim > 1 else np.float32)
            np.testing.assert_array_equal(working, stored, strict=True)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: amp.optim.SGD(-1), "lr must be finite and at least 0"),
        (lambda: amp.optim.SGD(1, nesterov=True), "needs a momentum"),
        (lambda: amp.optim.Adam(betas=(0.9, 1)), "betas"),
        (lambda: amp.optim.Adam(eps=0), "eps"),
        (lambda: amp.optim.AdamW(weight_decay=np.nan), "weight_decay"),
    ],
)
def test_a_bad_hyperparameter_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
