"""The precision rule, as a user meets it."""

import ml_dtypes
import numpy as np
import pytest

import amp
from tests.numerics import BF16

pytestmark = pytest.mark.filterwarnings("ignore:no op in")
FORMATS = ["float16", "bfloat16"]


def dtype_of(function, dtype="float16", **options):
    """The result's dtype, given a 16-bit matrix `h`, and a float32 matrix `w` and vector `b`."""
    h, w, b = np.ones((2, 2), dtype), np.ones((2, 2), np.float32), np.ones(2, np.float32)
    name = amp.autocast(dtype, **options)(function)(h, w, b).dtype.name
    return "low" if name == dtype else name


@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize(
    ("expression", "expected"),
    {
        "h @ h": "low",
        "np.dot(h, h)": "low",
        "h + 10": "low",
        "h * 0.5": "low",
        "h / np.sqrt(4)": "low",
        "h * np.int64(3)": "low",
        "w @ w + b": "low",
        "w @ np.ones((2, 2))": "low",
        "np.eye(2, dtype=int) @ w": "low",
        "np.tanh(h)": "low",
        "h * (w > 0)": "low",
        "h * np.arange(2)": "low",
        "h / h.sum()": "low",
        "np.where(w > 0, h, -np.inf)": "low",
        "h * 0": "low",
        "h + w": "float32",
        "h[0] + b": "float32",
        "h + np.ones((2, 2))": "float32",
        "h * np.arange(2)[:, None]": "float32",
        "np.exp(h)": "float32",
        "np.exp(h) * h": "float32",
        "h * h": "float32",
        "h ** 2": "float32",
        "h.sum()": "float32",
        "h + 1e-39": "float32",
        "(h > 0) * 0.5": "float32",
        "h.argmax(0) / 2": "float32",
        "amp.ops.softmax(h)": "float32",
        "amp.ops.gelu(h)": "low",
        "h.argmax(0) + 1": "int64",
        "h.astype(np.float64)": "float64",
        "np.exp(h).astype(h.dtype)": "float32",
        "np.zeros_like(h)": "float32",
    }.items(),
)
def test_level_o1(expression, expected, dtype):
    assert dtype_of(eval(f"lambda h, w, b: {expression}"), dtype) == expected


def test_the_normal_range_is_that_of_the_format():
    assert dtype_of(lambda h, w, b: h * 1e9, "float16") == "float32"
    assert dtype_of(lambda h, w, b: h * 1e9, "bfloat16") == "low"


def test_level_od_narrows_only_allow_ops():
    assert dtype_of(lambda h, w, b: w @ w, level="OD") == "low"
    assert dtype_of(lambda h, w, b: w @ w + 1, level="OD") == "float32"


def test_level_o2_narrows_matrix_arguments_but_nothing_computed():
    assert dtype_of(lambda h, w, b: w + w, level="O2") == "low"
    assert dtype_of(lambda h, w, b: b + b, level="O2") == "float32"
    assert dtype_of(lambda h, w, b: np.exp(w) + w, level="O2") == "float32"


def test_the_users_lists_override_the_built_in_ones():
    assert dtype_of(lambda h, w, b: np.exp(w), allow=["exp"]) == "low"
    assert dtype_of(lambda h, w, b: np.tanh(h), deny=np.tanh) == "float32"
    assert dtype_of(lambda h, w, b: np.dot(h, h), deny="matmul") == "float32"
    assert dtype_of(lambda h, w, b: np.exp(h), policy=amp.Policy(follow="exp")) == "low"


def test_the_two_formats_meet_in_float32():
    assert dtype_of(lambda h, w, b: h + w.astype(BF16)) == "float32"


def test_a_vector_is_read_in_float32_and_the_result_rounded_once(backend):
    h, b = np.full((1, 1), 2048, np.float16), np.array([1.0004], np.float32)
    assert amp.autocast(np.add)(h, b) == 2050  # rounding b first would make a tie, and 2048


def test_float64_counts_as_float32(backend):
    x = np.random.default_rng(0).standard_normal((64, 64))
    function = amp.autocast(lambda x: (x @ x, np.exp(x), x == x.max()))
    for wide, single in zip(function(x), function(x.astype(np.float32)), strict=True):
        np.testing.assert_array_equal(wide, single, strict=True)


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def test_a_mask_of_minus_1e9_works_in_float16(backend):
    scores, mask = np.array([[1, 2], [-20, -20]], np.float16), np.array([[0, 1], [1, 1]])
    filled = amp.autocast(lambda s: softmax(np.where(mask, -1e9, s)))(scores)
    np.testing.assert_array_equal(filled, [[1, 0], [0.5, 0.5]])
    added = amp.autocast(lambda s, m: softmax(s + m * -1e9))
    expected = softmax(np.float32(scores) + np.float32(mask * -1e9))
    for kind in (int, bool, np.float16):
        np.testing.assert_array_equal(added(scores, mask.astype(kind)), expected)


def test_sums_do_not_stall(backend):
    total, mean = amp.autocast("bfloat16")(lambda x: (x.sum(), x.mean()))(np.ones(1024, BF16))
    assert (total, mean) == (1024, 1)
    columns = amp.autocast("float16")(lambda x: x.sum(0))(np.ones((4096, 2), np.float16))
    np.testing.assert_array_equal(columns, [4096, 4096])


def test_small_constants_and_positions_give_what_float32_gives(backend):
    def normalised(h):
        return h / (np.linalg.norm(h, axis=-1, keepdims=True) + 1e-12)

    np.testing.assert_array_equal(amp.autocast(normalised)(np.zeros((1, 2), np.float16)), 0)
    h = np.full((2, 1), 1.5, np.float16)
    np.testing.assert_array_equal(amp.autocast(lambda h: h * 4e-8)(h), np.float32(h) * 4e-8)
    rotated = amp.autocast("bfloat16")(lambda h, positions: h * positions[:, None])
    np.testing.assert_array_equal(
        rotated(h.astype(BF16), np.array([1000, 1001])), [[1500], [1501.5]]
    )


def test_a_comparison_narrows_nothing(backend):
    at_least = amp.autocast(lambda x, y: x >= y)
    assert not at_least(np.array([[0.09999]], np.float32), np.array([[0.1]], np.float32)).any()
    assert not amp.autocast(lambda h: h >= 0.1)(np.array([[0.09999]], np.float16)).any()


def test_model_code_cannot_come_to_depend_on_the_format(backend):
    @amp.autocast("bfloat16")
    def count(x):
        h = x @ x
        total = np.zeros_like(h)
        for _ in range(300):
            total += 1
        return total, (1 - np.tri(2, dtype=h.dtype)) * -1e10 + h

    total, masked = count(np.eye(2))
    np.testing.assert_array_equal(total, 300)
    np.testing.assert_array_equal(masked, [[1, np.float32(-1e10)], [0, 1]])


def test_cross_entropy_through_a_sigmoid_is_finite(backend):
    from scipy.special import expit

    loss = amp.autocast(lambda h: -np.log(1 - expit(h)))(np.array([[10]], np.float16))
    np.testing.assert_allclose(loss, 10, rtol=1e-3)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_matmul_rounds_its_operands_and_then_only_its_result(dtype, backend):
    x, w = np.random.default_rng(0).integers(-3000, 3000, (2, 9, 9)) / 64
    exact = np.float64(x.astype(dtype)) @ np.float64(w.astype(dtype))
    product = amp.autocast(dtype)(np.matmul)(x, w)
    np.testing.assert_allclose(
        np.float64(product), exact, rtol=float(ml_dtypes.finfo(dtype).eps) / 2
    )


def test_a_weighted_average_does_not_overflow():
    average = amp.autocast(lambda h, weights: np.average(h + 0, 1, weights))
    assert average(np.full((1, 1), 400, np.float16), np.array([300.0])) == 400
