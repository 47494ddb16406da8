"""Generated fused kernels on each instruction set, against the same ops run one by one."""

import numpy as np
import pytest

import amp
from tests.compiling.programs import assert_identical
from tests.numerics import BF16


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
