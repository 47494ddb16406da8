"""Redundant casts and copies: those whose removal changes no bit."""

from collections import Counter

from amp.base.formats import FLOAT32, is_narrow
from amp.ir.graph import Graph, Node, Value
from amp.passes.rewriting import Rewriter, rewrite
from amp.primitives import movement
from amp.primitives.elementwise import cast
from amp.primitives.linalg import matmul

_ALIASES = {movement.identity, movement.stop_gradient, movement.copy}


def remove_redundant_casts(graph: Graph) -> Graph:
    readers = Counter([*graph.outputs, *(x for node in graph.nodes for x in node.inputs)])

    def visit(node: Node, graph: Rewriter) -> Value | None:
        if node.op in _ALIASES:  # nothing in a graph is written to, or differentiated again
            return node.inputs[0]
        if node.op is not cast:
            return None
        (source,), dtype = node.inputs, node.output.dtype
        earlier = graph.made_by(source, cast)
        if earlier and source.dtype == FLOAT32 and is_narrow(earlier.inputs[0].dtype):
            source = earlier.inputs[0]  # widening is exact
        if source.dtype == dtype and source.constant is None:
            return source
        product = graph.made_by(source, matmul)
        if product and source.dtype == FLOAT32 and is_narrow(dtype) and readers[source] == 1:
            return graph.emit(
                node, matmul, *product.inputs, **product.attrs
            )  # it rounds as it writes
        return None if source is node.inputs[0] else graph.emit(node, cast, source)

    return rewrite(graph, visit)
