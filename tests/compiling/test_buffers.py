"""A buffer is written over only once nothing will read it."""

import numpy as np

import amp
from tests.compiling.programs import assert_identical


def early_store(p):
    """The double is stored in the first sweep along a row, and the last sweep loads `p` again."""
    double = p * 2
    return [double, p - double.max(-1, keepdims=True)]


def test_a_kernel_does_not_store_over_what_it_has_yet_to_load():
    kernels = [
        early_store,
        lambda p: [p - p.sum(-1, keepdims=True), p + 1],
        lambda p: [p + p.T],
        lambda p: [p[::-1] * 2],
        lambda p: [p - p[:1]],
    ]

    def function(xs, w):
        # The products come first, so that no kernel is an epilogue.
        products = [x @ w for x in xs]
        return [y @ w for kernel, p in zip(kernels, products, strict=True) for y in kernel(p)]

    *xs, w = np.random.default_rng(0).integers(-2, 3, (len(kernels) + 1, 70, 70)).astype(np.float32)
    assert_identical(amp.compile(function)(xs, w), function(xs, w))
