"""Assignments by a mask, and the gradients of new axes, give NumPy's results when fused."""

import numpy as np
import pytest

import amp
from amp.ir.plan import Call
from tests.compiling.programs import assert_identical
from tests.numerics import BF16

X = np.random.default_rng(0).standard_normal((3, 6, 6)).astype(np.float32)
MASK = np.tri(6, dtype=bool)
FUSED = {
    "last axes": (..., MASK),
    "after a colon": (slice(None), MASK),
    "every axis": X > 0,
    "columns": (..., MASK[2]),
    "triangle": (slice(None), *np.triu_indices(6, 1)),
    "negative and repeated": (..., np.array([[-1], [2], [5]]), np.array([0, -2, 4])),
}
OTHERS = {
    "first axes": X[..., 0] > 0,
    "middle axis": (slice(None), MASK[2]),
    "before an ellipsis": (MASK[1, :3], ...),
    "part of an axis": (slice(1, None), MASK),
    "a new axis": (None, ..., MASK),
    "two masks": (..., MASK[2], MASK[2, ::-1]),
    "an integer": (1, MASK),
}


def assigned(x, name):
    y = -x
    y[(FUSED | OTHERS)[name]] = 0.1
    return y


@pytest.mark.parametrize("name", FUSED | OTHERS)
def test_a_number_is_assigned_where_numpy_assigns_it(name):
    def run(xs):
        return [(assigned(x, name), amp.grad(lambda x: assigned(x, name).sum())(x)) for x in xs]

    xs = [X.astype(dtype) for dtype in (np.float32, np.float16, BF16)]
    gradient = np.full_like(X, -1)
    gradient[(FUSED | OTHERS)[name]] = 0
    expected = [(assigned(x, name), gradient.astype(x.dtype)) for x in xs]
    assert_identical(amp.compile(run)(xs), expected)


@pytest.mark.parametrize("name", FUSED | OTHERS)
def test_only_an_index_of_the_last_axes_is_fused(plans, name):
    amp.compile(assigned)(X, name)
    assert any(isinstance(step, Call) for step in plans[0].steps) == (name in OTHERS)


def test_a_mask_that_is_an_argument_is_read_at_each_call():
    def masked(x, mask):
        y = x * 2
        y[:, mask] = -np.inf
        return y

    compiled = amp.compile(masked)
    for mask in (MASK, ~MASK):
        assert_identical(compiled(X, mask), masked(X, mask))


@pytest.mark.parametrize(
    "index", [np.s_[..., None], np.s_[None, :, :], np.s_[:, ::-1, None], np.s_[None, 1:]]
)
def test_the_gradient_of_a_view_goes_back_to_its_elements(index):
    weights, expected = X[index] + 1, np.zeros_like(X)
    expected[index] = weights
    assert_identical(amp.compile(amp.grad(lambda x: (x[index] * weights).sum()))(X), expected)
