"""On a processor, the int8 product's sums are exact, so it gives the reference's bits."""

import numpy as np
import pytest

from amp.backends import reference
from amp.base.formats import BFLOAT16, FLOAT32
from amp.base.recipes import Recipes, rounded_by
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


@pytest.mark.parametrize("rows", [1, 7])
@pytest.mark.parametrize("depth", [133_144, 140_000])
def test_the_longest_sums_of_the_largest_codes_do_not_wrap(compiled, rows, depth):
    x, w = np.full((rows, depth), 127, FLOAT32), np.full((2, depth), [[127], [-127]], FLOAT32).T
    expected = np.broadcast_to([127.0**2 * depth, -(127.0**2) * depth], (rows, 2))
    np.testing.assert_allclose(compiled(scaled_matmul, [x, w], INT8, FLOAT32), expected, 1e-4)
