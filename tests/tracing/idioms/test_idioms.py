"""Each idiom gives what plain NumPy gives, and a right gradient, in every way of running it."""

import copy
import math
from collections import deque
from math import cos

import numpy as np
import pytest
from numpy import array, c_, mean, zeros

import amp
from tests.numerics import check_gradients, relative_l2

W = np.random.default_rng(0).normal(size=(3, 3))
PLAIN = np.arange(9.0).reshape(3, 3) / 9
IDIOMS = {}

pytestmark = pytest.mark.filterwarnings("ignore:Setting the shape:DeprecationWarning")


def idiom(function):
    IDIOMS[function.__name__] = function
    return function


@idiom
def rows_of_a_recurrence(w):
    states = np.zeros((4, 3))
    states[0] = 1
    for t in range(3):
        states[t + 1] = np.tanh(states[t] @ w)
    return states


@idiom
def elements_of_a_table(w):
    table = np.full((4, 4), -1.0)
    for i in range(3):
        for j in range(3):
            table[i + 1][j + 1] = np.logaddexp(table[i, j + 1], table[i + 1, j]) + w[i, j]
    return table


@idiom
def a_total_under_two_names(w):
    total = alias = np.zeros(3)
    for row in w:
        total += row * row
    return alias


@idiom
def a_total_of_rank_0(w):
    total = np.zeros(())
    total += w.sum()
    return total * 2


@idiom
def views_taken_before_the_write(w):
    whole = np.ones((3, 6))
    (left, right), flat, columns = np.split(whole, 2, 1), whole.reshape(-1), whole.T
    right[::2] *= w[:2]
    columns[0] = w[2]
    return np.concatenate([left.ravel(), flat])


@idiom
def a_shape_assigned_to(w):
    flat = np.zeros(6)
    tail = flat[3:]
    flat.shape = (2, 3)
    flat[1] = w[0]
    return flat * tail


@idiom
def computed_constants(w):
    covariance, scores = np.eye(3) * 0.5, -np.ones(3).astype(np.float64)
    covariance += w @ w.T
    scores[1:] = w[0, :2]
    return covariance.dot(scores) + (np.ones((3, 3)) / 3).dot(w)


@idiom
def constructors_like_a_constant(w):
    made = [np.zeros_like(PLAIN), np.empty((3, 3), order="F"), np.copy(PLAIN), np.array(PLAIN)]
    for i, x in enumerate(made):
        x[...] = w * i
    return np.array(made)


@idiom
def other_new_arrays(w):
    made = np.arange(3.0), np.linspace(0, 1, 3), np.pad(PLAIN[0, :1], 1), np.hstack([1.0, 2, 3])
    rows = np.empty((0, 3))
    for x in made:
        x += np.ones(3) * [w[0, 0], 1, w[1, 1]]
        rows = np.append(rows, [x], 0)
    product = np.eye(3)
    product @= w
    return rows @ product


@idiom
def other_ways_to_write(w):
    a, b, c, d, e = (np.zeros((3, 3)) for _ in range(5))
    np.add.at(a, [0, 0, 2], w)
    np.multiply(w, w, out=b)
    np.copyto(c, w)
    np.fill_diagonal(d, w[0])
    e.fill(w[1, 1])
    return a + b + c + d + e


@idiom
def one_hot_rows(w):
    labels = np.argmax(w * [[9, 1, 1], [1, 9, 1], [1, 1, 9]], 1)
    hot = np.zeros((3, 3))
    hot[np.arange(3), labels] = 1
    return (hot + np.eye(3)[labels]) * w


@idiom
def an_integer_buffer(w):
    chosen = np.zeros(3, int)
    for t in range(3):
        chosen[t] = np.argmax(w[t])
    return w[chosen]


@idiom
def masked_writes(w):
    x = np.zeros((3, 3))
    x[PLAIN > 0.5] = w[PLAIN > 0.5]
    x[x < -5] = 0
    return x


@idiom
def copies_are_apart(w):
    x = np.zeros(3)
    x += w[0]
    copies = [x.copy(), copy.deepcopy(x), np.array(x)]
    x += w[1]
    return np.array([*copies, x])


@idiom
def a_buffer_in_other_functions(w):
    x = np.zeros((3, 3))
    x[1:] = w[:2]
    return amp.ops.softmax(x) + PLAIN @ x + w * x + np.where(x > 0, x, w) + np.dot(PLAIN, x)


@idiom
def conversions(w):
    x = np.asarray(w, dtype=float) + np.asanyarray(w.T) + np.ascontiguousarray(w.T)
    return x + np.array(w[0], ndmin=2) + np.asfortranarray(w)


@idiom
def asarray_is_an_alias(w):
    x = PLAIN + 0 * amp.stop_gradient(w)
    alias = np.asarray(x)
    row = alias[1]
    alias[0] = 5
    x[1] += w[0]
    return x + row


@idiom
def float64_conversions_are_aliases(w):
    x = np.zeros((3, 3))
    x[:] = w
    np.asarray(x, dtype=float)[0] = 0
    x.astype(float, copy=False)[1] *= 2
    a, b = map(np.asarray, (x, [w[0], w[1], w[2]]))
    return a + b


@idiom
def an_array_of_a_scalar(w):
    total = alias = np.array(w[0, 0])
    total += w.sum()
    total[...] = total * 2
    return alias * w


@idiom
def a_view_whose_arguments_change(w):
    x, axes = np.zeros(*[(3, 3)], **{"order": "C"}), [1, 0]
    view = x.transpose(axes)
    axes.reverse()
    np.copyto(src=w, dst=x)
    return view


@idiom
def strides_read_before_the_write(w):
    x = np.zeros((3, 3))
    strides = x.strides
    x[:] = w
    return np.lib.stride_tricks.as_strided(x, (2, 2), strides) + w[0, 0]


@idiom
def arrays_of_lists(w):
    a, b = w[0, 0], w[1, 1]
    rotation = np.array([[np.cos(a), -np.sin(a), 0], [np.sin(a), np.cos(a), 0], (0, 0, 1)])
    return rotation @ np.array([b, 1, a * b]) + np.asarray([w[0], PLAIN[1], [1, 2, b]])


@idiom
def reductions_of_lists(w):
    losses = [(row**2).sum() for row in w]
    found = np.mean(losses), np.sum(losses), np.max(losses), np.std(deque(losses))
    return np.sum([w[0], w[1]], axis=0) * np.prod(found) + np.linalg.norm(losses)


@idiom
def lists_as_operands(w):
    pair = [w[0, 0], w[0, 1], 2.0]
    return w * pair + np.dot(PLAIN, pair) + np.hstack([[w[2, 2]], [1.0, w[1, 0]]])


@idiom
def filled_with_a_tracer(w):
    return np.full((2, 3), w[0, 0]) * np.full((2, 3), w[1])


@idiom
def concatenators(w):
    return np.r_[np.c_[w, np.ones(3), w[0]], np.r_["0,2", np.r_[0, w[1], 1:2]]]


@idiom
def blocks(w):
    return np.block([[w, np.zeros((3, 1))], [np.ones((1, 3)), w[:1, :1]]])


@idiom
def ufuncs_of_lists(w):
    return np.exp([x - w[0, 0] for x in w[1]]) + np.sqrt([w[2, 2] ** 2, 1, 2])


@idiom
def python_numbers(w):
    (a, b, c), _, _ = w.tolist()
    angle = math.atan2(a, 2) + cos(math.radians(b)) + math.log(c * c, 10) + math.sqrt(4)
    return np.float64([angle, w[1, 1].item(), w.item(5), w.item(2, 0)]) * np.float64(w[0, 0])


@idiom
def flat_indices(w):
    kernel, made = w @ w.T, np.zeros((2, 3))
    kernel.flat[::4] += w[0, 0]
    kernel[np.diag_indices_from(kernel)] *= 2
    made.flat[[0, -1]] = w.T.flat[1:3]
    made.flat[1:5] = [w[1, 1], 7]
    return made @ kernel * sum(w.flat)


@idiom
def strided_windows(w):
    padded = np.zeros((5, 4))
    padded[1:4, :3] = w
    inner = padded.T[:, 1:]
    windows = np.lib.stride_tricks.as_strided(inner, (3, 3, 2, 2), inner.strides * 2)
    padded[2] *= 2
    return windows.sum((0, 1))


@idiom
def distances_with_a_masked_diagonal(w):
    squares = ((w[:, None] - w) ** 2).sum(-1)
    return np.triu(np.sqrt(squares) + squares**0.25, 1)


@idiom
def imported_by_name(w):
    x = zeros((3, 3))
    x[0] = array([w[0, 0], mean([w[1, 1], w[2, 2]]), 0])
    return c_[x, w]


@idiom
def imported_in_the_function(w):
    from numpy import ones

    x = ones(3)
    x *= w[0]
    return x


each_idiom = pytest.mark.parametrize("function", IDIOMS.values(), ids=IDIOMS)


@each_idiom
@pytest.mark.usefixtures("reference_backend")
def test_it_has_numpys_value_and_gradient(function):
    for run in (amp.autocast(enabled=False)(function), lambda w: amp.vjp(function, w)[0]):
        result = run(W)
        assert type(result) is type(function(W))
        np.testing.assert_allclose(result, function(W), rtol=1e-12, strict=True)
    check_gradients(function, W, order=2)


@each_idiom
@pytest.mark.usefixtures("reference_backend")
def test_it_compiles_and_makes_a_graph(function):
    def loss(w):
        return np.sin(function(w)).sum()

    other = W[::-1].copy()
    for run in (amp.compile(function), amp.make_graph(function)(W)):
        for w in (W, other):
            np.testing.assert_allclose(run(w), function(w), rtol=1e-10)
    for gradient in (amp.grad(amp.compile(loss)), amp.compile(amp.grad(loss))):
        np.testing.assert_allclose(gradient(W), amp.grad(loss)(W), rtol=1e-10, atol=1e-12)


@each_idiom
@pytest.mark.usefixtures("reference_backend")
def test_it_runs_under_autocast_without_a_warning_and_is_audited(function):
    def model(w):
        return function(w @ np.eye(3))

    low = amp.autocast("float16")(model)
    assert 0 < relative_l2(low(W), function(W)) < 1e-2
    assert relative_l2(amp.compile(low)(W), low(W)) < 1e-3
    assert amp.audit(model, W).passed
    assert amp.audit(lambda w: np.sum(model(w) ** 2), W, grad=True).passed
