"""On a processor, the int8 product's sums are exact, so it gives the reference's bits."""

import ml_dtypes
import numpy as np
import pytest

from amp.backends import reference
from amp.base.formats import BFLOAT16, FLOAT16, FLOAT32
from amp.base.recipes import ROUNDINGS, Recipes, Rounded, rounded_by
from amp.primitives.scaled import scaled_matmul

INT8 = {"rounded": rounded_by(Recipes("int8"), 1)}


@pytest.fixture(autouse=True)
def _needs_vectors(isa):
    if isa == "portable":
        pytest.skip("the portable build leaves every product to NumPy's BLAS")


@pytest.mark.parametrize("orders", ["CC", "CF", "FC", "FF"])
def test_it_equals_the_reference_bit_for_bit(compiled, orders):
    rng = np.random.default_rng(0)
    shapes = [(1100, 64, 40), (100, 4200, 300), (4, 4200, 300), *rng.integers(1, 150, (30, 3))]
    for m, k, n in shapes:
        x, w = (
            rng.standard_normal(size).astype(BFLOAT16, order)
            for size, order in zip([(m, k), (k, n)], orders, strict=True)
        )
        expected = reference.run(scaled_matmul, [x, w], INT8, FLOAT32)
        np.testing.assert_array_equal(compiled(scaled_matmul, [x, w], INT8, FLOAT32), expected)


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16, FLOAT32], ids=str)
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("levels", [7, 127])
def test_a_row_is_clipped_to_its_given_maximum_and_ties_go_to_even(compiled, dtype, order, levels):
    """Times the identity, with scales that are powers of two, the product shows each code."""
    halves = np.random.default_rng(1).integers(-2 * levels - 9, 2 * levels + 9, (7, 150))
    steps = np.ldexp(np.float32(1), np.arange(-3, 4))
    x, identity = (halves / 2 * steps[:, None]).astype(dtype, order), 127 * np.eye(150, dtype=dtype)
    pair = Rounded((ROUNDINGS["int8"].with_given_maxima(levels), ROUNDINGS["int8"]))
    result = compiled(scaled_matmul, [x, identity, levels * steps], {"rounded": pair}, FLOAT32)
    codes = np.rint(x.astype(float) / steps[:, None]).clip(-levels, levels)
    np.testing.assert_array_equal(result, 127 * codes * steps[:, None])


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16, FLOAT32], ids=str)
def test_rows_of_any_magnitude_equal_the_reference_in_each_format(compiled, dtype):
    rng, info = np.random.default_rng(2), ml_dtypes.finfo(dtype)
    exponents = np.linspace(info.minexp - info.nmant, info.maxexp - 12, 40).astype(int)
    x = np.ldexp(rng.standard_normal((40, 200)), exponents[:, None]).astype(dtype)
    x[0], x[1, 5], x[2, 70], x[3, 199] = 0, np.nan, -np.inf, np.inf
    w = rng.standard_normal((200, 64)).astype(dtype)
    expected = reference.run(scaled_matmul, [x, w], INT8, dtype).astype(FLOAT32)
    assert np.isnan(expected).all(1).tolist() == [False, True, True, True] + [False] * 36
    result = compiled(scaled_matmul, [x, w], INT8, dtype)
    np.testing.assert_array_equal(result.astype(FLOAT32), expected)


@pytest.mark.parametrize("rows", [1, 7])
@pytest.mark.parametrize("depth", [133_144, 140_000])
def test_the_longest_sums_of_the_largest_codes_do_not_wrap(compiled, rows, depth):
    x, w = np.full((rows, depth), 127, FLOAT32), np.full((2, depth), [[127], [-127]], FLOAT32).T
    expected = np.broadcast_to([127.0**2 * depth, -(127.0**2) * depth], (rows, 2))
    np.testing.assert_allclose(compiled(scaled_matmul, [x, w], INT8, FLOAT32), expected, 1e-4)
