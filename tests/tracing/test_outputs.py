"""`autocast(outputs="float32")` gives results that plain NumPy can use."""

import collections
import types

import numpy as np
import pytest

import amp
from amp.base import trees
from tests.numerics import BF16

X = np.float32([[1.001, 2], [3, 4]])
PRODUCT = np.float32([[7, 10], [15, 22]])
"""`X @ X` once 1.001 has been rounded to bfloat16."""
Pair = collections.namedtuple("Pair", "first second")
widening = amp.autocast("bfloat16", outputs="float32")


def square(x):
    return x @ x


def test_plain_numpy_can_average_and_save_a_widened_result(tmp_path):
    found = []
    for decorator in (amp.autocast("bfloat16"), widening):
        y = decorator(np.matmul)(np.ones((1000, 1)), np.ones((1, 1)))
        np.savez(tmp_path / "y.npz", y=y)
        with np.load(tmp_path / "y.npz") as archive:
            found.append((round(float(y.mean()), 2), archive["y"].dtype))
    assert found == [(0.26, np.dtype("V2")), (1, np.float32)]


RUNNERS = {
    "eager": lambda f: f,
    "compiled": amp.compile,
    "graph": lambda f: amp.make_graph(f)(X),
    "vjp": lambda f: lambda x: amp.vjp(f, x)[0],
    "nested": amp.autocast("float16"),
}


@pytest.mark.parametrize("run", RUNNERS.values(), ids=RUNNERS)
def test_every_16_bit_result_in_a_tree_is_widened(run):
    @widening
    def model(x):
        h = x @ x
        return Pair([h, h[0, 0]], types.SimpleNamespace(c=np.ones(1, np.float16), i=h.argmax(0)))

    result = run(model)(X)
    np.testing.assert_array_equal(result.first[0], PRODUCT, strict=True)
    assert [x.dtype for x in trees.flatten(result)[0]] == [np.float32] * 3 + [np.intp]


@pytest.mark.parametrize("run", [lambda f: f, amp.compile], ids=["eager", "compiled"])
def test_a_gradient_flows_through_the_widening(run):
    gradient = amp.grad(lambda x: run(widening(square))(x).sum())(X)
    np.testing.assert_array_equal(gradient, np.float32([[7, 11], [9, 13]]), strict=True)


@pytest.mark.parametrize("run", [lambda f: f, amp.compile], ids=["eager", "compiled"])
def test_what_is_stored_on_an_argument_keeps_its_dtype(run):
    @widening
    def step(state, x):
        state["h"] = x @ x
        return state

    returned = run(step)(state := {}, X)
    assert (state["h"].dtype, returned["h"].dtype) == (BF16, np.float32)


def test_only_the_decorated_function_is_widened():
    inner = amp.autocast("bfloat16")(square)
    graph = amp.make_graph(widening(lambda x: -inner(x)))(X)
    assert [node.output.dtype for node in graph.nodes[-2:]] == [BF16, np.float32]


def test_results_are_widened_with_autocast_off_and_never_narrowed():
    off = amp.autocast(square, enabled=False, outputs=np.float32)
    assert [off(X.astype(t)).dtype for t in (np.float16, np.float64)] == [np.float32, np.float64]


def test_a_graphs_results_stay_float32_when_casts_are_inserted():
    graph = amp.make_graph(amp.autocast(enabled=False, outputs="fp32")(np.negative))(X)
    result = amp.insert_casts(graph, amp.Policy("bfloat16", level="O2"))(X)
    np.testing.assert_array_equal(result, np.float32([[-1, -2], [-3, -4]]), strict=True)


def test_the_audit_still_sees_the_rounding():
    report = amp.audit(widening(square), X)
    expected = np.linalg.norm(PRODUCT - X @ X) / np.linalg.norm(X @ X)
    assert report.passed
    assert report.error == pytest.approx(expected, rel=1e-3)
    assert amp.audit(widening(lambda x: square(x)[0, 0]), X, grad=True).passed


@pytest.mark.parametrize("outputs", ["float16", "float64", True])
def test_no_other_dtype_is_taken(outputs):
    with pytest.raises(ValueError, match="outputs must be 'float32' or None"):
        amp.autocast(outputs=outputs)


def test_a_block_has_no_results_to_widen():
    def model(x):
        with widening:
            return x @ x

    with pytest.raises(amp.TracingError, match=r"test_outputs\.py.*has no results"):
        amp.autocast(model)(X)
