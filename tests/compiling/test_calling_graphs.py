"""A graph from `make_graph` repeats its call on new arguments, or says why it cannot."""

import random
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import amp
from tests.compiling.programs import assert_identical

pytestmark = pytest.mark.usefixtures("reference_backend")

X, W = np.random.default_rng(0).integers(-3, 4, (2, 3, 3)).astype(np.float32)
CAPTURED = np.random.default_rng(0)


def layer(params, x, gain=1):
    return {"y": (x @ params["w"]) * gain, "total": x.sum()}


def test_arguments_may_have_any_layout_and_be_passed_in_any_way():
    graph = amp.make_graph(layer)({"w": W}, X, 2)
    assert_identical(graph(gain=2, x=W.T, params={"w": X[::-1]}), layer({"w": X[::-1]}, W.T, 2))
    assert_identical(graph({"w": X}, X, 2), layer({"w": X}, X, 2))


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (({"w": W}, X[:2], 2), "x changed from float32[3,3] to float32[2,3]"),
        (({"w": np.float64(W)}, X, 2), "params.w changed from float32[3,3] to float64[3,3]"),
        (({"w": W}, X, 3), "gain changed from 2 to 3"),
        (({"v": W}, X, 2), "params.v took the place of params.w"),
        (({"w": W}, X), "gain was removed"),
    ],
)
def test_other_arguments_are_refused(args, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        amp.make_graph(layer)({"w": W}, X, 2)(*args)


def test_arguments_that_were_one_array_must_stay_one():
    with pytest.raises(ValueError, match="x was the same as another"):
        amp.make_graph(layer)({"w": X}, X)({"w": W}, X)


class Counter:
    def __init__(self):
        self.total, self.last = np.zeros(3, np.float32), np.zeros(3, np.float32)

    def add(self, x):
        self.total += x
        self.last = x * 2


def test_writes_and_stores_are_made_by_every_call():
    counter = Counter()
    graph = amp.make_graph(counter.add)(X[0])
    assert_identical([counter.total, counter.last], [X[0], X[0] * 2])
    assert graph(X[1]) is None
    assert_identical([counter.total, counter.last], [X[0] + X[1], X[1] * 2])


@pytest.mark.parametrize("function", [np.zeros_like, lambda x: np.zeros_like(x)[::-1]])
def test_a_returned_constant_is_a_new_array_each_time(function):
    graph = amp.make_graph(function)(np.arange(2))
    graph(np.arange(2)).fill(7)
    assert_identical(graph(np.arange(2)), np.zeros(2, int))


def test_a_view_follows_the_new_index():
    def bump(x, rows):
        x[rows[0]] += 10
        return x.sum(1)

    graph = amp.make_graph(bump)(X.copy(), np.array([0]))
    assert_identical(graph(X.copy(), np.array([2])), bump(X.copy(), np.array([2])))


def test_a_captured_array_stays_a_constant_though_it_was_also_the_argument():
    def function(x):
        return x + amp.autocast("float32")(np.negative)(X), X

    assert_identical(amp.make_graph(function)(X)(W), (W - X, X))


def test_the_arrays_of_a_decorated_method_are_read_and_written_at_each_call():
    counter = Counter()
    graph = amp.make_graph(amp.autocast("float32")(counter.add))(X[0])
    counter.total = X[2].copy()
    graph(X[1])
    assert_identical([counter.total, counter.last], [X[2] + X[1], X[1] * 2])


def test_inputs_whose_paths_print_alike_stay_apart():
    graph = amp.make_graph(lambda p: p[1] - p["1"])({1: X, "1": W})
    assert_identical(graph({1: W, "1": X}), W - X)


def test_an_iterator_is_refused():
    items = iter(range(9))
    with pytest.raises(amp.TracingError, match="takes items from items"):
        amp.make_graph(lambda x: x * next(items))(X)(X)


def test_a_graph_can_be_compiled_and_differentiated():
    graph = amp.make_graph(lambda x, w: (x @ w * amp.stop_gradient(x)).sum())(X, W)
    assert_identical(amp.compile(amp.grad(graph))(W, X), W @ X.T)


def test_a_custom_gradient_is_not_replaced_in_silence():
    clipped = amp.custom_vjp(lambda x: x * 1)
    clipped.defvjp(lambda x: (x * 1, None), lambda _, g: (np.minimum(g, 1),))
    graph = amp.make_graph(lambda x: 5 * clipped(x).sum())(X)
    assert graph(W) == 5 * W.sum()
    with pytest.raises(amp.TracingError, match="custom_vjp"):
        amp.grad(graph)(W)


def in_a_thread(x):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(lambda: x * 2).result()


@pytest.mark.parametrize(
    ("statement", "problem"),
    [
        ("y = 1 if x.sum() > 0 else 2", "branches on a traced value"),
        ("y = float(x[0, 0])", "Python number"),
        ("y = x.view()", "becomes a plain one"),
        ("y = x[x > 0].sum()", "boolean index"),
        ("y = np.nanmedian(x, 0)", "no rule for nanmedian"),
        ("y = f'{x[0, 0]:.2f}'.count('0')", "becomes text"),
        ("y = float((np.ones_like(x) / 3)[0, 0])", "Python number"),
        ("y = CAPTURED.spawn(1)[0].random()", "random numbers"),
        ("y = rng.random(3)", "random numbers"),
        ("y = amp.ops.dropout(x, 0.5, rng=rng)", "random numbers"),
        ("y = CAPTURED.random(3)", "random numbers"),
        ("y = np.random.rand(3)", "random numbers"),
        ("y = random.random()", "random numbers"),
        ("y = np.random.default_rng().random(3)", "random numbers"),
    ],
)
def test_a_value_that_was_read_or_drawn_is_refused_with_its_line(statement, problem, tmp_path):
    source = f"def model(x, rng):\n    x = x + 1\n    {statement}\n    z = y\n    return x * z\n"
    (path := tmp_path / "model.py").write_text(source)
    scope = {"np": np, "amp": amp, "random": random, "CAPTURED": CAPTURED}
    exec(compile(source, str(path), "exec"), scope)
    rng, tracer = np.random.default_rng(0), sys.gettrace()
    graph = amp.make_graph(scope["model"])(X, rng)
    assert sys.gettrace() is tracer
    for refusing in (graph, amp.insert_casts(graph, amp.Policy())):
        with pytest.raises(amp.TracingError, match=f"^model.py:3 in model: .*{problem}") as caught:
            refusing(X, rng)
        assert statement in str(caught.value)


def test_ops_in_another_thread_are_refused():
    with pytest.raises(amp.TracingError, match="another thread"):
        amp.make_graph(in_a_thread)(X)(X)


def test_what_is_the_same_at_every_call_may_be_read_or_drawn():
    def model(x, rng):
        return x * int(np.ones_like(x, int).sum()) + amp.ops.dropout(
            x, 0.5, rng=np.random.default_rng(1)
        )

    assert_identical(amp.make_graph(model)(X, CAPTURED)(W, CAPTURED), model(W, None))
