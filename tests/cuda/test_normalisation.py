"""The row kernels, forward and backward, against the same formulas in float64."""

import numpy as np
import pytest

import amp
from amp import ops
from amp.base.formats import BFLOAT16, FLOAT16, FLOAT32
from tests.backends.operands import scrambled
from tests.cuda.emulator import KernelFault, in_both_orders
from tests.cuda.layouts import sent

OPS = {
    "softmax": lambda x, weight, bias, targets: ops.softmax(x),
    "log_softmax": lambda x, weight, bias, targets: ops.log_softmax(x),
    "layer_norm": lambda x, weight, bias, targets: ops.layer_norm(x, weight, bias),
    "rms_norm": lambda x, weight, bias, targets: ops.rms_norm(x, weight),
    "cross_entropy": lambda x, weight, bias, targets: ops.cross_entropy(x, targets, ignore_index=1),
}
# Part of a warp, a warp, a block, a block with all its registers in use, and a row that is reread.
ROWS = [(37, FLOAT16), (256, FLOAT32), (1001, BFLOAT16), (9000, FLOAT32), (20_001, FLOAT16)]
SLOW_ROWS = [(n, d) for n in (7, 100, 512, 4096, 50_257) for d in (FLOAT32, FLOAT16, BFLOAT16)]


def ops_and_rows():
    """Yield every op with every row. `make test` pairs each op with two of `ROWS`, in turns."""
    for i, name in enumerate(OPS):
        quick = [ROWS[(i + gap) % len(ROWS)] for gap in (0, 2)]
        for row in ROWS + SLOW_ROWS:
            yield pytest.param(name, *row, marks=() if row in quick else pytest.mark.slow)


def check(cp, function, x, *others, targets=None):
    def run(targets, *floats):
        result, pullback = amp.vjp(lambda *floats: function(*floats, targets), *floats)
        cotangent = np.cos(np.arange(result.size)).reshape(result.shape).astype(x.dtype)
        move = np.asarray if isinstance(floats[0], np.ndarray) else cp.asarray
        return [result, *pullback(move(cotangent.astype(result.dtype)))]

    actual = run(
        cp.asarray(targets) if targets is not None else None, *(sent(cp, a) for a in (x, *others))
    )
    expected = run(targets, *(a.astype(np.float64) for a in (x, *others)))
    # The result rounds once, and softmax's gradient reads it. Float32's own error is in the sums.
    tolerance = {FLOAT32: 2e-5, FLOAT16: 2**-9, BFLOAT16: 2**-6}[x.dtype]
    for got, wanted in zip(actual, expected, strict=True):
        assert (got.dtype, got.shape) == (x.dtype, np.shape(wanted))
        slack = tolerance * np.abs(wanted).max() + (2**-24 if x.dtype == FLOAT16 else 1e-30)
        np.testing.assert_allclose(np.float64(got.get()), wanted, rtol=0, atol=slack)


@pytest.mark.parametrize(("name", "length", "dtype"), list(ops_and_rows()), ids=str)
def test_values_and_gradients(cp, name, length, dtype):
    rng = np.random.default_rng(length)
    shapes = [(2, 3, length) if length < 5000 else (3, length), length, length]
    floats = [scrambled(rng, (3 * rng.standard_normal(shape)).astype(dtype)) for shape in shapes]
    targets = rng.integers(length, size=shapes[0][:-1])
    targets.flat[:2] = length - 1, min(1, length - 1)
    check(cp, OPS[name], *floats, targets=targets)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, _: ops.softmax(x, axis=0),
        lambda x, _: ops.log_softmax(x, axis=(1, 2)),
        lambda x, _: ops.layer_norm(x.transpose(2, 1, 0), normalized_shape=(3, 2)),
    ],
    ids=["a leading axis", "two axes", "transposed, with no weight"],
)
def test_rows_that_are_not_the_last_axis(cp, function):
    check(cp, function, np.random.default_rng(0).standard_normal((2, 3, 40)).astype(FLOAT32))


@pytest.mark.parametrize("name", OPS)
def test_each_op_and_its_gradient_is_one_row_kernel(cp, emulator, name):
    x, weight, targets = cp.ones((2, 256), FLOAT32), cp.ones(256, FLOAT32), cp.zeros(2, int)
    amp.grad(lambda x: OPS[name](x, weight, weight, targets).sum())(x)
    kernel = "amp_row_losses" if name == "cross_entropy" else f"amp_{name}"
    assert [n for n in emulator.names() if n.startswith(kernel)] == [kernel, f"{kernel}_vjp"]
    assert not emulator.synchronisations


def test_masks_and_nans_stay_in_their_own_rows(cp):
    x = np.zeros((4, 256), FLOAT32)
    x[0, 2:], x[1], x[2, 7] = -np.inf, -np.inf, np.nan
    np.testing.assert_array_equal(ops.softmax(cp.asarray(x)).get(), ops.softmax(x))


def test_layer_norm_does_not_cancel_far_from_zero(cp):
    x = (1e4 + np.resize([-1, 1], 256)).astype(FLOAT32)
    assert (ops.layer_norm(cp.asarray(x), epsilon=0).get() == np.resize([-1, 1], 256)).all()


def test_no_result_depends_on_the_order_of_the_threads(cp, emulator):
    x = cp.asarray(np.random.default_rng(0).standard_normal((300, 1001)).astype(BFLOAT16))
    in_both_orders(lambda: amp.grad(lambda x: ops.layer_norm(x).max())(x[:3]))
    in_both_orders(lambda: amp.autocast("float32")(lambda x: x.sum(0))(x))


@pytest.mark.parametrize("target", [-1, 5])
def test_a_target_out_of_bounds_fails_an_assertion_on_the_device(cp, emulator, target):
    with pytest.raises(KernelFault, match="target is out of bounds for the classes"):
        ops.cross_entropy(cp.zeros((1, 5), FLOAT32), cp.asarray([target]))


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT16, BFLOAT16, np.dtype(float)], ids=str)
def test_dropout_has_the_hosts_mask_forward_and_backward(cp, dtype):
    def run(x):
        y, pullback = amp.vjp(lambda x: ops.dropout(x, 0.3, rng=np.random.default_rng(1)), x)
        return y, pullback(x)[0]

    x = np.random.default_rng(0).standard_normal((61, 37)).astype(dtype).T
    for actual, expected in zip(run(sent(cp, x)), run(x), strict=True):
        np.testing.assert_array_equal(actual.get(), expected, strict=True)
