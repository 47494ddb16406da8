"""Memory is shared, but a buffer is written over only once nothing will read it."""

import tracemalloc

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


def layered_gradients():
    """Return a gradient whose activations, of 1 MiB each, fit in the memory of its results."""

    def loss(weights, x):
        for w in weights:
            x = np.clip(x @ w, -2, 2)
        return x.sum()

    rng = np.random.default_rng(0)
    weights = [np.eye(600, dtype=np.float32)[rng.permutation(600)] * 2 for _ in range(4)]
    return amp.grad(loss), weights, rng.integers(-1, 2, (440, 600)).astype(np.float32) / 16


def test_activations_that_lie_in_an_output_are_dead_before_it_is_written():
    gradient, *arguments = layered_gradients()
    compiled, expected = amp.compile(gradient), gradient(*arguments)
    assert all(x.any() for x in expected)
    assert_identical([compiled(*arguments), compiled(*arguments)], [expected, expected])


def test_equal_constants_are_held_once_while_recording():
    def masked(x):
        for _ in range(16):
            x = x + np.full((512, 512), 2, np.float32)
        return x

    x = np.zeros((512, 512), np.float32)
    amp.compile(masked)(x)  # the kernel is built outside the measurement
    tracemalloc.start()
    found = amp.compile(masked)(x)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (found == 32).all()
    assert peak < 5 * x.nbytes


def test_an_array_that_changes_between_its_uses_gives_two_constants():
    def function(x):
        mask = np.zeros(3, np.float32)
        first = x + mask
        mask[1] = 5
        return first * (x + mask)

    assert amp.compile(function)(np.ones(3, np.float32)).tolist() == [1, 6, 1]


def test_a_compiled_backward_pass_hands_over_its_gradients_without_a_copy():
    gradient = amp.grad(amp.compile(lambda w, x: (x @ w).sum()))
    w, x = np.ones((512, 512), np.float32), np.ones((2, 512), np.float32)
    gradient(w, x)
    tracemalloc.start()
    found = gradient(w, x)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (found == 2).all()
    assert peak < 1.5 * w.nbytes
