import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from amp.backends import cpu, reference
from amp.backends.updates import Coefficients, Method, Weights
from tests.numerics import BF16

FORMATS = st.sampled_from([np.float32, np.float16, BF16])
SIZES = st.sampled_from([0, 1, 7, 255, 257, 1000, 65536, 70001])
SPECIALS = [0.0, 1e-40, 6e-8, 3e38, math.inf, -math.inf, math.nan]
TABLES = st.lists(st.tuples(SIZES, FORMATS, FORMATS, st.sampled_from(SPECIALS)), max_size=6)


def gradients(table):
    rng, grads = np.random.default_rng(0), []
    for size, dtype, _, special in table:
        g = rng.standard_normal(size)
        g[-1:] = special
        with np.errstate(over="ignore"):
            grads.append(g.astype(dtype))
    return grads


@settings(max_examples=40)
@given(TABLES)
def test_each_norm_is_the_sum_of_that_arrays_squares(isa, table):
    grads = gradients(table)
    expected = [math.fsum(np.float64(g) ** 2) for g in map(np.atleast_1d, grads)]
    np.testing.assert_allclose(cpu.squared_norms(grads), expected, rtol=1e-12)


def updated(backend, method, table):
    coefficients = Coefficients(0.1, 0.3, 0.01, 0.99, 0.9, 0.1, 0.95, 0.05, 1.7, 1e-8)
    rng = np.random.default_rng(1)
    masters, *moments = (
        [rng.random(size, np.float32) for size, *_ in table] for _ in range(1 + method.moments)
    )
    working = [w.astype(row[2], copy=False) for w, row in zip(masters, table, strict=True)]
    backend.update(method, coefficients, gradients(table), Weights(masters, working, moments))
    return [np.float32(x) for column in (masters, working, *moments) for x in column]


@pytest.mark.parametrize("method", Method)
@settings(max_examples=20)
@given(TABLES)
def test_the_fused_update_equals_the_reference(isa, method, table):
    np.testing.assert_equal(updated(cpu, method, table), updated(reference, method, table))


def test_an_update_too_large_for_the_cache_equals_the_reference(isa):
    table = [(3, np.float32, BF16, 0.0), ((1 << 22) + 5, BF16, np.float16, 0.0)]
    np.testing.assert_equal(
        updated(cpu, Method.ADAM, table), updated(reference, Method.ADAM, table)
    )
