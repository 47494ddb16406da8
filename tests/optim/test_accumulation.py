import numpy as np
import pytest

import amp
from amp.optim import SGD, AdamW


def accumulating(rule=None, **options):
    scaler = amp.LossScaler(1024)
    return amp.MixedPrecision(
        rule or SGD(1), {"w": np.zeros((1, 1))}, scaler=scaler, accumulate=2, **options
    )


def loss(params, x):
    return (np.full((1, 1), x) @ params["w"]).sum()


def test_the_mean_of_the_micro_gradients_is_applied(backend):
    opt = accumulating()
    first = opt.minimize(loss, 0.5)
    assert (first.applied, first.skipped, first.grad_norm, first.scale) == (
        False,
        False,
        None,
        1024,
    )
    assert (first.loss, opt.master["w"]) == (0, 0)
    second = opt.minimize(loss, 1.5)
    assert (second.applied, second.grad_norm, opt.master["w"]) == (True, 1, -1)


def test_scaled_and_unscaled_gradients_may_be_mixed(backend):
    opt = accumulating()
    opt.step({"w": np.full((1, 1), 512, np.float16)}, scaled=True)
    opt.step({"w": np.full((1, 1), 1.5)}, scaled=False)
    assert opt.master["w"] == -1


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("bad", "nonfinite"),
    [(lambda p, x: loss(p, 1e4), ("w",)), (lambda p, x: loss(p, x) + np.nan, ())],
    ids=["gradient", "loss"],
)
def test_one_inf_skips_the_whole_step_once(bad, nonfinite, order, backend):
    opt = accumulating()
    first, second = (opt.minimize(fn, 1.0) for fn in (bad, loss)[::order])
    assert (first.skipped, second.skipped, second.nonfinite) == (False, True, nonfinite)
    assert (opt.scale, opt.master["w"]) == (512, 0)
    assert [opt.minimize(loss, x).applied for x in (0.5, 1.5)] == [False, True]
    assert opt.master["w"] == -1


def test_the_sum_is_kept_in_float32(backend):
    opt = amp.MixedPrecision(SGD(1), [np.zeros((1, 1))], dtype="bfloat16", accumulate=512)
    for _ in range(512):  # bfloat16 cannot add 1 to 256
        opt.step([np.ones((1, 1), opt.params[0].dtype)])
    assert opt.master[0] == -1


def test_micro_batches_train_as_the_whole_batch_does():
    rng = np.random.default_rng(0)
    w, batches = rng.standard_normal((4, 2)), rng.standard_normal((5, 12, 4))

    def trained(parts):
        rule = AdamW(lambda step: 0.1 / (step + 1))
        opt = amp.MixedPrecision(rule, w, dtype="float32", clip_norm=1, accumulate=parts)
        for x in batches.reshape(5 * parts, -1, 4):
            opt.minimize(lambda w, x: np.mean((x @ w) ** 2), x)
        return opt.master

    np.testing.assert_allclose(trained(3), trained(1), rtol=1e-5)


def test_a_schedule_that_raises_loses_no_gradient_and_counts_none_twice():
    rates = iter([np.nan, 1])
    opt = accumulating(SGD(lambda _: next(rates)))
    opt.minimize(loss, 0.5)
    with pytest.raises(ValueError, match="learning rate of step 0"):
        opt.minimize(loss, 1.5)
    assert opt.minimize(loss, 1.5).applied
    assert opt.master["w"] == -1
