"""Every backend's optimizer kernels against the reference. `kernels` is the one under test."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from amp.backends import cpu, reference
from amp.backends.updates import (
    STATE,
    Method,
    Rule,
    Scaling,
    ScalingRule,
    Settings,
    Storage,
    Weight,
    Weights,
)
from tests.numerics import BF16, recorded

F16, F32 = np.dtype(np.float16), np.dtype(np.float32)
FORMATS = st.sampled_from([F32, F16, BF16])
SIZES = st.sampled_from([0, 1, 7, 255, 257, 1000, 70001])
SPECIALS = [0.0, 1e-40, 6e-8, 3e38, math.inf, -math.inf, math.nan]
TABLES = st.lists(st.tuples(SIZES, FORMATS, st.sampled_from(SPECIALS)), min_size=1, max_size=6)
NARROW = [(s, d) for s in (Storage.MASTER, Storage.KAHAN, Storage.STOCHASTIC) for d in (F16, BF16)]
LAYOUTS = [(Storage.FLOAT32, F32), *NARROW]
SCALING = ScalingRule(True, 2, 1, 2.0, 0.5, 1.0)


@pytest.fixture(scope="module")
def kernels(isa):
    return cpu.multi_tensor


def gradients(table, seed=0):
    rng, grads = np.random.default_rng(seed), []
    for size, dtype, special in table:
        g = rng.standard_normal(size)
        g[-1:] = special
        with np.errstate(over="ignore"):
            grads.append(g.astype(dtype))
    return grads


def sent(kernels, arrays):
    """Every other array starts one element into its allocation, where no vector load is aligned."""
    padded = [np.concatenate([np.zeros(i % 2, x.dtype), x]) for i, x in enumerate(arrays)]
    return [kernels.upload(x)[i % 2 :] for i, x in enumerate(padded)]


def weight(kernels, size, storage, dtype, state=(), **fields):
    def zeros(dtype):
        return kernels.allocate([(size,)], np.dtype(dtype))[0]

    backing = {Storage.MASTER: F32, Storage.KAHAN: np.int16}.get(storage)
    arrays = {name: zeros(F32) for name in state}
    return Weight(
        zeros(dtype), zeros(backing) if backing else None, storage=storage, **arrays, **fields
    )


def new_scaling(kernels, scale):
    return Scaling(*map(kernels.upload, (np.array(scale, F32), np.array(0), np.array(0))))


def trained(kernels, rule, table, steps=3):
    """All the state after some steps, of which the second overflows."""
    weights = Weights(
        weight(kernels, size, *layout, STATE, decays=i % 3 > 0, position=2**32 - 100 + 1000 * i)
        for i, (size, _, layout) in enumerate(table)
    )
    start = gradients([(size, F32, 1e-6) for size, *_ in table], seed=99)
    kernels.assign(weights, sent(kernels, start))
    scaling, counters, verdicts = new_scaling(kernels, 8), kernels.upload(np.zeros(4, np.int64)), []
    for step in range(steps):
        last = math.inf if step == 1 else 0.0
        grads = sent(kernels, gradients([(size, dtype, last) for size, dtype, _ in table], step))
        squares = kernels.squared_norms([*grads, kernels.upload(np.ones((), F32))])
        settings = Settings(rule, SCALING, lambda: 0.01, scaled=True)
        plan, verdict = kernels.decide(settings, scaling, counters, squares)
        trust = kernels.trust_norms(plan, grads, weights) if rule.method is Method.LAMB else None
        kernels.update(rule.method, plan, grads, weights, trust)
        verdicts.append(kernels.fetch(verdict).get()[0])
    arrays = [x for w in weights.rows for x in w[: 2 + len(STATE)] if x is not None]
    state = [*arrays, *kernels.values(weights), *scaling, counters]
    return [np.float32(kernels.download(x)) for x in state], verdicts


def assert_same_training(kernels, *arguments):
    state, verdicts = trained(kernels, *arguments)
    expected_state, expected_verdicts = trained(reference.multi_tensor, *arguments)
    np.testing.assert_allclose(verdicts, expected_verdicts, rtol=1e-12)
    np.testing.assert_equal(state, expected_state)


@settings(max_examples=20)
@given(TABLES)
def test_each_norm_is_the_sum_of_that_arrays_squares(kernels, table):
    grads = gradients(table)
    expected = [math.fsum(np.float64(g) ** 2) for g in grads]
    squares = kernels.squared_norms(sent(kernels, grads))
    np.testing.assert_allclose(kernels.download(squares), expected, rtol=1e-12)


@settings(max_examples=10)
@given(TABLES)
def test_accumulation_unscales_and_adds_in_float32(kernels, table):
    first, second = gradients(table), gradients(table, seed=1)
    sums = sent(kernels, [np.full(g.shape, np.nan, F32) for g in first])
    kernels.accumulate(
        sums, sent(kernels, first), 0.5, kernels.upload(np.array(4, F32)), first=True
    )
    kernels.accumulate(sums, sent(kernels, second), 0.25, first=False)
    for total, a, b in zip(sums, first, second, strict=True):
        np.testing.assert_equal(kernels.download(total), np.float32(a) / 8 + np.float32(b) / 4)


@pytest.mark.parametrize("method", Method)
@pytest.mark.parametrize("wrapped", [False, True])
def test_a_step_in_every_storage_equals_the_reference(kernels, method, wrapped):
    rule = Rule(method, 0.01, 0.1, 0.9, 0.95, 1e-8, clip_norm=3.0, seed=2**32 - 1)
    if wrapped:
        rule = rule._replace(alpha=0.3, period=2, window_rate=0.7, min_window=2, max_window=3)
    sizes, formats = [300, 0, 257, 1, 70001, 1000, 7, 4096], [F32, F16, BF16]
    table = [
        (sizes[(i + method) % 8], formats[(i // 7 + i) % 3], layout)
        for i, layout in enumerate(LAYOUTS * 2)
    ]
    assert_same_training(kernels, rule, table, 6 if wrapped else 3)


def test_an_update_too_large_for_the_cache_equals_the_reference(isa):
    table = [(3, F32, (Storage.MASTER, BF16)), ((1 << 22) + 5, BF16, (Storage.MASTER, F16))]
    assert_same_training(cpu.multi_tensor, Rule(Method.MOMENTUM, beta1=0.9), table, 1)


@pytest.mark.parametrize("trace", recorded("loss_scaling")["traces"], ids=lambda t: t["name"])
def test_the_scale_of_a_step_follows_paddles_traces_exactly(kernels, trace):
    c = trace["config"]
    ratios = (float(np.float32(c[name])) for name in ("incr_ratio", "decr_ratio"))
    rule = ScalingRule(True, c["incr_every_n_steps"], c["decr_every_n_nan_or_inf"], *ratios, 1.0)
    scaling = new_scaling(kernels, c["init_loss_scaling"])
    counters = kernels.upload(np.zeros(4, np.int64))
    for step in trace["steps"]:
        squares = kernels.upload(np.array([math.nan if step["found_inf"] else 1.0, 0.0]))
        settings = Settings(Rule(Method.SGD), rule, lambda: 1, scaled=True)
        kernels.decide(settings, scaling, counters, squares)
        assert kernels.fetch(*scaling).get() == (
            step["scale"],
            step["good_steps"],
            step["bad_steps"],
        )


@pytest.mark.parametrize("dtype", [F16, BF16])
@pytest.mark.parametrize("under_test", [False, True])
def test_kahan_storage_rounds_to_nearest_and_gives_the_float32_back(kernels, under_test, dtype):
    kernels = kernels if under_test else reference.multi_tensor
    halves = np.arange(2**16, dtype=np.uint16).view(dtype).astype(F32).view(np.uint32)
    tie = 1 << (12 if dtype == F16 else 15)
    offsets = np.array([0, 1, tie - 1, tie, tie + 1, 2 * tie - 1], np.uint32)
    x = (halves[:, None] + offsets).ravel().view(F32)
    weights = Weights([weight(kernels, x.size, Storage.KAHAN, dtype)])
    kernels.assign(weights, [kernels.upload(x)])
    (value,) = kernels.values(weights)
    working, held = np.float32(kernels.download(weights.working[0])), kernels.download(value)

    with np.errstate(all="ignore"):
        exact = ~(np.abs(x) < 2.0**-15) | (dtype == BF16)
        np.testing.assert_array_equal(working[exact], np.float32(x.astype(dtype))[exact])
        np.testing.assert_array_equal(working, np.float32(held.astype(dtype)))
        finite = np.isfinite(working)
        error = np.abs(held - x)[finite]
    if dtype == F16:
        assert (error <= np.where(exact[finite], 0, 2.0**-39)).all()
    else:
        is_tie = x[finite].view(np.uint32) & 0xFFFF == tie
        assert (error <= np.where(is_tie, np.spacing(np.abs(x[finite])), 0)).all()
    kernels.assign(weights, [value])  # as a checkpoint does
    np.testing.assert_array_equal(kernels.download(kernels.values(weights)[0]), held)
    np.testing.assert_array_equal(np.float32(kernels.download(weights.working[0])), working)


@settings(max_examples=10)
@given(TABLES)
def test_unscaling_finds_any_inf_and_then_all_is_zeroed(kernels, table):
    grads = gradients(table)
    held = sent(kernels, grads)
    unscaled, found_inf = kernels.unscale(held, kernels.upload(np.array(0.5, F32)))
    kernels.zero_if(found_inf, held)
    with np.errstate(over="ignore"):
        expected = [np.float32(g) * 2 for g in grads]
    np.testing.assert_equal(list(map(kernels.download, unscaled)), expected)
    finite = all(np.isfinite(x).all() for x in expected)
    assert bool(found_inf) is not finite
    for x, g in zip(held, grads, strict=True):
        np.testing.assert_equal(np.float32(kernels.download(x)), np.float32(g) if finite else 0)
