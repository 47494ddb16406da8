"""Recipes on CuPy arrays, eagerly and in a compiled program that is replayed."""

import numpy as np
import pytest

import amp
from amp.base.devices import to_host
from tests.recipes import along_rows, assert_rounded_once, products

each_mode = pytest.mark.parametrize("mode", [lambda f: f, amp.compile], ids=["eager", "compiled"])


def arrays(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape).astype(np.float16) for shape in shapes]


@each_mode
@pytest.mark.parametrize("recipe", ["float8", "float8_blockwise", "nvfp4", "int8"])
def test_all_three_products_are_rounded(cp, mode, recipe):
    x, w, g = arrays((2, 20, 140), (140, 24), (2, 20, 24))
    layer = mode(amp.autocast("float16", matmul=recipe)(lambda x, w: x @ w))
    for _ in range(3):  # The second call captures a CUDA graph.
        y, pullback = amp.vjp(layer, cp.asarray(x), cp.asarray(w))
        actual = y, *pullback(cp.asarray(g))
    for result, exact in zip(actual, products(x, w, g, recipe), strict=True):
        assert_rounded_once(to_host(result), exact)


@each_mode
def test_a_packed_weight_meets_a_fake_quantised_input(cp, mode):
    x, w = (a.astype(np.float32) for a in arrays((6, 70), (70, 24)))
    model = mode(amp.autocast("float32")(lambda x, w: amp.ops.fake_quantize(x, bits=5) @ w))
    result = model(cp.asarray(x), amp.ops.pack_int8(cp.asarray(w)))
    expected = amp.ops.fake_quantize(x, bits=5) @ along_rows(w.T, "int8").T
    assert_rounded_once(to_host(result), expected)
