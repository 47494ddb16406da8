"""`autocast(tf32=True)` on the CPU, which rounds the factors of each float32 product."""

import numpy as np
import pytest

import amp

LOST, KEPT = np.float32(1 + 2.0**-12), np.float32(1 + 2.0**-10)
X = np.full((1, 1), LOST)
in_tf32 = amp.autocast("float32", tf32=True)

PRODUCTS = {
    "matmul": lambda x, y: x @ y,
    "einsum": lambda x, y: np.einsum("ij,jk", x, y),
    "addmm": lambda x, y: amp.ops.addmm(0.0, x, y),
    "conv": lambda x, y: amp.ops.conv1d(x[None], y[None])[0],
    "attention": lambda x, y: amp.ops.attention(x, x, y) * amp.ops.attention(y, y, x),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_factors_keep_ten_bits_forward_and_backward(name, backend):
    value, pullback = amp.vjp(in_tf32(PRODUCTS[name]), X, np.full((1, 1), KEPT))
    assert (value.dtype, value.item()) == (np.float32, KEPT)
    assert [g.item() for g in pullback(X)] == [KEPT, 1]


def test_the_sum_and_other_ops_stay_float32(backend):
    x = np.array([[1, 2.0**-20, np.inf, np.nan]], np.float32)
    assert in_tf32(lambda x: x[:, :2] @ np.ones((2, 1)))(x).item() == 1 + 2.0**-20
    np.testing.assert_array_equal(in_tf32(lambda x: np.ones((1, 1)) @ x)(x), x)
    assert in_tf32(lambda x: x * 1)(X) == LOST


def test_it_is_inherited_and_can_be_turned_off():
    def product(x):
        return (x @ np.ones((1, 1))).item()

    def function(x):
        with amp.autocast("float32", tf32=False):
            block = product(x)
        nested = (amp.autocast("float32"), amp.keep_fp32, amp.autocast(enabled=False))
        return [block, *(decorate(product)(x) for decorate in nested)]

    assert in_tf32(function)(X) == [LOST, 1, LOST, LOST]
    assert amp.autocast("float32")(product)(X) == LOST
    with pytest.raises(TypeError, match="tf32"):
        amp.autocast(tf32="yes")


def test_the_audit_compares_tf32_with_float32_and_can_pin_it():
    @amp.autocast("float16", deny="matmul", tf32=True)
    def rotary(positions, frequencies):
        return np.cos(positions @ frequencies)

    arguments = np.arange(3000.0, 3008)[:, None], np.ones((1, 4))
    report = amp.audit(rotary, *arguments)
    assert [finding.op for finding in report.findings] == ["matmul"]
    fixed = amp.autocast(policy=report.policy, tf32=True)(rotary.__wrapped__)
    np.testing.assert_allclose(fixed(*arguments), rotary.__wrapped__(*arguments), atol=1e-6)
