"""Gather, scatter-add and assignment by index, against NumPy."""

import numpy as np
import pytest
from hypothesis import given

import amp
from amp.base.formats import BFLOAT16, FLOAT16, FLOAT32
from amp.primitives.movement import OPERAND, getitem, scatter_add
from amp.tracing.lowerings.indexing import parse_index
from tests.backends.operands import assert_same_bits, examples, generators, scrambled, shapes


def some_index(rng, shape):
    """Slices, integers, new axes and an ellipsis around one or two arrays that broadcast."""
    arrays = rng.choice(len(shape), min(rng.integers(1, 3), len(shape)), replace=False)
    index = []
    for axis, n in enumerate(shape):
        if axis in arrays:
            index.append(rng.integers(-n, n, [(5,), (3, 1), (), (3, 5)][rng.integers(4)]))
        else:
            index.append([slice(None), slice(None), slice(None, None, -2), -1][rng.integers(4)])
    for extra in (None, ...):
        if rng.random() < 0.3:
            index.insert(rng.integers(len(index) + 1), extra)
    return tuple(index)


@examples(120)
@given(shape=shapes(max_size=3000), rng=generators)
def test_any_index_of_integer_arrays(compiled, shape, rng):
    x = scrambled(rng, rng.integers(-8, 9, shape).astype(FLOAT16), repeats=True)
    index = some_index(rng, shape)
    template, arrays = parse_index(index, shape)
    picked = compiled(getitem, (x, *arrays), {"index": template}, None)
    assert_same_bits(picked, np.array(x[index]))

    expected = np.zeros(shape, FLOAT32)
    np.add.at(expected, index, picked)
    total = compiled(scatter_add, (picked, *arrays), {"index": template, "to": shape}, FLOAT32)
    np.testing.assert_array_equal(total, expected)


@pytest.mark.parametrize("index_type", [np.uint8, np.int32, np.int64])
def test_an_embeddings_gradient_is_summed_in_float32(cp, index_type):
    g = amp.grad(lambda w, rows: amp.ops.embedding(rows, w).sum())(
        cp.asarray(np.ones((3, 20), BFLOAT16)), cp.ones(1024, index_type)
    )
    assert g.get().astype(int).tolist() == [[0] * 20, [1024] * 20, [0] * 20]


def test_indices_out_of_bounds_wrap_as_they_do_in_cupy(cp, compiled):
    x, rows = np.arange(5, dtype=FLOAT32), np.array([5, -6, 2**40, -1])
    picked = compiled(getitem, (x, rows), {"index": (OPERAND,)}, None)
    assert picked.tolist() == cp.asarray(x)[cp.asarray(rows)].tolist() == [0, 4, 1, 4]


def test_of_several_writes_to_one_place_the_last_wins(cp):
    places, values = cp.zeros(5000, int), cp.arange(5000, dtype=FLOAT32)
    assert amp.ops.put_along_axis(cp.ones(2, FLOAT32), places, values, 0).tolist() == [4999, 1]


@pytest.mark.slow  # the sanitizer's map of so large an array takes gigabytes
def test_offsets_past_32_bits(cp):
    x = cp.empty(2**32 + 64, FLOAT16)
    rows = cp.ndarray((3, 16), FLOAT16, x.data, (2**32, 2))
    rows[...] = cp.arange(3)[:, None]
    function = amp.autocast("float32")(lambda x, i: (x + 1, x.sum(1), x[i], amp.ops.softmax(x)))
    added, sums, picked, shares = function(rows, cp.asarray([2]))
    assert (added[:, 0].tolist(), sums.tolist()) == ([1, 2, 3], [0, 16, 32])
    assert (picked.tolist(), shares.tolist()) == ([[2] * 16], [[1 / 16] * 16] * 3)
