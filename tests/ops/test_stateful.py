"""The ops that keep running statistics or draw random numbers."""

import numpy as np
import pytest
import scipy.stats
import torch
import torch.nn.functional as F

import amp
from amp import ops
from tests.numerics import BF16, assert_agrees_with_pytorch


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_and_its_running_statistics_agree_with_pytorch(rng, training):
    x, (weight, bias, *running) = 3 + rng.standard_normal((4, 3, 2, 5)), rng.random((4, 3))
    expected = [torch.tensor(statistic) for statistic in running]
    assert_agrees_with_pytorch(
        lambda x, w, b: ops.batch_norm(x, *running, w, b, training=training, momentum=0.3),
        lambda x, w, b: F.batch_norm(x, *(s.clone() for s in expected), w, b, training),
        *(x, weight, bias),
    )
    F.batch_norm(torch.tensor(x), *expected, training=training, momentum=0.3)
    np.testing.assert_allclose(running, np.stack(expected))


def test_batch_norm_stays_in_16_bits_with_statistics_beyond_their_range(backend):
    x, mean, var = np.array([[[-400], [400]]], np.float16), np.zeros(1), np.ones(1)
    normalise = amp.autocast(lambda *args: ops.batch_norm(*args, training=True, data_format="NLC"))
    np.testing.assert_array_equal(normalise(x, mean, var), np.sign(x), strict=True)
    assert var == pytest.approx(0.9 + 0.1 * 320000)
    normalise(x * np.inf, mean, var)
    assert var == pytest.approx(0.9 + 0.1 * 320000)


@pytest.mark.parametrize("axis", [None, 0])
def test_fake_quantize_agrees_with_pytorch(rng, axis, backend):
    x = rng.standard_normal((3, 50), np.float32)
    steps = np.broadcast_to(np.abs(x).max(None if axis is None else 1) / 7, 3)
    expected = torch.fake_quantize_per_channel_affine(
        torch.tensor(x), torch.tensor(steps), torch.zeros(3, dtype=torch.int32), 0, -7, 7
    )
    result, pullback = amp.vjp(lambda x: ops.fake_quantize(x, bits=4, axis=axis), x)
    np.testing.assert_allclose(result, expected, rtol=1e-6)
    np.testing.assert_array_equal(pullback(x)[0], x)
    assert not ops.fake_quantize(0 * x, axis=axis).any()


def test_a_moving_average_scale_learns_in_training_and_then_clips():
    scale = np.zeros(())
    with pytest.raises(ValueError, match="still zero"):
        ops.fake_quantize(np.ones(1), scale, momentum=0.25, training=False)
    for largest in (4, -8):
        ops.fake_quantize(np.array([largest], BF16), scale, momentum=0.25)
    x = np.array([-9.0, 2.0, 3.0])
    result, pullback = amp.vjp(
        lambda x: ops.fake_quantize(x, scale, bits=2, momentum=0.25, training=False), x
    )
    assert (scale, result.tolist(), pullback(np.ones(3))[0].tolist()) == (5, [-5, 0, 5], [0, 1, 1])


@pytest.mark.parametrize(("dtype", "most"), [("float16", 2049), ("bf16", 257), ("int8", 128)])
def test_randperm_counts_as_far_as_its_dtype_can(rng, dtype, most):
    order = ops.randperm(most, rng=rng, dtype=dtype).astype(int).tolist()
    assert order != sorted(order) == list(range(most))
    with pytest.raises(ValueError, match="counts exactly only"):
        ops.randperm(most + 1, rng=rng, dtype=dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BF16])
def test_uniform_fills_in_place_evenly_and_within_its_bounds(dtype):
    first, second = np.zeros((2, 2, 5000), dtype)
    assert ops.uniform_(first, min=0.1, max=0.7, rng=np.random.default_rng(1)) is first
    ops.uniform_(second, min=0.1, max=0.7, rng=np.random.default_rng(1))
    draws = np.float64(first).ravel()
    assert 0.1 <= draws.min() < draws.max() < 0.7
    assert scipy.stats.kstest(draws, "uniform", (0.1, 0.6)).pvalue > 0.01
    np.testing.assert_array_equal(first, second)


def test_a_given_scale_is_learnt_as_pytorch_learns_it(rng):
    x = rng.choice([-1, 1], 50) * np.r_[rng.uniform(0, 1.3, 40), rng.uniform(2, 3, 10)]
    step = torch.tensor([0.2], requires_grad=True)
    torch._fake_quantize_learnable_per_tensor_affine(
        torch.tensor(x).float(), step, torch.zeros(1), -7, 7
    ).sum().backward()
    gradient = amp.grad(lambda step: ops.fake_quantize(x, 7 * step, bits=4).sum())(0.2)
    assert gradient == pytest.approx(step.grad.item(), rel=1e-4)
