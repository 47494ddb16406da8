"""Compute each repeated expression once, and hold equal constants once.

    a = exp(x)            a = exp(x)
    b = exp(x)      ->
    c = add(a, b)         c = add(a, a)

Two nodes are the same if their ops, inputs, attributes and result dtypes are.
"""

import dataclasses
import hashlib
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from amp.ir.graph import Graph, Node, Value
from amp.passes.rewriting import Rewriter, rewrite


def merge_common_subexpressions(graph: Graph) -> Graph:
    known: dict[Hashable, Value] = {}
    constants: dict[int, Value] = {}  # by the identity of their contents, which several may share

    def shared(value: Value) -> Value:
        if value.constant is None:
            return value
        if id(value.constant) not in constants:
            constants[id(value.constant)] = known.setdefault(_frozen(value.constant), value)
        return constants[id(value.constant)]

    def visit(node: Node, graph: Rewriter) -> Value:
        inputs = tuple(map(shared, node.inputs))
        key = (node.op, inputs, node.output.dtype, _frozen(tuple(node.attrs.items())))
        if key not in known:
            same = inputs == node.inputs
            known[key] = graph.keep(node if same else dataclasses.replace(node, inputs=inputs))
        return known[key]

    return rewrite(graph, visit)


def are_common(a: Value, b: Value, nodes: Sequence[Node]) -> bool:
    """Return whether `nodes` compute two values by the same ops from the same inputs."""
    makers = {} if a is b else {node.output: node for node in nodes if node.body is None}
    pending, seen = [(a, b)], set()
    while pending:
        a, b = pair = pending.pop()
        if a is b or pair in seen:
            continue
        seen.add(pair)
        if a in makers and b in makers and _recipe(makers[a]) == _recipe(makers[b]):
            pending += zip(makers[a].inputs, makers[b].inputs, strict=True)
        elif a.constant is None or _frozen(a.constant) != _frozen(b.constant):
            return False
    return True


def _recipe(node: Node) -> Hashable:
    attrs = _frozen(sorted(node.attrs.items()))
    return node.op, len(node.inputs), node.scope, node.output.dtype, attrs


def fingerprint(x: np.ndarray | np.generic) -> Hashable:
    """Return a key that is equal for arrays of one type with the same bits."""
    return x.shape, x.dtype, hashlib.sha256(np.ravel(x).view(np.uint8).data).digest()


def _frozen(x: Any) -> Any:
    """Return a key that is equal only for the same bits: 1 is not 1.0, and 0.0 is not -0.0."""
    if isinstance(x, tuple | list):
        return type(x), *map(_frozen, x)
    if isinstance(x, slice):
        return slice, x.start, x.stop, x.step
    if isinstance(x, np.ndarray | np.generic):
        return fingerprint(x)
    return (type(x), repr(x)) if isinstance(x, float | complex) else (type(x), x)
