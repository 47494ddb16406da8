"""Loops that fill or read an array part by part are exact, and cost what their parts cost."""

import itertools
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, basic_indices

import amp
from amp.backends import reference
from amp.passes.regions import locate
from amp.primitives import Kind
from amp.primitives.movement import getitem, reshape, transpose
from tests.numerics import check_gradients, relative_l2
from tests.tracing import loops
from tests.tracing.loops import LOOPS, arguments, loss_of

pytestmark = pytest.mark.usefixtures("reference_backend")


@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_has_numpys_values_and_the_right_first_and_second_derivatives(loop):
    args = arguments(18)
    np.testing.assert_allclose(amp.vjp(loop, *args)[0], loop(*args), rtol=1e-13, atol=1e-14)
    check_gradients(loop, *args, order=2)


@pytest.mark.parametrize("loop", LOOPS)
def test_recompute_and_a_second_pullback_change_no_bit(loop):
    args = arguments(18)
    for function in (loop, amp.autocast("bfloat16")(loop)):
        result, pullback = amp.vjp(function, *args)
        expected = pullback(result)
        for other in (pullback, amp.vjp(amp.recompute(function), *args)[1]):
            np.testing.assert_equal(other(result), expected)


@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_under_autocast_is_close_to_float64(loop):
    args = arguments(18)
    found = amp.grad(amp.autocast("float16")(loss_of(loop)), (0, 1))(*args)
    assert max(map(relative_l2, found, amp.grad(loss_of(loop), (0, 1))(*args))) < 1e-2


def _cost(function, steps, monkeypatch):
    """Return the peak of memory, and the bytes of all new arrays, which stand for the time."""
    made, run = [0], reference.run

    def counting(op, operands, attrs, dtype):
        result = run(op, operands, attrs, dtype)
        if op.kind is not Kind.MOVEMENT or not np.may_share_memory(result, operands[0]):
            made[0] += result.nbytes
        return result

    args = arguments(steps, 16, 32)
    with monkeypatch.context() as patch:
        patch.setattr(reference, "run", counting)
        tracemalloc.start()
        amp.grad(function, (0, 1))(*args)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return np.array([peak, made[0]])


_WRAPS = {"plain": lambda f: f, "autocast": amp.autocast("bfloat16"), "recompute": amp.recompute}
_SAMPLE = {("autocast", loops.rows), ("autocast", loops.prefixes), ("recompute", loops.rows)}


@pytest.mark.parametrize(
    ("name", "loop"),
    [
        pytest.param(*case, marks=() if case[0] == "plain" or case in _SAMPLE else pytest.mark.slow)
        for case in itertools.product(_WRAPS, LOOPS)
    ],
)
def test_the_cost_of_a_gradient_is_linear_in_the_steps(name, loop, monkeypatch):
    few, many = (_cost(_WRAPS[name](loss_of(loop)), n, monkeypatch) for n in (16, 48))
    memory, work = many / few
    assert memory < 3.4
    assert work < 3.4 or loop is loops.prefixes  # whose own products are quadratic


def test_a_pullback_is_not_disturbed_by_writes_to_a_buffer_that_was_returned():
    def both(w, x):
        hs = loops.rows(w, x)
        return hs[-1], hs

    args = arguments(18)
    last, pullback, hs = amp.vjp(both, *args, has_aux=True)
    expected = pullback(last)
    hs[:] = np.nan
    np.testing.assert_equal(pullback(last), expected)


def test_a_gradient_inside_the_loop_keeps_its_row_when_that_is_overwritten():
    def descend(w, x):
        hs = x * 1
        for t in range(len(x)):
            hs[t] -= amp.grad(lambda h: (np.sin(h @ w) * hs[t - 1]).sum())(hs[t])  # noqa: B023
        return hs

    check_gradients(descend, *arguments(10))


def test_a_callers_array_gets_writes_that_overlap_their_own_source():
    def shift(w, state, order):
        for _ in range(3):
            state[1:4] = state[:3]
            order[order[:2]] = order[1:3]
        return (w * state).sum()

    traced, plain = ([np.arange(40.0), np.array([1, 0, 2, 3])] for _ in range(2))
    shift(1.0, *plain)
    np.testing.assert_array_equal(amp.grad(shift)(np.ones(40), *traced), plain[0])
    np.testing.assert_equal(traced, plain)


def test_many_reads_of_a_16_bit_array_are_summed_in_float32():
    def loss(x):
        return sum(x[0].astype(np.float32).sum() for _ in range(3000))  # float16 stops at 2048

    assert (amp.grad(loss)(np.ones((4000, 2), np.float16))[0] == 3000).all()


@settings(max_examples=150)
@given(st.data())
def test_a_located_region_holds_the_elements_of_the_view(data):
    shape = data.draw(array_shapes(max_dims=4, max_side=4))
    view = whole = np.arange(np.prod(shape)).reshape(shape)
    looks = []
    for op in data.draw(st.lists(st.sampled_from([getitem, transpose, reshape]), max_size=4)):
        if op is getitem:
            index = data.draw(basic_indices(view.shape, allow_newaxis=True))
            attrs = {"index": index if type(index) is tuple else (index,)}
        elif op is transpose:
            attrs = {"axes": data.draw(st.permutations(range(view.ndim)))}
        else:
            attrs = {"to": (2, -1) if view.size and not view.size % 2 else (-1,)}
        looks.append((op, attrs))
        view = np.asarray(op.reference(view, **attrs))
    if region := locate(shape, looks):
        np.testing.assert_array_equal(region.arranged(view), whole[region.at], strict=True)
    else:
        assert not view.size or reshape in dict(looks)
