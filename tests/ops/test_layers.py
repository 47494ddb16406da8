"""Activations, norms and losses, against PyTorch in float64."""

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import amp
from amp import ops
from tests.numerics import BF16, assert_agrees_with_pytorch

TARGETS = np.array([[0, 4, -100], [2, 2, 1]])
LAYERS = {
    "softmax": (lambda x, w: ops.softmax(x, axis=1), lambda x, w: F.softmax(x, 1)),
    "log_softmax": (lambda x, w: ops.log_softmax(x), lambda x, w: F.log_softmax(x, -1)),
    "gelu": (lambda x, w: ops.gelu(x), lambda x, w: F.gelu(x)),
    "gelu_tanh": (
        lambda x, w: ops.gelu(x, approximate="tanh"),
        lambda x, w: F.gelu(x, approximate="tanh"),
    ),
    "silu": (lambda x, w: ops.silu(x), lambda x, w: F.silu(x)),
    "layer_norm": (lambda x, w: ops.layer_norm(x, w, w), lambda x, w: F.layer_norm(x, (5,), w, w)),
    "rms_norm": (lambda x, w: ops.rms_norm(x, w), lambda x, w: F.rms_norm(x, (5,), w, 1e-6)),
    **{
        f"cross_entropy_{how}": (
            lambda x, w, how=how: ops.cross_entropy(x, TARGETS, reduction=how, ignore_index=-100),
            lambda x, w, how=how: F.cross_entropy(x.mT, torch.tensor(TARGETS), reduction=how),
        )
        for how in ("mean", "sum", "none")
    },
}


def inputs(dtype):
    rng = np.random.default_rng(0)
    return (3 * rng.standard_normal((2, 3, 5))).astype(dtype), rng.standard_normal(5).astype(dtype)


@pytest.mark.parametrize(("ours", "theirs"), LAYERS.values(), ids=LAYERS)
def test_values_and_gradients_agree_with_pytorch(ours, theirs):
    assert_agrees_with_pytorch(ours, theirs, *inputs(np.float64))


@pytest.mark.parametrize("dtype", [np.float16, BF16])
@pytest.mark.parametrize(("ours", "theirs"), LAYERS.values(), ids=LAYERS)
def test_a_plain_16_bit_array_keeps_its_dtype_and_is_rounded_once(ours, theirs, dtype, backend):
    result = ours(*inputs(dtype))
    exact = theirs(*(torch.tensor(np.float64(x)) for x in inputs(dtype)))
    assert result.dtype == dtype
    half_ulp = float(ml_dtypes.finfo(dtype).eps) / 2
    np.testing.assert_allclose(np.float64(result), exact, rtol=half_ulp, atol=1e-6)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: ops.cross_entropy(x, TARGETS), IndexError, "target -100 is out of bounds"),
        (lambda x: ops.cross_entropy(x, TARGETS[0]), ValueError, r"targets of shape \(2, 3\)"),
        (lambda x: ops.cross_entropy(x, x), TypeError, "class indices"),
        (lambda x: ops.cross_entropy(x, TARGETS, reduction="avg"), ValueError, "reduction"),
        (lambda x: ops.layer_norm(x, np.ones(3)), ValueError, r"weight has shape \(3,\)"),
        (lambda x: ops.rms_norm(x, normalized_shape=3), ValueError, "not the end"),
        (lambda x: ops.softmax(x, axis=3), IndexError, "axis 3"),
        (lambda x: ops.dropout(x, 1.5, rng=None), ValueError, "between 0 and 1"),
        (lambda x: ops.dropout(x, 0.5, rng=0), TypeError, "default_rng"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call(inputs(np.float32)[0])


def test_dropout_keeps_the_mean_and_masks_alike_in_every_format_and_backward(backend):
    def drop(x):
        return ops.dropout(x, 0.2, rng=np.random.default_rng(0))

    x = np.ones(100_001, np.float32)
    dropped, pullback = amp.vjp(drop, x)
    assert set(dropped) == {0, 1.25}
    assert dropped.mean() == pytest.approx(1, abs=4 * 0.5 / 100_001**0.5)
    np.testing.assert_array_equal(pullback(x)[0], dropped)
    np.testing.assert_array_equal(drop(x.astype(BF16)), dropped.astype(BF16), strict=True)


def test_the_dropout_mask_for_a_seed_never_changes():
    kept = ops.dropout(np.ones((2, 9)), 0.5, rng=np.random.default_rng(0)) > 0
    assert "".join(map(str, kept.ravel().astype(int))) == "101101110100110110"


def test_dropout_draws_afresh_and_only_when_training():
    rng, x = np.random.default_rng(0), np.ones(64)
    assert (ops.dropout(x, 0.5, rng=rng) != ops.dropout(x, 0.5, rng=rng)).any()
    assert ops.dropout(x, 0.5, rng=None, training=False).all()
    assert not ops.dropout(x, 1, rng=rng).any()


@pytest.mark.parametrize(
    "op",
    [
        *(ours for ours, _ in LAYERS.values()),
        lambda x, w: ops.batch_norm(x, training=True),
        lambda x, w: ops.attention(x, x, x),
        lambda x, w: ops.clip_by_norm(x, 1),
    ],
)
def test_bytes_and_lists_give_what_floats_give(op):
    x, w = (np.abs(20 * array).astype(np.uint8) for array in inputs(np.float64))
    expected = op(np.float64(x), np.float64(w))
    np.testing.assert_allclose(op(x, w), expected)
    np.testing.assert_allclose(op(x.tolist(), w.tolist()), expected)
