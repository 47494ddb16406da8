"""A compiled loop updates its array in place, in the forward and in the backward pass."""

import numpy as np
import pytest

import amp
from amp.backends.cpu.program import CpuProgram
from amp.ir.plan import Write, nbytes
from tests.backends.recomputation import assert_gradient_finds_the_maximum
from tests.numerics import relative_l2
from tests.tracing import loops
from tests.tracing.loops import LOOPS, arguments, loss_of

ORDERS = {
    "outside": lambda f: amp.compile(amp.grad(f, (0, 1))),
    "inside": lambda f: amp.grad(amp.compile(f), (0, 1)),
}


def _sampled(*sample, among=LOOPS):
    return [pytest.param(x, marks=() if x in sample else pytest.mark.slow) for x in among]


@pytest.mark.parametrize("order", ["inside", pytest.param("outside", marks=pytest.mark.slow)])
@pytest.mark.parametrize("loop", _sampled(loops.layers, loops.prefixes, loops.scattered))
def test_the_compiled_gradient_of_a_loop_is_the_eager_one(loop, order):
    args, compiled = arguments(10), ORDERS[order](loss_of(loop))
    for _ in range(2):
        for found, expected in zip(
            compiled(*args), amp.grad(loss_of(loop), (0, 1))(*args), strict=True
        ):
            np.testing.assert_allclose(found, expected, rtol=1e-11, atol=1e-13)


@pytest.mark.parametrize("loop", _sampled(loops.overwritten))
def test_fused_kernels_read_each_row_before_it_is_overwritten(loop):
    args, loss = arguments(12, dtype=np.float32), amp.autocast("float16")(loss_of(loop))
    found, expected = ORDERS["inside"](loss)(*args), amp.grad(loss, (0, 1))(*args)
    assert max(map(relative_l2, found, expected)) < 2e-3


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(  # the products of prefixes are themselves quadratic
    "loop", _sampled(loops.rows, among=[x for x in LOOPS if x is not loops.prefixes])
)
def test_a_compiled_gradient_writes_bytes_in_proportion_to_the_steps(loop, order, monkeypatch):
    written, build = [], CpuProgram.__init__

    def counting(self, plan):
        steps = (step for step in plan.steps if not isinstance(step, Write))
        written[-1] += sum(map(nbytes, {x for step in steps for x in step.writes}))
        build(self, plan)

    monkeypatch.setattr(CpuProgram, "__init__", counting)
    for steps in (16, 48):
        written.append(0)
        ORDERS[order](loss_of(loop))(*arguments(steps))
    assert 0 < written[1] < 3.4 * written[0]


@pytest.mark.slow
def test_a_maximum_is_found_again_in_a_row_that_was_copied_before_a_write():
    def loss(x):
        hs, total = x * 2, 0
        for t in range(x.shape[1]):
            total = total + amp.recompute(lambda h: np.cos(h.sum(-1)))(hs[:, t, ::2]).max()
            hs[:, t] = np.sin(hs[:, t - 1])
        return total

    assert_gradient_finds_the_maximum(loss, (5, 10, 66))


def test_on_a_gpu(cp):
    args, loss = arguments(12, dtype=np.float32), loss_of(loops.overwritten)
    expected, compiled = amp.grad(loss, (0, 1))(*args), ORDERS["inside"](loss)
    for gradient in (amp.grad(loss, (0, 1)), compiled, compiled):
        found = [g.get() for g in gradient(*map(cp.asarray, args))]
        assert max(map(relative_l2, found, expected)) < 1e-5
