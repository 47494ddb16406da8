import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import amp
from amp import ops
from amp.primitives import im2col
from tests.numerics import BF16, assert_agrees_with_pytorch


def random_case(seed, transposed):
    rng = np.random.default_rng(seed)
    rank = rng.integers(2 if transposed else 1, 4)
    kernel, stride, dilation = rng.integers(1, 4, (3, rank))
    groups, inputs, outputs, batch = rng.integers(1, 4, 4).tolist()
    options = {"stride": stride, "dilation": dilation, "padding": rng.integers(0, 3, rank)}
    space = (kernel - 1) * dilation + rng.integers(1, 6, rank)
    if transposed:
        options["output_padding"], space = rng.integers(stride), rng.integers(5, 7, rank)
    weight = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
    shapes = [(batch, groups * inputs, *space), (*weight, *kernel), groups * outputs]
    options = {name: value.tolist() for name, value in options.items()} | {"groups": groups}
    ours = getattr(ops, f"conv{rank}d_transpose" if transposed else f"conv{rank}d")
    theirs = getattr(F, f"conv_transpose{rank}d" if transposed else f"conv{rank}d")
    return (
        lambda *arrays: ours(*arrays, **options),
        lambda *tensors: theirs(*tensors, **options),
        [rng.integers(-8, 8, shape) / 4 for shape in shapes],
    )


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("seed", range(30))
def test_any_geometry_agrees_with_pytorch_however_it_is_tiled(
    seed, transposed, backend, monkeypatch
):
    monkeypatch.setattr(im2col, "_FEW_CHANNELS", [0, 8][seed % 2])
    monkeypatch.setattr(im2col, "TILE_BYTES", [1 << 10, 1 << 13, 1 << 23][seed % 3])
    ours, theirs, arrays = random_case(seed, transposed)
    assert_agrees_with_pytorch(ours, theirs, *arrays)
    # These sums are exact in float32, so a result that is rounded once has no other error.
    exact = theirs(*map(torch.tensor, arrays)).numpy()
    for dtype in (np.float32, np.float16, ml_dtypes.bfloat16):
        result = ours(*(x.astype(dtype) for x in arrays))
        np.testing.assert_array_equal(result, exact.astype(dtype), strict=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BF16])
@pytest.mark.parametrize(("inputs", "outputs", "stride"), [(3, 20, 2), (37, 70, 1), (128, 33, 2)])
def test_many_channels_and_their_gradients_are_exact(inputs, outputs, stride, dtype):
    rng, side = np.random.default_rng(0), -(-19 // stride)
    shapes = (5, inputs, 19, 19), (outputs, inputs, 3, 3), (5, outputs, side, side)
    x, w, g = (rng.integers(-2, 3, shape) / 2 for shape in shapes)
    tensors = [torch.tensor(array, requires_grad=True) for array in (x, w)]
    expected = F.conv2d(*tensors, stride=stride, padding=1)
    expected = expected.detach(), *torch.autograd.grad(expected, tensors, torch.tensor(g))
    y, pullback = amp.vjp(
        lambda x, w: ops.conv2d(x, w, stride=stride, padding=1), x.astype(dtype), w.astype(dtype)
    )
    for ours, theirs in zip((y, *pullback(g.astype(dtype))), expected, strict=True):
        np.testing.assert_array_equal(ours, theirs.numpy().astype(dtype), strict=True)


def test_under_autocast_the_operands_are_narrowed_but_the_bias_is_not(backend):
    x, w, b = np.full((1, 1, 2048), 1.001), np.full((1, 1, 1), 256.0), np.array([1.001], np.float32)
    y, pullback = amp.vjp(amp.autocast("bfloat16")(ops.conv1d), x, w, b)
    np.testing.assert_array_equal(y, np.full(x.shape, 258, BF16), strict=True)
    cotangent = np.ones_like(y)
    cotangent[..., 0] = 2
    assert pullback(cotangent)[2] == 2049


def test_an_empty_batch(backend):
    x, w = np.ones((0, 2, 4, 4), np.float32), np.ones((3, 2, 3, 3), np.float32)
    dx, dw = amp.grad(lambda x, w: ops.conv2d(x, w, padding=1).sum(), (0, 1))(x, w)
    assert (dx.shape, dw.shape, dw.any()) == (x.shape, w.shape, False)


@pytest.mark.parametrize("shape", [(16, 8, 96, 96), (1, 8, 48, 48, 48)])
def test_scratch_memory_is_bounded(shape, monkeypatch):
    monkeypatch.setattr(im2col, "TILE_BYTES", 1 << 18)
    x, rank = np.ones(shape, np.float32), len(shape) - 2
    w, conv = np.ones((8, 8, *[3] * rank), np.float32), getattr(ops, f"conv{rank}d")
    gradient = amp.grad(lambda x, w: conv(x, w, padding=1).sum(), (0, 1))
    tracemalloc.start()
    gradient(x, w)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * x.nbytes + 6 * im2col.TILE_BYTES  # a whole unfold would be 9 or 27 times x


X, W = np.ones((1, 4, 5, 5)), np.ones((6, 4, 3, 3))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.conv2d(X[0], W), "x must have 4 axes"),
        (lambda: ops.conv2d(X, W, groups=2), "4 channels, but the weight and groups take 8"),
        (lambda: ops.conv2d(X, W, groups=4), "does not divide into 4 groups"),
        (lambda: ops.conv2d(X, W, np.ones(4)), "bias has shape"),
        (lambda: ops.conv2d(X, W, dilation=3), "does not fit"),
        (lambda: ops.conv2d(X, W, stride=0), "stride"),
        (lambda: ops.conv2d(X, W, padding=[1, 1, 1]), "padding"),
        (lambda: ops.conv2d(X, W, padding="full"), "unknown padding"),
        (lambda: ops.conv2d(X, W, data_format="NHCW"), "unknown data_format"),
        (lambda: ops.conv2d_transpose(X, W), "4 channels"),
        (lambda: ops.conv2d_transpose(X, W[:4], padding=4), "crops the result to nothing"),
        (lambda: ops.unfold(X, 6), "does not fit"),
        (lambda: ops.max_pool2d_with_index(X, 2, padding=2), "whole window"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("seed", range(20))
def test_pooling_agrees_with_pytorch(seed):
    rng = np.random.default_rng(seed)
    size, stride = rng.integers(1, 5, (2, 2)).tolist()
    options = {"stride": stride, "padding": [int(rng.integers(n // 2 + 1)) for n in size]}
    x = rng.choice([-np.inf, 0, 1, 2], (2, 2, *rng.integers(4, 9, 2)))
    for ceil_mode in (False, True):
        ours = ops.max_pool2d_with_index(x, size, ceil_mode=ceil_mode, **options)
        theirs = F.max_pool2d_with_indices(torch.tensor(x), size, ceil_mode=ceil_mode, **options)
        np.testing.assert_equal(ours, [part.numpy() for part in theirs])
    assert_agrees_with_pytorch(
        lambda x: ops.avg_pool2d(x, size, **options),
        lambda x: F.avg_pool2d(x, size, **options),
        rng.random(x.shape),
    )


def test_a_nan_is_not_pooled_away():
    value, index = ops.max_pool2d_with_index(np.array([[[[1, np.nan], [5, 2]]]]), 2)
    assert (np.isnan(value.item()), index.item()) == (True, 1)
