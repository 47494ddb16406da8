"""Spell ops in the few ways that kernels are generated for."""

import math

from amp.base.formats import FLOAT32
from amp.ir.graph import Graph, Node, Value, literal
from amp.passes.fusible import BOOL, is_storable
from amp.passes.rewriting import Rewriter, rewrite
from amp.primitives import PRIMITIVES, elementwise, reductions

_ON_BOOLEANS = {
    PRIMITIVES[bitwise]: PRIMITIVES[logical]
    for bitwise, logical in (
        ("bitwise_and", "logical_and"),
        ("bitwise_or", "logical_or"),
        ("bitwise_xor", "logical_xor"),
        ("invert", "logical_not"),
    )
}
_POWERS = {-1: PRIMITIVES["reciprocal"], 0.5: elementwise.sqrt, 1: elementwise.cast}


def canonicalise(graph: Graph) -> Graph:
    return rewrite(graph, _visit)


def _visit(node: Node, graph: Rewriter) -> Value | None:
    x = node.inputs[0]
    if not (is_storable(x) and is_storable(node.output)):
        return None
    if node.op in _ON_BOOLEANS and node.output.dtype == BOOL:
        return graph.emit(node, _ON_BOOLEANS[node.op], *node.inputs)
    if node.op is elementwise.power and x.shape == node.output.shape:
        exponent = node.inputs[1]
        if not exponent.shape and exponent.constant in _POWERS:
            return graph.emit(node, _POWERS[exponent.constant], x)
    if node.op is reductions.mean:
        total = graph.emit(node, reductions.sum_, x, dtype=FLOAT32, **node.attrs)
        count = math.prod(x.shape[axis] for axis in node.attrs["axis"])
        return graph.emit(node, elementwise.divide, total, literal(count))
    return None
