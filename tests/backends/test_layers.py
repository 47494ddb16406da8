import numpy as np
import pytest

from amp.backends import reference
from amp.primitives import PRIMITIVES
from amp.primitives.movement import OPERAND
from amp.primitives.windows import Window
from tests.numerics import BF16

formats = pytest.mark.parametrize("dtype", list(map(np.dtype, ["f4", "f2", BF16])), ids=str)


def agree(compiled, name, operands, attrs, dtype):
    found, expected = (
        run(PRIMITIVES[name], operands, attrs, dtype) for run in (compiled, reference.run)
    )
    assert found.dtype == expected.dtype
    np.testing.assert_array_equal(found.astype(float), expected.astype(float), strict=True)


@formats
@pytest.mark.parametrize("threshold", [0, 1 << 30, 1 << 32])
def test_dropout_has_the_mask_of_numpys_philox(compiled, dtype, threshold):
    x = np.random.default_rng(0).standard_normal((211, 173)).astype(dtype)
    for operand in (x, x.T, x[0, :3]):
        agree(
            compiled,
            "dropout",
            [operand, 4 / 3, np.uint64(2**64 - 5)],
            {"threshold": threshold},
            dtype,
        )


@formats
@pytest.mark.parametrize(
    ("space", "size", "stride", "pad"), [((9, 8), 2, 2, 0), ((9, 8), 3, 2, 1), ((4, 5, 6), 2, 1, 1)]
)
def test_pooling_finds_the_first_largest_value_or_a_nan(compiled, dtype, space, size, stride, pad):
    values = [-np.inf, -np.inf, -1, 0, 1, 1, np.nan]
    x = np.random.default_rng(0).choice(values, (40, *space, 21)).astype(dtype)
    along = tuple(Window(2 + i, size, stride) for i in range(len(space)))
    for operand in (np.moveaxis(x, -1, 1), np.moveaxis(x, -1, 1).copy()):
        agree(
            compiled,
            "pool_argmax",
            [operand],
            {"along": along, "sides": ((pad, pad),) * len(space)},
            None,
        )


@formats
def test_single_elements_are_scattered_in_order(compiled, dtype):
    rng = np.random.default_rng(0)
    x, (rows, columns) = (
        rng.standard_normal((3000, 2)).astype(dtype),
        rng.integers(7, size=(2, 3000, 2)),
    )
    agree(compiled, "scatter_add", [x, rows - 3], {"index": (OPERAND,), "to": (7,)}, dtype)
    agree(
        compiled,
        "scatter_add",
        [x, rows[:, :1], columns],
        {"index": (OPERAND,) * 2, "to": (7, 9)},
        dtype,
    )
