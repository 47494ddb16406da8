import dataclasses
import tracemalloc

import numpy as np
import pytest

import amp
from tests.numerics import BF16


@dataclasses.dataclass
class Params:
    w: np.ndarray
    steps: np.ndarray
    name: str


def test_a_gradient_has_its_parameters_tree_and_dtypes():
    tree = {
        "record": Params(np.ones((2, 2), BF16), np.arange(2), "a"),
        "list": [np.ones(2, np.float16), 2.0, np.ones(3)],
    }

    def loss(p):
        return (p["record"].w @ p["record"].w * p["list"][0] * p["list"][1]).sum()

    grads = amp.grad(amp.autocast("bfloat16")(loss))(tree)
    assert (grads["record"].steps, grads["record"].name) == (None, None)
    np.testing.assert_array_equal(grads["record"].w, np.full((2, 2), 8, BF16), strict=True)
    np.testing.assert_array_equal(grads["list"][0], np.full(2, 8, np.float16), strict=True)
    assert grads["list"][1] == 8
    np.testing.assert_array_equal(grads["list"][2], np.zeros(3), strict=True)


def test_argnums_and_aux():
    function = amp.value_and_grad(lambda a, b, c: (a * b * c, {"sum": a + b}), (0, -1), True)
    assert function(2.0, 3.0, 5.0) == ((30, {"sum": 5}), (15, 6))


def test_each_gradient_is_an_array_of_its_own():
    a, b = amp.grad(lambda a, b: (a + b).sum(), (0, 1))(np.ones(2), np.ones(2))
    a += 1
    np.testing.assert_array_equal(b, 1)


def test_control_flow_on_values_works():
    def halve_until_small(x):
        while x > 1:
            x = x / 2
        return x

    assert amp.grad(halve_until_small)(7.0) == 1 / 8


def test_nested_gradients_do_not_confuse_their_variables():
    assert amp.grad(lambda x: x * amp.grad(lambda y: x + y)(x))(3.0) == 1
    assert amp.grad(lambda x: amp.grad(lambda y: x * y * y)(x))(3.0) == 12
    assert amp.grad(amp.grad(amp.grad(np.sin)))(1.0) == -np.cos(1.0)


def test_grad_works_inside_autocast_too():
    x = np.full((2, 2), 1.001, np.float32)

    def loss(x):
        return (x @ x).sum()

    inside = amp.autocast("bfloat16")(amp.grad(loss))(x)
    np.testing.assert_array_equal(inside, np.full((2, 2), 4, np.float32), strict=True)


def test_backward_ops_have_their_forward_ops_precision():
    function = amp.grad(amp.autocast("float16")(lambda w, x: np.exp(x @ w).sum()))
    graph = amp.make_graph(function)(np.ones((2, 2), np.float32), np.ones((3, 2), np.float32))
    backward = {
        n.backward_of.name: n
        for n in graph.nodes
        if n.op.name in ("matmul", "multiply") and n.backward_of
    }
    assert backward["exp"].output.dtype == np.float32
    assert {x.dtype.name for x in (*backward["matmul"].inputs, backward["matmul"].output)} == {
        "float16"
    }


def test_fan_in_is_summed_in_float32(backend):
    @amp.autocast("bfloat16")
    def used_often(h):
        return sum((h * 1).sum() for _ in range(1024))

    assert amp.grad(used_often)(np.ones((1, 1), BF16)) == 1024  # bfloat16 alone stalls at 256


def test_a_float32_bias_gets_a_gradient_beyond_float16s_range(backend):
    loss = amp.autocast("float16")(lambda b, h: (h + b).sum() * 1000)
    assert amp.grad(loss)(np.zeros(1, np.float32), np.ones((1000, 1), np.float16)) == 1e6


def test_a_gradient_rule_rounds_once(backend):
    x = np.linspace(1, 2, 64).astype(BF16)
    y = np.float32(np.tanh(np.float32(x)).astype(BF16))
    gradient = amp.grad(lambda x: np.tanh(x).astype(np.float32).sum())(x)
    np.testing.assert_array_equal(gradient, (1 - y * y).astype(BF16))


def test_only_what_a_rule_needs_is_kept():
    x, held = np.ones(1 << 18), []

    def loss(x):
        for _ in range(20):
            x = np.negative(x * 3 + 1).reshape(2, -1)
        x = np.exp(x * 0)
        held.append(tracemalloc.get_traced_memory()[0])
        return x.sum()

    tracemalloc.start()
    amp.grad(loss)(x)
    tracemalloc.stop()
    assert x.nbytes <= held[0] < 1.5 * x.nbytes


def test_a_pullback_can_be_reused_whatever_happens_to_the_arrays():
    x = np.array([1.0, 2.0])
    (square, exp), pullback, aux = amp.vjp(lambda x: ((x * x, np.exp(x)), 7), x, has_aux=True)
    x[:] = square[:] = exp[:] = 0
    for factor in (1, 10):
        (gradient,) = pullback((np.full(2, factor), np.array([1.0, 0.0])))
        np.testing.assert_allclose(gradient, [2 * factor + np.e, 4 * factor])
    assert aux == 7
    with pytest.raises(ValueError, match=r"shape \(3,\), but its value has \(2,\)"):
        pullback((np.ones(3), np.ones(2)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: amp.grad(np.exp)(x), r"returned float64\[2\]"),
        (lambda x: amp.grad(np.argmax)(x), "returned int64"),
        (lambda x: amp.grad(lambda x: (x.sum(), 1))(x), "has_aux=True"),
        (lambda x: amp.grad(np.sum, has_aux=True)(x), "must return a pair"),
        (lambda x: amp.grad(np.sum, 1)(x), "1 positional"),
        (lambda x: amp.grad(np.sum)(np.ma.array(x)), "MaskedArray"),
    ],
)
def test_misuse_names_the_cause(call, message):
    with pytest.raises(TypeError, match=message):
        call(np.ones(2))


def test_a_gradient_penalty_trains_in_float16():
    def critic(x, params):
        return (np.tanh(x @ params["w1"]) @ params["w2"]).sum()

    def penalty(params, x):
        return np.mean((np.linalg.norm(amp.grad(critic)(x, params), axis=-1) - 1) ** 2)

    rng = np.random.default_rng(0)
    params = {"w1": rng.normal(0, 0.1, (4, 32)), "w2": rng.normal(0, 0.1, (32, 1))}
    x = rng.standard_normal((64, 4))
    graph = amp.make_graph(amp.grad(amp.autocast(penalty)))(params, x)
    assert {n.output.dtype.name for n in graph.nodes if n.op.name == "matmul"} == {"float16"}
    opt = amp.MixedPrecision(amp.optim.Adam(3e-3), params, dtype="float16")
    losses = [opt.minimize(penalty, x).loss for _ in range(150)]
    assert losses[0] > 0.5 > 0.01 > losses[-1]
