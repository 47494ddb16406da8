"""A recording has no casts until the pass inserts them, and is differentiated after that."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import amp
from amp.passes.insert_casts import CastInserter
from tests.compiling.programs import assert_identical

pytestmark = pytest.mark.usefixtures("reference_backend")

X, W = np.random.default_rng(0).standard_normal((2, 5, 5), np.float32)


@amp.custom_vjp
def project(x, w):
    return x @ w


project.defvjp(lambda x, w: (x @ w, (x, w)), lambda saved, g: (g @ saved[1].T * 3, saved[0].T @ g))


def block(x, w):
    return np.tanh(x @ w) @ w


def summed(function):
    return lambda x, w: (function(x, w) * x).sum()


def test_the_pass_is_given_subgraphs_and_no_casts(monkeypatch):
    given, run = [], CastInserter.run

    def spy(self, nodes, *rest):
        given.append(list(nodes))
        return run(self, nodes, *rest)

    def model(x, w):
        return amp.ops.softmax(project(amp.recompute(block)(x, w), w))

    def names(nodes):
        return [(n.op.name, names(n.body.nodes)) if n.body else n.op.name for n in nodes]

    monkeypatch.setattr(CastInserter, "run", spy)
    amp.vjp(amp.compile(amp.autocast("float16")(model)), X, W)
    assert names(given[0]) == [
        ("recompute", ["matmul", "tanh", "matmul"]),
        ("custom_vjp", ["identity", "identity", "matmul", "identity"]),
        "softmax",
    ]


def two_inner_gradients(x, w):
    """Both cast `w`, which the code before them casts too."""
    h = x @ w
    for _ in range(2):
        h = h - amp.grad(lambda h: block(h, w).sum())(h)
    return h


FUNCTIONS = {
    "plain": block,
    "custom": lambda x, w: project(x, w) + x @ w + project(x @ w, w),
    "recomputed": lambda x, w: amp.recompute(block)(x @ w, w) @ w,
    "custom in recomputed": amp.recompute(lambda x, w: project(block(x, w), w) @ w),
    "gradient in recomputed": amp.recompute(amp.grad(summed(block))),
    "fused": lambda x, w: amp.ops.layer_norm(amp.ops.softmax(x @ w) @ w, w[0]),
    "constants": lambda x, w: x @ (np.ones_like(w) @ np.full_like(w, 0.1)),
    "gradient of a constant": lambda x, w: amp.grad(lambda t: (x @ w * t * t).sum())(0.3) * x,
    "two inner gradients": two_inner_gradients,
    "level O2": lambda x, w: x @ w + amp.autocast("float16", level="O2")(block)(x, w),
}


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("inside", [False, True], ids=["of compiled", "compiled"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_gradients_equal_eager_ones_to_the_bit(name, inside, order):
    loss = summed(amp.autocast("float16")(FUNCTIONS[name]))
    if order == 2:
        loss = summed(amp.grad(loss, 1))
    gradients = amp.grad(loss, (0, 1))
    compiled = amp.compile(gradients) if inside else amp.grad(amp.compile(loss), (0, 1))
    assert_identical(compiled(X, W), gradients(X, W))


def test_a_site_entry_reaches_into_a_custom_backward_rule():
    def backward(w, g):
        return g @ w.T, None

    function = amp.custom_vjp(lambda x, w: x @ w)
    function.defvjp(lambda x, w: (x @ w, w), backward)
    results = []
    for sites in ([], [{"function": backward.__qualname__.replace(".<locals>", "")}]):
        under = amp.autocast(policy=amp.Policy(sites=sites))
        gradient = under(amp.grad(lambda x, w: np.sin(function(x, w)).sum()))
        results.append(gradient(X, W))
        assert_identical(amp.compile(gradient)(X, W), results[-1])
    assert not np.array_equal(*results)


def test_a_gradient_that_depends_on_no_argument_can_be_read():
    assert_identical(amp.compile(lambda x: x * float(amp.grad(np.square)(2.0)))(X), X * 4)


def test_a_pullback_that_leaks_from_a_recording_raises():
    leaked = []
    amp.compile(lambda x: leaked.append(amp.vjp(np.square, x)[1]))(X)
    with pytest.raises(amp.TracingError, match=r"pullback was made while amp\.compile"):
        leaked[0](X)


def test_a_gradient_in_another_thread_raises():
    def gradient(x):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(amp.grad(np.sum), x).result()

    with pytest.raises(amp.TracingError, match="another thread"):
        amp.compile(gradient)(X)
