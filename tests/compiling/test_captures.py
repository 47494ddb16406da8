"""Captured arrays are compared bit for bit at each call, without being copied."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import amp

pytestmark = pytest.mark.usefixtures("reference_backend")

LAYOUTS = {
    "dense": lambda x: x,
    "transposed": lambda x: x.T,
    "reversed": lambda x: x[::-1, ::-1],
    "gaps": lambda x: x[1:, ::2],
}


def counting(captured):
    """Return a compiled function that reaches `captured`, and a list with an item per recording."""
    recordings = []

    def function(x):
        recordings.append(len(captured))
        return x + 1

    compiled = amp.compile(function)
    return lambda: compiled(np.ones(2, np.float32)), recordings


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, ">f8", complex])
def test_only_a_change_of_bits_records_again(layout, dtype):
    captured = LAYOUTS[layout](np.zeros((300, 200), dtype))
    captured[3, 3] = np.nan
    call, recordings = counting(captured)
    for count, corner in enumerate([(0, 0), (150, 50), (-1, -1)], 1):
        call(), call()
        assert len(recordings) == count
        captured[corner] = -0.0
    call()
    assert len(recordings) == 4


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [bool, "M8[s]", "U2", object, "i1,f4"])
def test_a_change_is_seen_in_any_dtype(layout, dtype):
    captured = LAYOUTS[layout](np.zeros((4, 6), dtype))
    call, recordings = counting(captured)
    call(), call()
    assert len(recordings) == 1
    captured[-1, -1] = np.ones((), dtype)[()]
    call()
    assert len(recordings) == 2


def test_a_new_mask_is_a_change():
    captured = np.ma.zeros(3)
    call, recordings = counting(captured)
    call()
    captured[1] = np.ma.masked
    call()
    assert len(recordings) == 2


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_call_does_not_copy_a_captured_array(layout):
    captured = LAYOUTS[layout](np.zeros((1024, 1024), np.float32))
    call, _ = counting(captured)
    call()
    tracemalloc.start()
    try:
        call()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < captured.nbytes / 10
