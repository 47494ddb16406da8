"""Gradients of tied and transposed weights, and `np.add.at`, which add to rows in place."""

import numpy as np
import pytest

import amp
from tests.compiling.classifiers import tied
from tests.compiling.programs import assert_identical

TABLE = np.random.default_rng(0).integers(-2, 3, (41, 6)).astype(np.float32)
TOKENS = np.array([[3, -1, 3], [40, 0, -41]])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_tied_weights_gradient_is_the_eager_one(dtype):
    gradient = amp.grad(amp.autocast(dtype)(tied))
    expected = gradient(TABLE, TOKENS)
    assert_identical(amp.compile(gradient)(TABLE, TOKENS), expected)
    assert_identical(amp.grad(amp.compile(amp.autocast(dtype)(tied)))(TABLE, TOKENS), expected)


def added(x, rows, values):
    before = x * 2
    after = before.copy()
    np.add.at(after, rows, values)
    return [after + 1, before + 1, after]


@pytest.mark.parametrize("x", [TABLE, TABLE[:, 0], np.asfortranarray(TABLE)])
def test_adding_to_rows_leaves_the_earlier_array_as_it_was(x):
    values = x[TOKENS] + 1
    assert_identical(amp.compile(added)(x, TOKENS, values), added(x, TOKENS, values))


def test_a_row_out_of_bounds_raises():
    with pytest.raises(IndexError, match="index 41 is out of bounds for axis 0 with size 41"):
        amp.compile(added)(TABLE, TOKENS + 1, TABLE[TOKENS])
