"""Gathers and scatters of one element in each row give NumPy's results once they are fused."""

import numpy as np
import pytest

import amp
from amp import backends
from tests.compiling.classifiers import LOSSES
from tests.compiling.programs import assert_identical

ROWS = np.arange(6)
TARGETS = np.array([0, 36, -1, -37, 5, 20])


def awkward_rows():
    x = np.random.default_rng(0).standard_normal((6, 37)).astype(np.float32)
    x[0], x[1, :-1], x[2, -1], x[3, 0], x[4, 5], x[5, ::2] = (
        -np.inf,
        np.nan,
        np.nan,
        -0.0,
        -np.inf,
        np.inf,
    )
    return x


def written(x, t):
    x = x * 1
    x[ROWS, t] -= 1
    x[ROWS, t - t] = 7
    return x


def indexings(x, t):
    y, cube = x * 1, (x * 1).reshape(2, 3, 37)
    return [
        y[ROWS, t],
        y[ROWS[:, None], t[:, None]],
        np.take_along_axis(cube, t.reshape(2, 3, 1), -1),
        y[ROWS, TARGETS],
        written(x, t),
        # These are not one element of each row in order.
        y[ROWS[::-1], t],
        y[ROWS // 2, t],
        y[ROWS[:, None], t],
        y[ROWS, t[:1]],
        y.T[t, ROWS],
    ]


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_results_are_numpys_with_negative_indices_infinities_and_nans(backend):
    x = awkward_rows()
    with backends.use(backend):
        found = amp.compile(indexings)(x, TARGETS)
    assert_identical(found, indexings(x, TARGETS))
    assert np.signbit(found[0][3])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_infinite_cotangent_reaches_only_its_own_element(dtype):
    x, g = np.ones((6, 37), dtype), np.array([np.inf, np.nan, -0.0, 1, 2, 3], dtype)
    _, pullback = amp.vjp(lambda x: amp.compile(lambda x, t: x[ROWS, t])(x, TARGETS), x)
    expected = np.zeros_like(x)
    np.add.at(expected, (ROWS, TARGETS), g)
    (found,) = pullback(g)
    assert_identical(found, expected)
    assert not np.signbit(found[2]).any()


@pytest.mark.parametrize("target", [37, -38, 2**40])
def test_an_index_out_of_bounds_raises_numpys_error(target):
    targets = np.array([0, 0, target, 0, 0, 0])
    message = f"index {target} is out of bounds for axis 1 with size 37"
    for transform in (lambda f: f, amp.grad):
        with pytest.raises(IndexError, match=message):
            amp.compile(transform(lambda x, t: (x * 2)[ROWS, t].sum()))(awkward_rows(), targets)


def test_a_one_hot_mask_tells_large_integers_apart():
    def masks(t):
        return [t[:, None] == np.arange(3), np.arange(3) != t[:, None], t[:, None] == 2**24 + ROWS]

    t = np.array([-1, 0, 2, 2**24, 2**24 + 1, 2**32 + 1])
    assert_identical(amp.compile(masks)(t), masks(t))


@pytest.mark.parametrize(("rows", "classes"), [(5, 33), (16, 70_001)])
def test_each_spelling_of_cross_entropy_gives_its_closed_form(rows, classes):
    rng = np.random.default_rng(0)
    logits, targets = (
        rng.normal(0, 3, (rows, classes)).astype(np.float32),
        rng.integers(classes, size=rows),
    )
    slopes = np.exp(logits.astype(float))
    slopes /= slopes.sum(-1, keepdims=True)
    expected = -np.log(slopes[np.arange(rows), targets]).mean()
    slopes[np.arange(rows), targets] -= 1

    every = amp.compile(
        lambda xs, t: [amp.value_and_grad(f)(x, t) for f, x in zip(LOSSES, xs, strict=True)]
    )
    for loss, gradient in every([logits.copy() for _ in LOSSES], targets):
        np.testing.assert_allclose(loss, expected, rtol=1e-6)
        np.testing.assert_allclose(gradient * rows, slopes, rtol=1e-5, atol=1e-5)
