"""Check that a graph is well formed. The tests run this after every pass."""

import numpy as np

from amp.base.formats import BOOL, Array
from amp.ir.graph import Graph, Node, Value, asked_dtype
from amp.primitives.movement import getitem


def check(graph: Graph) -> None:
    """Check the order and the types of a graph and of its subgraphs.

    Each value must be a constant, or be defined once and before it is read. Each node's outputs
    must have the types that its op's shape rule gives. A subgraph may read only its node's inputs,
    and must return that node's outputs. Which float format an op rounds to is the policy's choice,
    so any is accepted.

    Raises:
        ValueError: The graph is malformed. The message names the op and its source line.
    """
    made = [*graph.inputs.values(), *(x for node in graph.leaves() for x in node.outputs)]
    _require(len({x for x in made if x.constant is None}) == len(made), "a value is defined twice")
    defined = set(graph.inputs.values())
    for node in graph.nodes:
        try:
            _require(all(_is_ready(x, defined) for x in node.inputs), "an input is not defined")
            _check_results(node)
        except (ValueError, IndexError, TypeError) as error:
            raise ValueError(f"{node.op} at {node.site}: {error}") from error
        defined.update(node.outputs)
    _require(all(_is_ready(x, defined) for x in graph.outputs), "an output is not defined")


def _check_results(node: Node) -> None:
    if body := node.body:
        _require({*body.inputs.values()} <= {*node.inputs}, "its subgraph has another input")
        _require(tuple(body.outputs) == node.outputs, "its subgraph has other outputs")
        return check(body)
    # Python numbers are weakly typed and a mask decides a shape, so constants are passed as is.
    operands = [_stand_in(x) if x.constant is None else x.constant for x in node.inputs]
    results = node.op.results(operands, node.attrs, asked_dtype(node.op, node.outputs[0]))
    if node.op is getitem and any(x.dtype == BOOL and x.constant is None for x in node.inputs[1:]):
        results = [results[0]._replace(shape=node.output.shape)]  # it depends on the data
    found, wanted = ([(x.dtype, x.shape) for x in each] for each in (node.outputs, results))
    if found != wanted:
        raise ValueError(f"it is said to give {found}, but gives {wanted}")


def _is_ready(value: Value, defined: set[Value]) -> bool:
    """Return whether a value is defined already, or is a constant that holds what its type says."""
    if (held := value.constant) is None:
        return value in defined
    return (np.shape(held), getattr(held, "dtype", value.dtype)) == (value.shape, value.dtype)


def _stand_in(value: Value) -> Array:
    return np.ndarray(value.shape, value.dtype, bytes(32), 0, (0,) * len(value.shape))


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(problem)
