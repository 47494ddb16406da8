import numpy as np
import pytest
import torch
import torch.nn.functional as F

import amp
from amp import ops
from tests.numerics import BF16, assert_agrees_with_pytorch

X, ROWS = np.arange(6, dtype=np.float32).reshape(2, 3), np.array([[1, 1], [0, 1]])


def test_embedding_agrees_with_pytorch():
    assert_agrees_with_pytorch(
        lambda w: ops.embedding(ROWS, w),
        lambda w: F.embedding(torch.tensor(ROWS), w),
        np.float64(X),
    )


def test_duplicates_accumulate_in_float32(backend):
    zeros, ones, index = np.zeros((1, 1), BF16), np.ones((1024, 1), BF16), np.zeros(1024, int)
    assert ops.index_add(zeros, index, ones, 0) == 1024
    assert amp.vjp(lambda w: ops.embedding(index, w), zeros)[1](ones)[0] == 1024


def test_multiplying_in_a_zero_has_a_finite_gradient():
    def product(x, factors):
        return ops.put_along_axis(x, np.array([0, 0, 1, 1]), factors, 0, reduce="mul").sum()

    dx, dfactors = amp.grad(product, (0, 1))(np.array([2.0, 5]), np.array([0.0, 3, 0, 0]))
    assert (dx.tolist(), dfactors.tolist()) == ([0, 0], [6, 0, 0, 0])


def test_the_first_of_a_tie_is_in_the_top_k():
    x = np.array([1, 2, 2, 1, 2], np.uint8)
    assert ops.topk(x, 2)[1].tolist() == [1, 2]
    assert ops.topk(x, 3, largest=False)[1].tolist() == [0, 3, 1]


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda: ops.gather(X, np.array([2])), IndexError),
        (lambda: ops.gather(X, np.array([True, False])), IndexError),
        (lambda: ops.gather(X, ROWS[0], axis=2), np.exceptions.AxisError),
        (lambda: ops.embedding(-ROWS, X), IndexError),
        (lambda: ops.embedding(X, ROWS), IndexError),
        (lambda: ops.index_sample(X, ROWS + 2), IndexError),
        (lambda: ops.index_add(X, np.array([-3]), X[:1], 0), IndexError),
        (lambda: ops.index_add(X, np.array([0]), X, 0), ValueError),
        (lambda: ops.put_along_axis(X, ROWS + 2, 1.0, 1, reduce="add"), IndexError),
        (lambda: ops.put_along_axis(X, ROWS, 1.0, 1, reduce="max"), ValueError),
        (lambda: ops.topk(X, 4), ValueError),
        (lambda: ops.split(X, [1, 1], axis=1), ValueError),
        (lambda: ops.split_with_num(X, 2, axis=1), ValueError),
        (lambda: ops.addmm(X, X, X.T), ValueError),
        (lambda: ops.multi_dot([X, X]), ValueError),
        (lambda: ops.prelu(X, np.ones(2)), ValueError),
    ],
)
def test_a_bad_shape_axis_or_index_raises_numpys_kind_of_error(call, error, backend):
    with pytest.raises(error):
        call()
