"""Remove the casts and copies whose removal changes no bit.

    w: f32 = cast(x: f16)
    y: f16 = cast(copy(w))
    p: f32 = matmul(y, y)
    z: f16 = cast(p)          ->    z: f16 = matmul(x, x)

The nodes that this leaves unread are dropped by `dead_code`.
"""

from collections import Counter

from amp.base.formats import FLOAT32, is_narrow
from amp.ir.graph import Graph, Node, Value
from amp.passes.patterns import Pattern, Rules, anything, apply_rules
from amp.passes.rewriting import Rewriter
from amp.primitives.elementwise import cast
from amp.primitives.linalg import matmul
from amp.primitives.movement import copy, identity, stop_gradient


def remove_redundant_casts(graph: Graph) -> Graph:
    readers = Counter([*graph.outputs, *(x for node in graph.nodes for x in node.inputs)])
    widening = Pattern(cast, _is_narrow, gives=lambda x: x.dtype == FLOAT32)
    product = Pattern(
        matmul, anything, anything, gives=lambda x: x.dtype == FLOAT32 and readers[x] == 1
    )
    rules: Rules = {
        # Nothing in a graph is written to, or differentiated again.
        **{Pattern(op, anything): lambda new, node, x: x for op in (copy, identity, stop_gradient)},
        # Widening is exact, so a later cast may read the narrow value.
        Pattern(cast, widening): _if_same_dtype,
        Pattern(cast, widening): cast,
        Pattern(cast, anything): _if_same_dtype,
        # A matmul accumulates in float32, and rounds as it writes.
        Pattern(cast, product, gives=_is_narrow): matmul,
    }
    return apply_rules(graph, rules)


def _is_narrow(x: Value) -> bool:
    return is_narrow(x.dtype)


def _if_same_dtype(new: Rewriter, node: Node, x: Value) -> Value | None:
    return x if x.dtype == node.output.dtype and x.constant is None else None
