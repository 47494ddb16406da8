"""Find the matmuls whose results are better computed twice, a block at a time, than kept.

    forward     s: [T,T] = matmul(q: [T,d], k.T)    ->    s = matmul(q, k.T)
                m = max(s, axis=-1)                       m = max(s, axis=-1)
    backward    e = exp(s - m)                            e = exp(matmul(q, k.T) - m)

These are attention's scores, and any other product that is much larger than its operands.
`rematerialise` does the rewriting, and `chains` then keeps both copies out of memory.
"""

from collections import defaultdict

from amp.base.formats import BOOL, FLOAT32, FORMATS
from amp.ir.graph import Graph, Node, Value, literal
from amp.passes.fusible import is_fusible, is_storable, is_view
from amp.passes.patterns import Pattern, anything, apply_rules
from amp.passes.rewriting import Rewriter
from amp.primitives import Kind
from amp.primitives.elementwise import multiply, where
from amp.primitives.linalg import matmul
from amp.primitives.random import dropout, dropout_mask

MOST_DEPTH = 256
"""Up to this length of the summed axis, a chain and a plain matmul add in the same order.

The backward pass needs the forward pass's bits, or the gradient of a `max` would miss its element.
"""


def is_wide(rows: int, columns: int, depth: int, *, is_reduced: bool) -> bool:
    """Return whether a product is so much larger than its operands that blocking it pays.

    A dense layer is up to about four times as wide as deep, and an epilogue serves it better. That
    is no choice if the product's rows are reduced.
    """
    return min(rows, columns) >= max(32, (1.5 if is_reduced else 8) * depth)


def find_scores(graph: Graph) -> set[Node]:
    """Return the wide matmuls, and the dropout masks, that the backward pass may compute again."""
    reduced: set[Value] = set()
    for node in reversed(graph.nodes):
        if _is_light(node) and (node.op.kind is Kind.REDUCTION or node.output in reduced):
            reduced.update(node.inputs)

    is_activation: defaultdict[Value, bool] = defaultdict(bool)
    found = {node for node in graph.nodes if node.op is dropout_mask}
    for node in graph.nodes:
        is_activation[node.output] = not _is_light(node) or any(
            is_activation[x] for x in node.inputs
        )
        if node.op is matmul and all(x.dtype in FORMATS for x in (*node.inputs, node.output)):
            (left, right), shape = node.inputs, node.output.shape
            # A classifier's logits are kept: they can take most of a small model's arithmetic.
            has_weight = len(right.shape) == 2 and is_activation[left] > is_activation[right]
            depth, is_reduced = left.shape[-1], node.output in reduced
            fits = not has_weight and depth <= MOST_DEPTH
            if fits and is_wide(*shape[-2:], depth, is_reduced=is_reduced):
                found.add(node)
    return found


def split_dropouts(graph: Graph) -> Graph:
    """Spell each dropout as a `where` on its mask, so that a kernel can compute it."""
    pattern = Pattern(dropout, is_storable, _is_number, anything, gives=is_storable)
    return apply_rules(graph, {pattern: _masked})


def _is_light(node: Node) -> bool:
    return is_view(node) or is_fusible(node)


def _is_number(x: Value) -> bool:
    return type(x.constant) is float


def _masked(new: Rewriter, node: Node, x: Value, scale: Value, key: Value) -> Value:
    kept = new.emit(node, dropout_mask, key, dtype=BOOL, to=x.shape, **node.attrs)
    return new.emit(
        node, where, kept, new.emit(node, multiply, x, scale, dtype=FLOAT32), literal(0)
    )
