import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from amp.backends import cpu, reference
from amp.base.formats import BFLOAT16, FLOAT16, FLOAT32
from amp.primitives.movement import OPERAND, copy, reshape, scatter_add
from tests.backends.operands import (
    assert_rounds_from,
    assert_same_bits,
    assert_same_kind,
    examples,
    floats,
    generators,
    layout,
    scrambled,
    shapes,
    values,
)


def check_scatter(run, operands, attrs, dtype):
    actual = run(scatter_add, operands, attrs, dtype)
    expected = reference.run(scatter_add, operands, attrs, dtype)
    assert_same_kind(actual, expected)
    assert_rounds_from(actual, expected, 0)


@examples(60)
@given(shapes(min_rank=0, max_size=100_000), floats, st.sampled_from("CK"), generators)
def test_copy_matches_numpy(compiled, shape, dtype, order, rng):
    x = scrambled(rng, values(rng, shape, dtype), repeats=True)
    actual = compiled(copy, (x,), {"order": order}, dtype)
    assert_same_bits(actual, x)
    assert layout(actual) == layout(x.copy(order))
    assert not np.shares_memory(actual, x)


@examples(60)
@given(shapes(), floats, generators)
def test_reshape_copies_just_when_numpy_does(compiled, shape, dtype, rng):
    x = scrambled(rng, values(rng, shape, dtype), repeats=True)
    to = (-1, *shape[rng.integers(len(shape) + 1) :])
    actual, expected = compiled(reshape, (x,), {"to": to}, dtype), x.reshape(to)
    assert_same_bits(actual, expected)
    assert np.may_share_memory(actual, x) == np.may_share_memory(expected, x)


def test_a_reshape_to_the_wrong_size_raises_numpys_error():
    with pytest.raises(ValueError, match="cannot reshape"):
        cpu.run(reshape, (np.ones((4, 6), FLOAT16).T,), {"to": (5, 5)}, FLOAT16)


@examples(80)
@given(shapes(max_size=100_000), floats, floats, generators)
def test_scatter_into_slices(compiled, to, source, dtype, rng):
    items = [slice(None), slice(None, None, -1), slice(None, None, 2), slice(-3, None), -1]
    index = [items[rng.integers(len(items))] for _ in to[: rng.integers(len(to) + 1)]]
    if rng.random() < 0.3:
        index.insert(rng.integers(len(index) + 1), None)
    x = scrambled(rng, values(rng, np.empty(to)[tuple(index)].shape, source), repeats=True)
    check_scatter(compiled, (x,), {"index": tuple(index), "to": to}, dtype)


@examples(60)
@given(shapes(max_rank=3), shapes(min_rank=0, max_rank=2, max_size=90), floats, floats, generators)
def test_scatter_into_rows_adds_duplicates_in_order(compiled, to, picks, source, dtype, rng):
    rows = rng.integers(-to[0], to[0], picks).astype(rng.choice(["i2", "i4", "i8", ">i8"]))
    x = scrambled(rng, values(rng, picks + to[1:], source))
    attrs = {"index": (OPERAND,), "to": to}
    check_scatter(compiled, (x, np.array(rows, order="F")), attrs, dtype)


def test_scatter_accumulates_in_float32(compiled):
    operands = np.ones((1024, 2), BFLOAT16), np.zeros(1024, np.uint8)
    actual = compiled(scatter_add, operands, {"index": (OPERAND, ...), "to": (2, 2)}, BFLOAT16)
    assert actual.astype(int).tolist() == [[1024, 1024], [0, 0]]


@pytest.mark.parametrize("row", [4, -5, 2**62, -(2**63)])
def test_a_row_out_of_bounds_raises_numpys_error(row):
    operands = np.ones((2, 3), FLOAT32), np.array([0, row])
    with pytest.raises(IndexError, match="out of bounds"):
        cpu.run(scatter_add, operands, {"index": (OPERAND,), "to": (4, 3)}, FLOAT32)


@pytest.mark.parametrize("shape", [(3, 3), (4, 3), (2, 2, 3)])
def test_values_that_do_not_fit_their_slice_raise_numpys_error(shape):
    attrs = {"index": (slice(1),), "to": (4, 3)}
    with pytest.raises(ValueError, match="could not broadcast"):
        cpu.run(scatter_add, (np.ones(shape, FLOAT32),), attrs, FLOAT32)


@pytest.mark.parametrize(
    ("index", "array", "shape"),
    [
        ((OPERAND,), np.array([True, False, True]), (2, 3)),
        ((slice(None), OPERAND), np.array([2, 2, 0]), (3, 3)),
        ((OPERAND, slice(None, None, -1)), np.array([2, 2]), (2, 3)),
        ((OPERAND,), np.array([1, 1]), (3,)),
        ((OPERAND,), np.zeros(0, int), (0, 3)),
    ],
)
def test_other_scatters_get_the_reference_result(index, array, shape):
    x = np.random.default_rng(0).standard_normal(shape).astype(FLOAT16)
    check_scatter(cpu.run, (x, array), {"index": index, "to": (3, 3)}, FLOAT16)
