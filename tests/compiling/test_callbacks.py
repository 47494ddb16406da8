"""A `custom_vjp` function that needs values is called on them by the compiled program."""

import math

import numpy as np
import pytest
import scipy.linalg
import scipy.special

import amp

pytestmark = pytest.mark.filterwarnings("ignore::amp.PrecisionWarning")

ORDERS = [lambda f: amp.grad(amp.compile(f)), lambda f: amp.compile(amp.grad(f))]
MATRICES = np.random.default_rng(0).standard_normal((3, 4, 4))

bessel = amp.custom_vjp(scipy.special.j0)
bessel.defvjp(lambda x: (bessel(x), x), lambda x, g: (-g * scipy.special.j1(x),))


@amp.custom_vjp
def solve_and_logdet(a, b):
    """This raises on zeros, and so does its fwd."""
    return _solve_forward(a, b)[0]


def _solve_forward(a, b):
    factor = scipy.linalg.cho_factor(memoryview(np.asarray(a)))
    x = scipy.linalg.cho_solve(factor, np.asarray(b))
    return {"x": x, "logdet": 2 * sum(map(math.log, np.diag(factor[0])))}, (factor, x, a.shape)


def _solve_backward(saved, g):
    (factor, lower), x, shape = saved
    inverse = scipy.linalg.cho_solve((np.array(factor.tolist()), lower), np.eye(shape[0]))
    for_b = inverse @ g["x"]
    return g["logdet"] * inverse - np.outer(for_b, x), for_b


solve_and_logdet.defvjp(_solve_forward, _solve_backward)


def ridge(m, solve=solve_and_logdet):
    found = solve(m @ m.T + np.eye(4), np.sin(m[0]))
    again = solve(m.T @ m + found["logdet"] * np.eye(4), found["x"])
    return (again["x"] ** 2).sum() + again["logdet"]


def with_rules(a, b):
    return {"x": np.linalg.solve(a, b), "logdet": np.linalg.slogdet(a)[1]}


@pytest.mark.usefixtures("backend")
def test_each_replay_calls_the_function_on_its_own_values():
    compiled = amp.compile(ridge)
    for m in MATRICES:
        np.testing.assert_allclose(compiled(m), ridge(m, with_rules), rtol=1e-12)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("wrap", [lambda f: f, amp.recompute])
def test_both_rules_are_called_with_several_results(order, wrap):
    gradient = order(wrap(lambda m: ridge(m)))
    for m in MATRICES:
        np.testing.assert_allclose(gradient(m), amp.grad(ridge)(m, with_rules), atol=1e-12)


@pytest.mark.parametrize("order", ORDERS)
def test_the_function_runs_under_the_autocast_of_its_call(order):
    loss = amp.autocast("float16")(lambda m: bessel(m @ m).sum())
    gradient = order(loss)
    for m in MATRICES:
        np.testing.assert_allclose(gradient(m), amp.grad(loss)(m), rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("order", ORDERS)
def test_a_rule_may_branch_on_values_and_return_none(order):
    ramp = amp.custom_vjp(lambda scale, x: scale * x if x > 0 else 0 * x, nondiff_argnums=[0])
    ramp.defvjp(lambda s, x: (ramp(s, x), x), lambda s, x, g: (s * g if x > 0 else None,))
    gradient = order(lambda x: ramp(3, x[0]) + ramp(5, x[1]))
    assert gradient(np.array([1.0, -1])).tolist() == [3, 0]
    assert gradient(np.array([-1.0, 1])).tolist() == [0, 5]


def test_a_result_that_changes_its_type_raises():
    positive = amp.custom_vjp(lambda x: np.extract(x > 0, x))
    compiled = amp.compile(lambda x: positive(x).sum())
    assert compiled(np.array([1.0, -1])) == 1
    with pytest.raises(
        amp.TracingError, match=r"return float64\[1\], and now returns float64\[2\]"
    ):
        compiled(np.array([1.0, 1]))


def test_a_function_that_reads_a_loop_variable_raises():
    def series(x):
        for n in range(2):
            x = amp.custom_vjp(lambda y: scipy.special.jv(n, y))(x)  # noqa: B023
        return x

    with pytest.raises(amp.TracingError, match="other results when it is called again"):
        amp.compile(series)(np.ones(2))


def test_a_function_that_closes_over_a_traced_array_raises():
    def product(x, y):
        return amp.custom_vjp(lambda z: scipy.special.j0(z) * y)(x)

    with pytest.raises(amp.TracingError, match="as an argument"):
        amp.compile(product)(np.ones(2), np.ones(2))


def test_a_second_derivative_through_a_callback_raises():
    with pytest.raises(amp.TracingError, match="no rule for j"):
        amp.compile(amp.grad(lambda x: amp.grad(lambda y: bessel(y).sum())(x).sum()))(np.ones(2))


def test_on_a_gpu(cp):
    cube = amp.custom_vjp(lambda x: x**3 if x[0] > 0 else -x)
    cube.defvjp(lambda x: (cube(x), x), lambda x, g: (3 * g * x * x * (float(x[0]) > 0),))
    gradient = amp.grad(amp.compile(lambda x: np.square(cube(x + 1)).sum()))
    for x in np.float32([[0, 1], [1, 2], [2, 0]]):
        np.testing.assert_allclose(gradient(cp.asarray(x)).get(), 6 * (x + 1) ** 5)
