"""`make_graph` and `check_nan_inf`."""

import re

import numpy as np
import pytest

import amp


@amp.autocast("float16")
def layer(params, x):
    h = x @ params["w"]
    return np.exp(h * 2).sum()


def test_a_graph_shows_each_op_cast_dtype_and_line():
    graph = amp.make_graph(layer)({"w": np.ones((2, 3), np.float32)}, np.ones((4, 2), np.float16))
    line = layer.__wrapped__.__code__.co_firstlineno + 2
    at = "test_inspection.py:{} in layer:".format
    assert re.sub(" +", " ", str(graph)).splitlines() == [
        "%params.w: float32[2,3]",
        "%x: float16[4,2]",
        f'%0: float16[2,3] = cast(%params.w) # for matmul {at(line)} x @ params["w"]',
        f'%1: float16[4,3] = matmul(%x, %0) # allow {at(line)} x @ params["w"]',
        f"%2: float16[4,3] = multiply(%1, 2) # follow {at(line + 1)} h * 2",
        f"%3: float32[4,3] = exp(%2) # deny {at(line + 1)} np.exp(h * 2)",
        f"%4: float32[] = sum(%3, axis=[0, 1], keepdims=False) # deny {at(line + 1)} "
        "np.exp(h * 2).sum()",
        "return %4",
    ]


def run(w):
    return layer({"w": np.full((1, 1), w, np.float32)}, np.ones((1, 1), np.float32))


def test_the_first_bad_op_is_named_and_underlined(backend):
    with pytest.raises(amp.NonFiniteError) as caught, amp.check_nan_inf():
        run(40000)
    problem, source, underline, _ = str(caught.value).splitlines()
    assert problem.endswith(
        "in layer: multiply overflows float16 (largest value 8e+04, limit 65504)"
    )
    assert source[underline.index("^") : len(underline)] == "h * 2"
    assert run(40000) == np.inf


@pytest.mark.parametrize(
    ("w", "message"), [(1e5, "the cast for matmul overflows"), (100, "exp gives inf in float32")]
)
def test_it_works_as_a_decorator(w, message):
    for checked in (amp.check_nan_inf()(run), amp.check_nan_inf(run)):
        assert np.isfinite(checked(1))
        with pytest.raises(amp.NonFiniteError, match=message):
            checked(w)


def test_a_backward_op_is_blamed_on_its_forward_line():
    def root(x):
        return np.sqrt(x).sum()

    with pytest.raises(amp.NonFiniteError, match=r"root: the gradient of sqrt gives inf"):
        amp.check_nan_inf(amp.grad(root))(np.zeros(2))


def test_a_mask_is_no_fault_until_it_covers_a_whole_row():
    attend = amp.check_nan_inf(
        amp.autocast(lambda x, keep: amp.ops.softmax(np.where(keep, x @ x, -np.inf)))
    )
    np.testing.assert_array_equal(attend(np.eye(2), np.eye(2, dtype=bool)), np.eye(2))
    assert np.isnan(attend(np.full((2, 2), np.nan), np.eye(2, dtype=bool))).all()
    with pytest.raises(amp.NonFiniteError, match="softmax gives nan"):
        attend(np.eye(2), np.zeros((2, 2), bool))
