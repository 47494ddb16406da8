import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy._core._multiarray_umath import __cpu_features__

import amp
from amp.backends import cpu
from amp.backends.cpu.runtime import core
from amp.base.formats import BFLOAT16, FLOAT16, FLOAT32
from amp.primitives.linalg import matmul
from tests.backends.operands import (
    FLOATS,
    assert_rounds_from,
    examples,
    floats,
    generators,
    layout,
    scrambled,
)

sizes = st.sampled_from((1, 1, 2, 3, 5, 6, 11, 16, 31, 32, 48, 64, 65, 97, 130))
batches = st.lists(st.integers(1, 3), max_size=3)
pairs = st.one_of(floats.map(lambda dtype: (dtype, dtype)), st.tuples(floats, floats))
each_format = pytest.mark.parametrize("source", FLOATS, ids=str)


@pytest.fixture(scope="module")
def product(isa, compiled):
    """Without AVX2 the reference is meant to run, because it calls NumPy's BLAS."""
    run = compiled if isa != "portable" and __cpu_features__.get("AVX2") else cpu.run
    return lambda x, y, dtype: run(matmul, (x, y), {}, dtype)


def integers(rng, shape, dtype):
    """Their products sum exactly in any order, so the result is known to the bit."""
    return rng.integers(-8, 9, shape).astype(FLOAT32).astype(dtype)


def check_exactly(product, x, y, dtype):
    actual = product(x, y, dtype)
    exact = x.astype(np.float64) @ y.astype(np.float64)
    assert (actual.dtype, actual.shape) == (dtype, exact.shape)
    assert_rounds_from(actual, exact, 0)
    return actual


@examples(300)
@given(sizes, sizes, sizes, batches, pairs, floats, generators)
def test_any_shapes_strides_and_formats(product, m, k, n, batch, sources, dtype, rng):
    def operand(matrix, source):
        own = [rng.choice([1, length]) for length in batch[rng.integers(len(batch) + 1) :]]
        return scrambled(rng, integers(rng, (*own, *matrix), source), repeats=True)

    check_exactly(product, operand((m, k), sources[0]), operand((k, n), sources[1]), dtype)


@each_format
@pytest.mark.parametrize("orders", ["CC", "CF", "FC", "FF"])
@pytest.mark.parametrize(
    ("m", "k", "n"),
    [
        *((1031, 70, 531), (100, 2202, 80), (53, 1101, 70)),
        *((4500, 37, 1), (1, 9001, 75), (1, 9001, 1), (3, 4203, 71), (4133, 131, 4), (2, 70, 8200)),
    ],
)
def test_products_that_span_several_blocks_and_threads(product, source, orders, m, k, n):
    rng = np.random.default_rng(0)
    x = np.asarray(integers(rng, (m, k), source), order=orders[0])
    y = np.asarray(integers(rng, (k, n), source), order=orders[1])
    check_exactly(product, x, y, source)


@each_format
def test_a_transposed_left_operand_is_packed_anew_for_each_matrix_of_a_batch(product, source):
    rng = np.random.default_rng(0)
    x, y = integers(rng, (3, 1101, 53), source), integers(rng, (3, 1101, 531), source)
    check_exactly(product, x.mT, y, source)


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
@pytest.mark.parametrize("order", "CF")
def test_a_weight_that_is_rounded_as_it_is_packed_has_the_bits_of_its_cast(isa, dtype, order):
    rng = np.random.default_rng(0)
    w = rng.standard_normal((1101, 531), FLOAT32).copy(order)
    w[::3] = rng.integers(4096, size=w[::3].shape) / 2  # many of these are ties
    w[-1, :2], w[0, -1] = (np.inf, 3.4e38), np.uint32(0x7FFFFFFF).view(FLOAT32)
    picks = np.eye(len(w), dtype=dtype)[[*range(40), *range(-40, 0)]]
    actual = amp.compile(lambda x, w: x @ w.astype(dtype))(picks, w)
    with np.errstate(all="ignore"):
        exact = picks.astype(np.float64) @ w.astype(dtype).astype(np.float64)
    assert_rounds_from(actual, exact, 0)


@examples(30)
@given(sizes, st.sampled_from((1, 33, 700)), sizes, pairs, floats, generators)
def test_error_is_that_of_float32_accumulation(product, m, k, n, sources, dtype, rng):
    x = rng.standard_normal((m, k)).astype(sources[0])
    y = rng.standard_normal((k, n)).astype(sources[1])
    wide_x, wide_y = x.astype(np.float64), y.astype(np.float64)
    slack = (k + 1) * 2.0**-24 * (np.abs(wide_x) @ np.abs(wide_y))
    assert_rounds_from(product(x, y, dtype), wide_x @ wide_y, slack)


@each_format
@pytest.mark.parametrize("k", [1, 33, 64])
def test_inf_and_nan_reach_their_own_row_and_column_only(product, source, k):
    x, y = np.ones((20, k), source), np.ones((k, 70), source)
    x[3, 0], y[-1, 66], y[0, 5] = np.inf, np.nan, 0
    with np.errstate(invalid="ignore"):
        exact = (x.astype(np.float64)[:, :, None] * y.astype(np.float64)).sum(1)
    assert_rounds_from(product(x, y, source), exact, 0)


@pytest.mark.parametrize(("source", "tiny"), [(FLOAT16, 2.0**-24), (FLOAT32, 2.0**-140)])
def test_subnormals_are_not_flushed(product, source, tiny):
    x, y = np.full((20, 32), tiny, source), np.ones((32, 20), source)
    assert (product(x, y, source).astype(np.float64) == 32 * tiny).all()


@examples(40)
@given(batches, generators)
def test_result_has_the_memory_order_that_numpy_gives(product, batch, rng):
    x, y = (scrambled(rng, integers(rng, (*batch, 4, 4), FLOAT32)) for _ in range(2))
    assert layout(product(x, y, FLOAT32)) == layout(x @ y)


@pytest.mark.parametrize(("m", "k", "n"), [(0, 3, 4), (2, 0, 4), (2, 3, 0)])
def test_empty_products_are_zero(m, k, n):
    actual = cpu.run(matmul, (np.ones((m, k), BFLOAT16), np.ones((k, n), BFLOAT16)), {}, FLOAT32)
    np.testing.assert_array_equal(actual, np.zeros((m, n), FLOAT32), strict=True)


@pytest.mark.parametrize(
    ("left", "right", "message"),
    [((2, 3), (4, 5), "mismatch"), ((2, 1), (4, 5), "mismatch"), ((2, 3, 3), (4, 3, 3), "broadc")],
)
def test_bad_shapes_raise_numpys_error(left, right, message):
    with pytest.raises(ValueError, match=message):
        cpu.run(matmul, (np.ones(left, FLOAT16), np.ones(right, FLOAT16)), {}, FLOAT16)


@examples(150)
@given(st.lists(sizes, min_size=4, max_size=4), st.integers(1, 70), pairs, floats, generators)
def test_rows_and_columns_that_each_run_over_two_axes(isa, shape, n, sources, dtype, rng):
    if not core.amp_has_matmul():
        pytest.skip("this build has no matmul of its own")
    shape[0], shape[2] = 1 + shape[0] % 7, 1 + shape[2] % 11
    x = scrambled(rng, integers(rng, shape, sources[0]), repeats=True)
    y = scrambled(rng, integers(rng, (shape[2] * shape[3], n), sources[1]))
    exact = np.tensordot(x.astype(np.float64), y.astype(np.float64).reshape(*shape[2:], n))
    assert_rounds_from(core.amp_matmul_flattened(x, 2, y, dtype), exact.reshape(-1, n), 0)
