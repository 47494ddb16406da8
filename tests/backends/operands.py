"""Awkward operands for the property tests, and what it means for two results to agree."""

import numpy as np
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from amp.base.formats import BFLOAT16, FLOAT16, FLOAT32

FLOATS = (FLOAT32, FLOAT16, BFLOAT16)
BOOL = np.dtype(bool)
SPECIALS = (0.0, -0.0, 1.0, -1.0, 2.0, 3.0, 0.5, 2.5, 65504.0, 1e-6, -1e-40, 1e-45, 3e38, -1e9)
NON_FINITE = (np.inf, -np.inf, np.nan)

floats = st.sampled_from(FLOATS)
generators = st.integers(0, 2**32).map(np.random.default_rng)
# Around the widths of a vector, a block and a tile.
lengths = st.sampled_from((1, 2, 3, 7, 8, 15, 16, 17, 33, 64, 65, 130, 1024, 1025, 2500))


def examples(count):
    return settings(
        max_examples=count,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


@st.composite
def shapes(draw, *, min_rank=1, max_rank=4, max_size=20_000):
    shape = draw(st.lists(lengths, min_size=min_rank, max_size=max_rank))
    while np.prod(shape) > max_size:
        shape[np.argmax(shape)] //= 3
    return tuple(shape)


def values(rng, shape, dtype, specials=SPECIALS + NON_FINITE):
    if dtype == BOOL:
        return np.asarray(rng.random(shape) < 0.5)
    x = rng.standard_normal(shape) * rng.choice([1e-3, 1, 1, 30], shape)
    x = np.where(rng.random(shape) < 0.2, rng.choice(specials, shape), x)
    with np.errstate(over="ignore"):
        return x.astype(FLOAT32).astype(dtype)


def scrambled(rng, x, *, repeats=False):
    """A read-only `x` whose axes may be permuted in memory, reversed, spaced out or padded.

    With `repeats`, an axis may also have stride 0, which changes the values.
    """
    if x.ndim and rng.random() < 0.75:
        order = rng.permutation(x.ndim) if rng.random() < 0.5 else np.arange(x.ndim)
        steps = rng.choice([1, 1, 1, -1, 2], x.ndim)
        spans = [x.shape[axis] * abs(step) for axis, step in zip(order, steps, strict=True)]
        storage = np.full([n + rng.integers(2) for n in spans], np.nan).astype(x.dtype)
        view = storage[tuple(map(slice, spans))][tuple(slice(None, None, s) for s in steps)]
        view = view.transpose(np.argsort(order))
        view[...] = x
        x = view
    if repeats and x.ndim and rng.random() < 0.2:
        x = np.broadcast_to(x[(slice(None),) * rng.integers(x.ndim) + (slice(1),)], x.shape)
    x.flags.writeable = False
    return x


def layout(x):
    """The strides in elements, for the axes along which they matter."""
    return [stride // x.itemsize for stride, n in zip(x.strides, x.shape, strict=True) if n > 1]


def assert_same_kind(actual, expected):
    assert type(actual) is type(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)


def assert_same_bits(actual, expected):
    assert_same_kind(actual, expected)
    unsigned = f"u{expected.itemsize}"
    np.testing.assert_array_equal(actual.view(unsigned), expected.view(unsigned))


def assert_rounds_from(actual, exact, slack):
    """`actual` must be the rounding of a float32 value that is within `slack` of `exact`."""
    with np.errstate(all="ignore"):
        exact = np.asarray(exact, np.float64)
        slack = np.where(np.isfinite(exact), slack, 0)
        low, high = (
            np.asarray(edge).astype(FLOAT32).astype(actual.dtype).astype(np.float64)
            for edge in (exact - slack, exact + slack)
        )
        actual = np.asarray(actual).astype(np.float64)
    good = np.where(np.isnan(exact), np.isnan(actual), (low <= actual) & (actual <= high))
    assert good.all(), f"got {actual[~good][:5]}, expected {exact[~good][:5]}"
