"""The checker accepts well-formed graphs, and names what is wrong with the others."""

import dataclasses

import numpy as np
import pytest

import amp
from amp.base.formats import BOOL, FLOAT16, FLOAT32
from amp.base.sites import caller
from amp.ir.check import check
from amp.ir.graph import Graph, Node, Value, literal
from amp.passes import pipeline
from amp.primitives import PRIMITIVES, Kind, Primitive
from amp.primitives.movement import OPERAND
from amp.primitives.shapes import Result

X = Value((2, 3), FLOAT32)
INT32 = np.dtype(np.int32)
FREXP = Primitive(
    "frexp",
    Kind.OTHER,
    lambda x: np.frexp(x),
    ("x",),
    (),
    shape_rule=lambda x: [Result(x.shape), Result(x.shape, dtype=INT32)],
)
BLOCK = Primitive("block", Kind.OTHER, None, (), ())


def node(op, *inputs, shape=(2, 3), dtypes=(FLOAT32,), **attrs):
    outputs = tuple(Value(shape, dtype) for dtype in dtypes)
    return Node(PRIMITIVES.get(op, op), inputs, attrs, outputs, caller())


def graph(*nodes):
    return Graph({"x": X}, list(nodes), list(nodes[-1].outputs))


def block(body, *inputs):
    return Node(BLOCK, inputs, {}, tuple(body.outputs), caller(), body=body)


def test_well_formed_graphs_pass():
    check(graph(first := node("exp", X, dtypes=[FLOAT16]), node("add", first.output, literal(1))))
    check(
        graph(
            mask := node("greater", X, literal(0), dtypes=[BOOL]),
            node("getitem", X, mask.output, shape=(4,), index=(OPERAND,)),
        )
    )
    pair = block(graph(block(graph(node(FREXP, X, dtypes=[FLOAT32, INT32])), X)), X)
    check(graph(pair, node("multiply", *pair.outputs)))


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (node("exp", X, shape=(3, 2)), r"exp at .*\(3, 2\).*but gives.*\(2, 3\)"),
        (node("matmul", X, X), "matmul at .* must match"),
        (node("greater", X, X), "but gives.*bool"),
        (node("exp", X, dtypes=[INT32]), "but gives.*float32"),
        (node("identity", X, dtypes=[FLOAT16]), "but gives.*float32"),
        (node("sum", X, shape=(2,), axis=(1,)), "keepdims"),
        (node(FREXP, X), "but gives.*int32"),
        (node(FREXP, X, dtypes=[FLOAT32, FLOAT32]), "but gives.*int32"),
        (node("exp", Value((2, 3), FLOAT32)), "an input is not defined"),
        (node("exp", Value((2, 3), FLOAT32, np.ones((2, 3)))), "an input is not defined"),
    ],
)
def test_a_bad_node_is_found_in_a_graph_and_in_a_subgraph(bad, message):
    for whole in (graph(bad), graph(block(graph(bad), X))):
        with pytest.raises(ValueError, match=message):
            check(whole)


def test_values_are_defined_once_and_before_they_are_read():
    first = node("exp", X)
    second = node("exp", first.output)
    with pytest.raises(ValueError, match="an input is not defined"):
        check(graph(second, first))
    with pytest.raises(ValueError, match="defined twice"):
        check(graph(first, block(graph(first), X)))
    with pytest.raises(ValueError, match="an output is not defined"):
        check(Graph({"x": X}, [first], [second.output]))


def test_a_subgraph_shares_only_its_nodes_inputs_and_outputs():
    first = node("exp", X)
    second = node("exp", first.output)
    with pytest.raises(ValueError, match="has another input"):
        check(graph(block(graph(first))))
    with pytest.raises(ValueError, match="an input is not defined"):
        check(graph(first, block(graph(second), X)))
    with pytest.raises(ValueError, match="an input is not defined"):
        check(graph(block(graph(first, second), X), node("exp", first.output)))
    with pytest.raises(ValueError, match="has other outputs"):
        check(graph(dataclasses.replace(block(graph(first, second), X), outputs=first.outputs)))


def test_a_graph_that_was_recorded_passes():
    function = amp.grad(amp.autocast("float16")(lambda x: amp.ops.softmax(x @ x.T)[0, 1]))
    check(amp.make_graph(function)(np.ones((2, 3), np.float32)))


@pytest.mark.parametrize("name", ["canonicalise", "merge_common_subexpressions", "rematerialise"])
def test_the_tests_check_what_each_pass_returns(name):
    with pytest.raises(ValueError, match="but gives"):
        getattr(pipeline, name)(graph(node("exp", X, shape=(3, 2))))
