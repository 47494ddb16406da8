import tracemalloc

import numpy as np
import pytest

import amp
from amp.optim import SGD, AdamW
from tests.numerics import BF16

HALVES = [np.dtype(np.float16), BF16]


def stochastic(start, dtype, **options):
    return amp.MixedPrecision(
        SGD(1), start, dtype=dtype, weights="stochastic", scaler=None, **options
    )


def walked(weights, dtype, shape=(1, 1), start=1.0, update=1e-4):
    params = [np.full(shape, start)]
    opt = amp.MixedPrecision(SGD(update), params, dtype=dtype, weights=weights, scaler=None)
    for _ in range(1000):
        opt.step([np.ones(shape, np.float32)])
    return opt


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(("start", "update"), [(1.0, 1e-4), (1e-3, 1e-7)])
def test_kahan_follows_updates_that_plain_rounding_loses(dtype, start, update):
    plain = np.array(start, dtype)
    assert (np.float32(plain) - np.float32(update)).astype(dtype) == plain
    opt = walked("kahan", dtype, start=start, update=update)
    assert opt.master[0].item() == pytest.approx(0.9 * start, rel=1e-4)
    assert opt.params[0] == np.array(0.9 * start, dtype)


@pytest.mark.parametrize("dtype", HALVES)
def test_stochastic_rounding_follows_them_as_a_binomial_walk(dtype):
    (w,) = walked("stochastic", dtype, (64, 64)).master
    spacing = 2.0**-11 if dtype == np.float16 else 2.0**-8
    p = 1e-4 / spacing
    deviation = spacing * np.sqrt(1000 * p * (1 - p))
    assert abs(w.mean() - 0.9) < 4 * deviation / 64
    # Random bits that repeated between steps would widen this, and between weights narrow it.
    assert w.std() == pytest.approx(deviation, rel=0.05)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("x", [1.0003, -1.9999, 3e-6, -1e-8, 1000.1, 0.75])
def test_stochastic_rounding_has_no_bias(dtype, x, backend):
    x, n = float(np.float32(x)), 256
    opt = stochastic([np.zeros((n, n))], dtype)
    opt.step([np.full((n, n), -x)])
    with np.errstate(invalid="ignore"):
        grid = np.arange(2**16, dtype=np.uint16).view(dtype).astype(np.float64)
    below, above = grid[grid <= x].max(), grid[grid >= x].min()
    w = np.float64(opt.params[0])
    assert set(np.unique(w)) <= {below, above}
    assert abs(w.mean() - x) <= 4 * np.sqrt((x - below) * (above - x)) / n


def test_the_seed_and_nothing_else_decides_the_rounding():
    def rounded(seed):
        opt = stochastic([np.ones((32, 32)), np.ones((32, 32))], BF16, seed=seed)
        opt.step([np.full((32, 32), 2.0**-9)] * 2)
        return opt.master

    first, second = rounded(0)
    np.testing.assert_equal(rounded(0), [first, second])
    for other in (second, rounded(1)[0], rounded(2**64)[0]):
        assert 0.4 < (first != other).mean() < 0.6


@pytest.mark.parametrize(
    ("weights", "expected"), [("master", 14), ("kahan", 12), ("stochastic", 10), ("float32", 12)]
)
def test_bytes_for_each_parameter(weights, expected):
    def build():
        return amp.MixedPrecision(AdamW(), params, dtype="bfloat16", weights=weights)

    params = [np.ones((1000, 1000), np.float32)]
    build()
    tracemalloc.start()
    try:
        opt = build()
        opt.step(params)
        held, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert expected <= held / 1e6 <= peak / 1e6 < expected + 0.1


@pytest.mark.parametrize("weights", ["kahan", "stochastic"])
def test_a_weight_that_leaves_float16_is_named(weights, backend):
    with pytest.raises(ValueError, match=r"'w' reaches 1e\+05"):
        amp.MixedPrecision(SGD(1), {"w": np.full((1, 1), 1e5)}, weights=weights)
    opt = amp.MixedPrecision(SGD(1e5), {"w": np.ones((1, 1))}, weights=weights, scaler=None)
    opt.minimize(lambda p: (p["w"] @ p["w"]).sum())
    with pytest.raises(amp.NonFiniteError, match=r"'w' holds an inf.*keep_fp32"):
        opt.minimize(lambda p: (p["w"] @ p["w"]).sum())
