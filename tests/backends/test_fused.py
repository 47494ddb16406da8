"""Generated fused kernels on each instruction set, against the same ops run one by one."""

import numpy as np
import pytest

import amp
from amp.primitives import PRIMITIVES, Kind
from tests.compiling.programs import assert_identical
from tests.numerics import BF16


# It comes first because `isa` stays in force to the end of the module, and ends as "portable".
def test_every_elementwise_op_fuses_to_within_the_c_librarys_error():
    ops = [op for op in PRIMITIVES.values() if op.scalar and op.kind is Kind.ELEMENTWISE]
    ops.remove(PRIMITIVES["cast"])

    def function(*xs):
        return [op(*xs[: len(op.operands)]) for op in ops]

    xs = np.random.default_rng(0).uniform(-2, 2, (4, 64)).astype(np.float32)
    xs[0, :4] = 0, np.inf, -np.inf, np.nan
    eager = amp.autocast(enabled=False)(function)
    for op, found, expected in zip(ops, amp.compile(function)(*xs), eager(*xs), strict=True):
        np.testing.assert_allclose(found, expected, rtol=8 * 2.0**-23, err_msg=op.name, strict=True)


def test_every_16_bit_value_rounds_alike_in_registers_and_in_memory(isa):
    def function(halves, brains):
        return [(x * 1.7 + x * x, (x > 1) | (x != x)) for x in (halves, brains)]

    bits = np.arange(2**16, dtype=np.uint16)
    arguments = bits.view(np.float16), bits.view(BF16)
    assert_identical(
        amp.compile(function)(*arguments), amp.autocast(enabled=False)(function)(*arguments)
    )


@pytest.mark.parametrize("columns", [5, 77])
def test_tails_strides_folds_and_epilogues(isa, columns):
    @amp.autocast("bfloat16")
    def function(x, w):
        h = np.maximum(x @ w + w[0], 0)
        shifted = h - h.max(-1, keepdims=True)
        return shifted * shifted.sum(-1, keepdims=True), shifted.sum(0), h.T[::-1] + 1, h.min()

    rng = np.random.default_rng(0)
    x, w = (rng.integers(-2, 3, shape).astype(np.float32) for shape in ((900, 40), (40, columns)))
    assert_identical(amp.compile(function)(x, w), function(x, w))


def test_a_chain_of_bfloat16_ops_rounds_each_to_even_and_keeps_every_nan(isa):
    def chain(x, wide):
        return x * np.array(1.5, BF16) + wide.astype(BF16) * np.array(3, BF16)

    x = np.arange(1 << 16, dtype=np.uint16).view(BF16)
    wide = np.random.default_rng(0).integers(1 << 32, size=x.size, dtype=np.uint32)
    wide[:4] = 0x7FFFFFFF, 0xFFFFFFFF, 0x7F800001, 0x7F7FFFFF
    wide = wide.view(np.float32)
    with np.errstate(all="ignore"):
        expected = chain(x, wide).astype(np.float32)  # by ml_dtypes
    np.testing.assert_array_equal(amp.compile(chain)(x, wide).astype(np.float32), expected)
