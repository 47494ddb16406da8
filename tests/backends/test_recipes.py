"""Hold the kernels of the recipes to torchao's recorded values, and to the reference."""

import numpy as np
import pytest

from amp.backends import reference
from amp.base.formats import BFLOAT16, FLOAT16, FLOAT32
from amp.base.recipes import ROUNDINGS, Recipes, Rounded, rounded_by
from amp.primitives.scaled import packed_matmul, round_to, scaled_matmul
from tests.recipes import CASES, ORACLE, RECIPES, assert_rounded_once, products

each_recipe = pytest.mark.parametrize("recipe", RECIPES)
LAYOUTS = {
    "C": np.ascontiguousarray,
    "F": np.asfortranarray,
    "gaps": lambda x: np.repeat(x[..., ::-1], 2, -1)[..., ::-2],
}
INT8 = ROUNDINGS["int8"]


@pytest.fixture(scope="module")
def multiply(compiled, isa):
    if isa == "portable":
        pytest.skip("the portable build leaves every product to NumPy's BLAS")
    return compiled


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(*(np.signbit(x[x == 0]) for x in (actual, expected)))


@each_recipe
def test_round_to_gives_torchaos_bits(compiled, recipe):
    for case in CASES:
        for lay_out in LAYOUTS.values():
            x, attrs = lay_out(ORACLE[f"{case}/x"]), {"rounding": ROUNDINGS[recipe]}
            assert_same_bits(compiled(round_to, [x], attrs, FLOAT32), ORACLE[f"{case}/{recipe}"])


@each_recipe
@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT16, BFLOAT16], ids=str)
def test_round_to_agrees_with_the_reference_on_any_shape_and_magnitude(compiled, recipe, dtype):
    rng, attrs = np.random.default_rng(0), {"rounding": ROUNDINGS[recipe]}
    reach = 14 if dtype == FLOAT16 else 140
    for shape in [(1,), (33,), (5, 1), (1, 300), (3, 2, 17), (3, 2100), (300, 35)]:
        for spoilt in (0, np.inf, np.nan):
            exponents = rng.integers(-reach, min(reach, 125), (*shape[:-1], 1))
            x = np.ldexp(rng.standard_normal(shape).clip(-3, 3), exponents).astype(dtype)
            x.flat[rng.integers(x.size)] = spoilt
            expected = reference.run(round_to, [x], attrs, FLOAT32)
            for lay_out in (LAYOUTS["C"], LAYOUTS["F"]):
                assert_same_bits(compiled(round_to, [lay_out(x)], attrs, FLOAT32), expected)


@each_recipe
@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 70, 5), (50, 130, 67), (7, 2200, 18)], ids=str)
def test_a_product_rounds_both_operands_along_the_summed_axis(multiply, recipe, shape):
    rng, (m, k, n) = np.random.default_rng(1), shape
    attrs = {"rounded": rounded_by(Recipes(recipe), 1)}
    for dtype in (BFLOAT16, FLOAT16, FLOAT32):
        x, w = (rng.standard_t(3, size).astype(dtype) for size in ((m, k), (k, n)))
        exact = products(x, w, np.ones((m, n)), recipe)[0]
        for left, right in ["CC", "CF", "FC", "FF", ("gaps", "gaps")]:
            operands = [LAYOUTS[left](x), LAYOUTS[right](w)]
            assert_rounded_once(multiply(scaled_matmul, operands, attrs, dtype), exact)


@pytest.mark.parametrize("shape", [(1100, 300, 70), (200, 385, 600)], ids=str)
def test_each_block_of_the_summed_axis_has_scales_of_its_own(multiply, shape):
    rng, (m, k, n) = np.random.default_rng(4), shape
    x, w = (
        rng.standard_normal(size) * rng.uniform(0.1, 10, (size[0], 5)).repeat(128, 1)[:, : size[1]]
        for size in ((m, k), (k, n))
    )
    x, w = x.astype(BFLOAT16), w.astype(BFLOAT16)
    attrs = {"rounded": rounded_by(Recipes("float8_blockwise"), 1)}
    exact = products(x, w, np.ones((m, n)), "float8_blockwise")[0]
    for left, right in ["CC", "CF", "FC", "FF"]:
        operands = [LAYOUTS[left](x), LAYOUTS[right](w)]
        assert_rounded_once(multiply(scaled_matmul, operands, attrs, FLOAT32), exact)


@each_recipe
def test_a_batch_may_stand_on_either_side_of_the_weight(multiply, recipe):
    rng = np.random.default_rng(2)
    x, w = (rng.standard_normal(size, np.float32) for size in ((2, 3, 9, 140), (140, 130)))
    exact = products(x, w, np.ones((54, 130)), recipe)[0]
    attrs = [{"rounded": rounded_by(Recipes(recipe), position)} for position in (0, 1)]
    assert_rounded_once(multiply(scaled_matmul, [x, w], attrs[1], FLOAT32), exact)
    assert_rounded_once(multiply(scaled_matmul, [w.T, x.mT], attrs[0], FLOAT32), exact.mT)


@each_recipe
@pytest.mark.parametrize("spoilt", [np.inf, np.nan])
def test_clipping_never_hides_an_overflow_from_a_product(multiply, recipe, spoilt):
    attrs = {"rounded": rounded_by(Recipes(recipe), 1)}
    for position, rows in [(0, 2), (1, 2), (0, 9), (1, 9)]:
        operands = [np.ones((rows, 40), FLOAT16), np.ones((3, 40), FLOAT16).T]
        operands[position][1, 1] = spoilt
        result = multiply(scaled_matmul, operands, attrs, FLOAT16)
        assert np.isnan(result[1] if position == 0 else result[:, 1]).all()


@pytest.mark.parametrize("rows", [1, 2, 3, 4, 5, 31])
@pytest.mark.parametrize("depth", [1, 63, 256, 1301])
def test_a_packed_weight_gives_the_product_of_its_codes(multiply, rows, depth):
    rng = np.random.default_rng(3)
    x, codes = (rng.choice([-127, 127, 126, 3], (n, depth)) for n in (rows, 70))
    x[:, 0], maxima = 127, np.ldexp(np.float32(127), rng.integers(-3, 3, 70))
    attrs = {"rounded": Rounded((INT8, INT8.with_given_maxima(127)))}
    operands = [x.astype(BFLOAT16), codes.astype(np.int8).T, maxima]
    result = multiply(packed_matmul, operands, attrs, FLOAT32)
    assert_rounded_once(result, x @ codes.T * (maxima / 127.0))
