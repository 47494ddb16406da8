"""The matcher, and what the passes that are declared through it make of small graphs."""

import numpy as np
import pytest

import amp
from amp.backends import reference
from amp.ir.check import check
from amp.passes.dead_code import remove_dead_code
from amp.passes.patterns import Pattern, anything, apply_rules
from amp.passes.pipeline import optimise
from amp.primitives.elementwise import add, multiply, sqrt, square, subtract

X = np.arange(1, 17, dtype=np.float32).reshape(4, 4)


def ops(graph):
    check(graph)
    return " ".join(node.op.name for node in remove_dead_code(graph).nodes)


def rewritten(function, rules):
    return apply_rules(amp.make_graph(function)(X, X + 1), rules)


def test_nested_patterns_capture_from_left_to_right():
    rules = {Pattern(add, Pattern(sqrt, anything), Pattern(square, anything)): subtract}
    graph = rewritten(lambda x, y: np.sqrt(y) + np.square(x), rules)
    assert ops(graph) == "subtract"
    assert list(graph.nodes[-1].inputs) == list(graph.inputs.values())[::-1]
    assert ops(rewritten(lambda x, y: np.square(x) + np.sqrt(y), rules)) == "square sqrt add"
    assert ops(rewritten(lambda x, y: x + y, rules)) == "add"


@pytest.mark.parametrize(
    ("factor", "expected"),
    [(2, "sqrt"), (np.array(2, np.float32), "sqrt"), (3, "multiply"), (X * 0 + 2, "multiply")],
)
def test_a_number_matches_only_an_equal_scalar_constant(factor, expected):
    rules = {Pattern(multiply, anything, 2): sqrt}
    assert ops(rewritten(lambda x, y: x * factor, rules)) == expected


def test_the_first_rule_that_matches_and_does_not_decline_is_applied_once():
    rules = {
        Pattern(add, anything, anything, gives=lambda x: not x.shape): multiply,
        Pattern(add, anything, anything): lambda new, node, x, y: None,
        Pattern(add, anything, anything): subtract,
        Pattern(add, anything): sqrt,
        Pattern(subtract, anything): sqrt,
    }
    assert ops(rewritten(lambda x, y: x + y, rules)) == "subtract"


def read_twice(x):
    product = x @ x
    return product.astype(np.float16), product


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: ~((x > 1) & (x < 5)), "greater less logical_and logical_not"),
        (lambda x: x.astype(np.int32) & 1, "cast bitwise_and"),
        (lambda x: np.power(x, 0.5), "sqrt"),
        (lambda x: np.power(x, np.array(-1, np.float32)), "reciprocal"),
        (lambda x: np.power(x, np.array(3, np.float32)), "power"),
        (lambda x: x.mean(0), "sum divide"),
        (lambda x: x.astype(np.float16).astype(np.float32).copy().astype(np.float16), "cast"),
        (lambda x: x.astype(np.float16).astype(np.float32), "cast cast"),
        (lambda x: (x @ x).astype(np.float16), "matmul"),
        (read_twice, "matmul cast"),
    ],
)
def test_what_the_rules_make_of_a_function(function, expected):
    assert ops(optimise(amp.make_graph(function)(X), reference.run)) == expected
    with amp.backends.use("reference"):
        np.testing.assert_equal(amp.compile(function)(X), function(X))
