"""The ulp bounds that kernels/common/functions.h and docs/kernels.md state."""

import numpy as np
import pytest
from scipy import special

from amp.base.formats import FLOAT32
from amp.primitives import PRIMITIVES

BOUNDS = {
    "exp": (np.exp, 1.5),
    "log": (np.log, 1.5),
    "tanh": (np.tanh, 1.5),
    "sigmoid": (special.expit, 3),
    "erf": (special.erf, 1.5),
    "erfc": (special.erfc, 7),
}


def worst_error(compiled, name, bits):
    """In ulps, over the floats with these bits. Special results must be met exactly."""
    x = bits.astype(np.uint32).view(FLOAT32)
    actual = compiled(PRIMITIVES[name], (x,), {}, FLOAT32)
    with np.errstate(all="ignore"):
        exact = BOUNDS[name][0](x.astype(np.float64))
        rounded = exact.astype(FLOAT32)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(actual[~finite], rounded[~finite])
    actual, exact = actual[finite], exact[finite]
    assert (np.signbit(actual) == np.signbit(exact)).all()
    assert (actual[exact == 0] == 0).all()
    ulp = np.ldexp(1.0, np.frexp(np.maximum(np.abs(exact), 2.0**-126))[1] - 24)
    return np.max(np.abs(actual - exact) / ulp, initial=0)


@pytest.mark.parametrize("name", BOUNDS)
def test_error_is_within_the_stated_bound(compiled, name):
    edges = np.array([0, 1e-45, 2**-126, 0.625, 1, 10, 10.1, 88.72284, 103.97208, np.inf], FLOAT32)
    near = np.concatenate([edges, -edges]).view(np.uint32)[:, None] + np.arange(-50, 50)
    bits = np.concatenate([np.arange(0, 2**32, 4099), near.ravel() % 2**32])
    assert worst_error(compiled, name, bits) <= BOUNDS[name][1]


@pytest.mark.slow
@pytest.mark.parametrize("name", BOUNDS)
def test_error_is_within_the_stated_bound_on_a_dense_sweep(compiled, name):
    for start in range(0, 2**32, 2**24):
        assert worst_error(compiled, name, np.arange(start, start + 2**24, 61)) <= BOUNDS[name][1]
