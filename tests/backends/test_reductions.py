import math

import numpy as np
import pytest
from hypothesis import given

from amp.backends import cpu, reference
from amp.base.formats import BFLOAT16, FLOAT16, FLOAT32
from amp.primitives import PRIMITIVES, Kind
from amp.primitives.reductions import max_, mean, sum_
from tests.backends.operands import (
    FLOATS,
    NON_FINITE,
    assert_rounds_from,
    assert_same_kind,
    examples,
    floats,
    generators,
    layout,
    scrambled,
    shapes,
    values,
)

OPS = [op for op in PRIMITIVES.values() if op.kind is Kind.REDUCTION and op.scalar]


def some_axes(rng, rank):
    axis = tuple(i for i in range(rank) if rng.random() < 0.5)
    return {"axis": axis, "keepdims": bool(rng.integers(2))}


@pytest.mark.parametrize("op", OPS, ids=repr)
@examples(80)
@given(shape=shapes(min_rank=0, max_size=150_000), source=floats, dtype=floats, rng=generators)
def test_reduction_agrees_with_float64(compiled, op, shape, source, dtype, rng):
    x = values(rng, shape, source, specials=(0.0, 1e-6, -1e-40))
    if op.name == "prod":
        x = np.asarray(rng.choice([1, -1], shape), source)
    if rng.random() < 0.3:
        x.flat[rng.integers(x.size, size=2)] = rng.choice(NON_FINITE, 2)
    x, attrs = scrambled(rng, x, repeats=True), some_axes(rng, len(shape))
    actual = compiled(op, (x,), attrs, dtype)
    assert_same_kind(actual, reference.run(op, (x,), attrs, dtype))
    wide = x.astype(np.float64)
    with np.errstate(all="ignore"):
        # No value goes through more than 200 additions, which err by 2^-24 each.
        slack = 200 * 2.0**-24 * op.reference(np.abs(wide), **attrs) + 2.0**-149
        assert_rounds_from(actual, op.reference(wide, **attrs), slack if "+" in op.scalar else 0)


@examples(120)
@given(shape=shapes(max_size=200_000), rng=generators)
def test_each_element_is_counted_exactly_once(compiled, shape, rng):
    x = scrambled(rng, rng.integers(1, 50, shape).astype(FLOAT32), repeats=True)
    attrs = some_axes(rng, len(shape))
    actual = compiled(sum_, (x,), attrs, FLOAT32)
    np.testing.assert_array_equal(actual, x.astype(np.int64).sum(**attrs))
    assert layout(actual) == layout(x.sum(**attrs))


@pytest.mark.parametrize("source", FLOATS, ids=str)
@pytest.mark.parametrize("shape", [(2**25,), (2**25, 5)], ids=["along", "across"])
def test_a_sum_keeps_counting_past_the_last_odd_float32(compiled, source, shape):
    ones = np.broadcast_to(np.ones(shape[1:], source), shape)
    assert (compiled(sum_, (ones,), {"axis": (0,), "keepdims": False}, FLOAT32) == 2**25).all()


def test_a_long_column_sum_does_not_drift(compiled):
    x = np.full((200_000, 16), 0.1, FLOAT32)  # NumPy's own sum is 0.2% out
    actual = compiled(sum_, (x,), {"axis": (0,), "keepdims": False}, FLOAT32)
    np.testing.assert_allclose(actual, math.fsum(x[:, 0].tolist()), rtol=200 * 2.0**-24)


def test_a_mean_is_divided_before_it_is_rounded(compiled):
    x = np.full(1000, 60000, FLOAT16)
    assert compiled(mean, (x,), {"axis": (0,), "keepdims": False}, FLOAT16) == 60000


def test_empty_arrays_reduce_as_in_numpy():
    x, attrs = np.ones((0, 3), BFLOAT16), {"axis": (0,), "keepdims": False}
    assert cpu.run(sum_, (x,), attrs, FLOAT32).tolist() == [0, 0, 0]
    with pytest.raises(ValueError, match="zero-size array"):
        cpu.run(max_, (x,), attrs, BFLOAT16)


@pytest.mark.parametrize(("axis", "message"), [((2,), "out of bounds"), ((0, 0), "duplicate")])
def test_bad_axes_raise_numpys_error(axis, message):
    with pytest.raises(ValueError, match=message):
        cpu.run(sum_, (np.ones((2, 3), FLOAT32),), {"axis": axis, "keepdims": False}, FLOAT32)
