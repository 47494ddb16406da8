import functools

import numpy as np
import pytest

import amp


@amp.custom_vjp
def sine(x):
    return np.sin(x)


# Twice the true slope, so that a test can tell that the rule was used.
sine.defvjp(lambda x: (sine(x), x), lambda x, g: (2 * g * np.cos(x),))


def test_the_rule_is_used_and_nests():
    assert sine(1.0) == np.sin(1.0)
    assert amp.grad(sine)(1.0) == 2 * np.cos(1.0)
    assert amp.grad(amp.grad(sine))(1.0) == -2 * np.sin(1.0)
    assert amp.grad(lambda x: amp.value_and_grad(sine)(x)[0])(1.0) == 2 * np.cos(1.0)


def test_an_input_that_is_returned_keeps_its_other_gradients():
    flipped = amp.custom_vjp(lambda x: x)
    flipped.defvjp(lambda x: (x, None), lambda _, g: (-g,))
    assert amp.grad(lambda x: 10 * flipped(x) + x)(1.0) == -9


def test_trees_static_arguments_and_unused_results():
    @functools.partial(amp.custom_vjp, nondiff_argnums=[0])
    def scale(factor, tree, offset=0.0):
        return {"a": factor * tree["a"], "b": factor * tree["b"]}

    def backward(factor, _, g):
        g["a"] *= factor
        return {"a": g["a"], "b": g["b"] + 100}, None

    scale.defvjp(lambda *args: (scale(*args), None), backward)
    grads = amp.grad(lambda t: scale(3, tree=t)["a"].sum())({"a": np.ones(1), "b": np.ones(1)})
    assert grads == {"a": 3, "b": 100}


def test_the_rules_may_leave_the_trace():
    @amp.custom_vjp
    def determinant(a):
        return np.linalg.det(np.asarray(a))

    determinant.defvjp(
        lambda a: (determinant(a), np.asarray(a)),
        lambda a, g: (float(g) * np.linalg.det(a) * np.linalg.inv(a).T,),
    )
    np.testing.assert_allclose(
        amp.grad(determinant)(np.array([[1.0, 2], [3, 4]])), [[4, -3], [-2, 1]]
    )


def test_the_backward_rule_runs_under_the_forward_autocast():
    product = amp.custom_vjp(lambda x, w: x @ w)
    product.defvjp(lambda x, w: (x @ w, w), lambda w, g: (g @ w.T, None))
    loss = amp.autocast("bfloat16")(lambda x, w: product(x, w).sum())
    gradient = amp.grad(loss)(np.ones((1, 1), np.float32), np.full((1, 1), 1.001, np.float32))
    np.testing.assert_array_equal(gradient, np.ones((1, 1), np.float32), strict=True)


@pytest.mark.parametrize(
    ("backward", "message"),
    [(lambda _, g: g, "tuple of 1"), (lambda _, g: (g[:1],), r"shape \(1,\)")],
)
def test_a_wrong_cotangent_is_refused(backward, message):
    function = amp.custom_vjp(lambda x: x)
    function.defvjp(lambda x: (x, None), backward)
    with pytest.raises((TypeError, ValueError), match=message):
        amp.grad(lambda x: function(x).sum())(np.ones(2))


def test_a_gradient_is_not_lost_through_a_closure():
    def loss(x):
        function = amp.custom_vjp(lambda y: y * x)
        function.defvjp(lambda y: (y * x, None), lambda _, g: (g,))
        return function(x)

    with pytest.raises(amp.TracingError, match="not among its arguments"):
        amp.grad(loss)(1.0)
