"""What a backward pass recomputes has the bits of the forward value, wherever it is computed."""

import numpy as np
import pytest

import amp
from amp import backends
from tests.backends.recomputation import (
    ELEMENTWISE,
    SAMPLE,
    assert_gradient_finds_the_maximum,
    assert_places_agree,
    operands,
)

WEIGHT = np.random.default_rng(1).standard_normal((33, 5)).astype(np.float32)

LOSSES = {
    "row": lambda x: np.cos(x.sum(-1)).max(),
    "scalar": lambda x: np.maximum(np.sin(x.sum()) * x, -9).max(),
    "spread": lambda x: (np.arctan(x.sum(-1, keepdims=True)) + np.sin(x)).max(),
    "sine and cosine": lambda x: (np.sin(s := x.sum(-1)) * np.cos(s)).min(),
    "epilogue": lambda x: np.sinh(x @ WEIGHT / 8).max(),
    "reversed": lambda x: np.log1p(np.abs(x[::-1, ::-2]) ** 1.7).T.max(0).sum(),
    "constant": lambda x: (np.tan(WEIGHT.T) + np.expm1(x.max(-1))[:, None]).max(),
    "recompute": lambda x: amp.recompute(lambda y: np.cos(y.sum(-1)))(x).max(),
}


def test_tiles_tails_and_rows_equal_the_eager_kernels(isa):
    assert_places_agree(SAMPLE)


@pytest.mark.slow
def test_every_op_is_the_same_in_tiles_tails_rows_and_the_eager_kernel(isa):
    assert_places_agree(ELEMENTWISE)


def test_a_result_does_not_depend_on_the_neighbouring_elements(isa):
    """A vector function takes another path for the whole register if one lane is out of range."""
    xs, order = operands(1), np.random.default_rng(2).permutation(300)
    function = amp.autocast(enabled=False)(
        lambda xs: [op(*xs[: len(op.operands)]) for op in SAMPLE]
    )
    for plain, shuffled in zip(function(list(xs)), function(list(xs[:, order])), strict=True):
        np.testing.assert_array_equal(plain[order], shuffled)


def test_the_compiler_does_not_evaluate_a_library_function_itself(isa):
    constants = np.random.default_rng(0).uniform(0.1, 3, 12).astype(np.float32)

    def function(x):
        positive = x.max(-1) > 0
        return [np.sinh(np.where(positive, c, -c)) for c in constants]

    x = np.float32([[1, 1], [-1, -1]])
    np.testing.assert_array_equal(amp.compile(function)(x), amp.autocast("float32")(function)(x))


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("name", LOSSES)
def test_the_compiled_gradient_of_a_maximum_is_the_eager_one(backend, name):
    with backends.use(backend):
        assert_gradient_finds_the_maximum(LOSSES[name], (5, 33))


def weighted_sums(w, h):
    """Return a loss whose gradient is the recomputed column sums, and the forward ones negated."""
    sums = h.sum(0)
    return (w * sums).sum() + np.exp(0 * w).sum(), -sums


def test_a_recomputed_sum_reads_a_returned_operand_in_the_forward_order():
    def function(w, x):
        h = np.cumsum(x, 0).T + np.cumsum(x, 1).T  # in Fortran order, but returned in C order
        loss, sums = amp.recompute(weighted_sums)(w, h)
        return loss, (sums, h)

    gradient = amp.grad(amp.compile(function), has_aux=True)
    recomputed, (sums, h) = gradient(np.ones(5, np.float32), WEIGHT.T.copy())
    np.testing.assert_array_equal(recomputed, -sums)
    assert h.flags.c_contiguous


def test_a_sum_of_constants_is_folded_in_both_passes():
    def function(w, x):
        constant = np.zeros_like(x) + np.random.default_rng(0).random(x.shape, np.float32)
        return amp.recompute(weighted_sums)(w, np.broadcast_to(constant, (300, 40, 5)))

    gradient = amp.compile(amp.grad(function, has_aux=True))
    recomputed, sums = gradient(np.ones((40, 5), np.float32), np.ones((300, 1, 5), np.float32))
    np.testing.assert_array_equal(recomputed, -sums)
