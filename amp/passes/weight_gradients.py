"""Write the gradient of a transposed or a tied weight once, in the order that the weight has.

    a = transpose(matmul(h, g))                a = matmul(transpose(g), transpose(h))
    b = scatter_add(e, tokens)           ->
    d = add(a, b)                              d = index_add(a, e, tokens)

The product then needs no transposing copy, and only the rows that were looked up are added to.
"""

import math
from collections import Counter

from amp.base.formats import FLOAT32
from amp.ir.graph import Graph, Node, Value
from amp.passes.fusible import adds_rows, is_storable
from amp.passes.patterns import Pattern, Rules, apply_rules
from amp.passes.rewriting import Rewriter
from amp.primitives.accumulation import index_add
from amp.primitives.elementwise import add, cast
from amp.primitives.linalg import matmul
from amp.primitives.movement import scatter_add, transpose


def place_weight_gradients(graph: Graph) -> Graph:
    readers = Counter([*graph.outputs, *(x for node in graph.nodes for x in node.inputs)])

    def is_read_once(x: Value) -> bool:
        return readers[x] == 1

    def add_in_place(new: Rewriter, node: Node, x: Value, y: Value) -> Value | None:
        for dense, sparse in ((x, y), (y, x)):
            scatter = new.makers.get(sparse)
            fits = is_read_once(sparse) and dense.shape == sparse.shape
            if fits and scatter and scatter.op is scatter_add and _is_sparse(scatter):
                return new.emit(
                    node, index_add, dense, *scatter.inputs, index=scatter.attrs["index"]
                )
        return None

    product = Pattern(matmul, _is_matrix, _is_matrix, gives=is_read_once)
    rules: Rules = {
        Pattern(transpose, product): _swap,
        Pattern(transpose, Pattern(cast, product, gives=is_read_once)): _swap,
        Pattern(add, is_storable, is_storable, gives=lambda x: x.dtype == FLOAT32): add_in_place,
    }
    return apply_rules(graph, rules)


def _swap(new: Rewriter, node: Node, left: Value, right: Value) -> Value | None:
    if tuple(node.attrs["axes"]) != (1, 0):
        return None
    source = new.makers[node.inputs[0]]
    product = source.inputs[0] if source.op is cast else source.output
    operands = [
        new.emit(node, transpose, x, shape=x.shape[::-1], dtype=x.dtype, axes=(1, 0))
        for x in (right, left)
    ]
    swapped = new.emit(node, matmul, *operands, dtype=product.dtype)
    return new.emit(node, cast, swapped) if source.op is cast else swapped


def _is_matrix(x: Value) -> bool:
    return len(x.shape) == 2 and is_storable(x)


def _is_sparse(scatter: Node) -> bool:
    return adds_rows(scatter) and 2 * math.prod(scatter.inputs[0].shape) < math.prod(
        scatter.output.shape
    )
