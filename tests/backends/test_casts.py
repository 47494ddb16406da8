import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from amp.base.formats import BFLOAT16, FLOAT16, FLOAT32
from amp.primitives.elementwise import cast
from tests.backends.operands import (
    BOOL,
    FLOATS,
    assert_same_bits,
    examples,
    generators,
    layout,
    scrambled,
    shapes,
    values,
)

EVERY_PATTERN = np.arange(2**16, dtype=np.uint16)
halves = pytest.mark.parametrize("half", [FLOAT16, BFLOAT16], ids=str)
formats = st.sampled_from((*FLOATS, BOOL))


def astype(x, dtype):
    with np.errstate(all="ignore"):
        return x.astype(dtype)


def check(compiled, x, dtype):
    """Vectors, the scalar loop for short rows, and the strided path."""
    spaced = np.repeat(x, 2)
    for view in (x, spaced[::2], spaced[: x.size // 2 * 4].reshape(-1, 4)[:, 1:3]):
        assert_same_bits(compiled(cast, (view,), {}, dtype), astype(view, dtype))


@halves
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_16_bit_value_converts_as_in_numpy(compiled, half, dtype):
    x = EVERY_PATTERN.view(half)
    check(compiled, x, dtype)
    check(compiled, x[~np.isnan(astype(x, FLOAT32))], dtype)  # a NaN takes its neighbours along


@halves
def test_every_value_and_tie_and_their_neighbours_round_as_in_numpy(compiled, half):
    exact = astype(EVERY_PATTERN[: 2**15].view(half), FLOAT32)
    exact = exact[np.isfinite(exact)].astype(np.float64)
    exact = np.append(exact, 2 * exact[-1] - exact[-2])  # the step into infinity has a tie too
    points = np.concatenate([exact[:-1], (exact[:-1] + exact[1:]) / 2]).astype(FLOAT32)
    points = np.concatenate([points, np.nextafter(points, np.inf), np.nextafter(points, 0)])
    check(compiled, np.concatenate([points, -points]), half)


@halves
def test_nan_payloads_narrow_as_in_numpy(compiled, half):
    payloads = np.concatenate([np.arange(2**14), np.arange(0, 2**23, 499), [2**23 - 1]])
    bits = np.concatenate([0x7F800000 | payloads, 0xFF800000 | payloads]).astype(np.uint32)
    check(compiled, bits.view(FLOAT32), half)


@pytest.mark.slow
@halves
def test_every_float32_rounds_as_in_numpy(compiled, half):
    # NumPy takes a minute over the floats that underflow or overflow float16, so those are sampled.
    for top in range(2**9):
        step = 1 if half == BFLOAT16 or 101 <= top % 256 <= 143 else 257
        fractions = np.arange(0, 2**23, step, dtype=np.uint32)
        for start in range(0, fractions.size, 2**18):  # a piece stays in the processor's cache
            x = (fractions[start : start + 2**18] + (top << 23)).view(FLOAT32)
            assert compiled(cast, (x,), {}, half).tobytes() == astype(x, half).tobytes()


@examples(150)
@given(shapes(min_rank=0, max_size=120_000), formats, formats, generators)
def test_any_layout_converts_and_keeps_its_order(compiled, shape, source, target, rng):
    x = scrambled(rng, values(rng, shape, source), repeats=True)
    actual, expected = compiled(cast, (x,), {}, target), astype(x, target)
    assert_same_bits(actual, expected)
    assert layout(actual) == layout(expected)
    assert not np.shares_memory(actual, x)
