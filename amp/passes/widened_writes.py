"""Keep a 16-bit array narrow through a write of float32 values, if all its readers round it.

    c: f32 = setitem(cache: f16, k: f32, t)          c: f16 = setitem(cache, k, t)
    s: f16 = matmul(q, cast(c[0], f16))        ->    s: f16 = matmul(q, cast(c[0], f16))
    return s, and c to replace cache

Autocast widens the target of such a write. Moving elements commutes with rounding them, so no bit
changes, and the write can then be done in place.
"""

from collections.abc import Mapping

import numpy as np

from amp.base.formats import FLOAT32, NARROW
from amp.ir.graph import Graph, Node, Value
from amp.passes.rewriting import Rewriter, rewrite
from amp.primitives import Kind
from amp.primitives.elementwise import cast
from amp.primitives.movement import setitem


def narrow_writes(graph: Graph, replacing: Mapping[int, int]) -> Graph:
    """`replacing` maps the position of an output to that of the input which it is written to."""
    if not replacing:
        return graph
    rounded = _roundings(graph, replacing)

    def visit(node: Node, new: Rewriter) -> Value | None:
        dtype = rounded.get(node.output)
        is_wide = node.output.dtype == FLOAT32 and _moves(node)
        if is_wide and dtype in NARROW and node.inputs[0].dtype == dtype:
            return new.emit(node, node.op, *node.inputs, dtype=dtype, **node.attrs)
        return None

    return rewrite(graph, visit)


def _roundings(graph: Graph, replacing: Mapping[int, int]) -> dict[Value, np.dtype]:
    """Return, for each value, the format that all its uses round it to, or else its own."""
    found: dict[Value, np.dtype] = {}

    def use(value: Value, dtype: np.dtype) -> None:
        found[value] = dtype if found.get(value, dtype) == dtype else value.dtype

    inputs = list(graph.inputs.values())
    for position, value in enumerate(graph.outputs):
        use(value, (inputs[replacing[position]] if position in replacing else value).dtype)
    for node in reversed(graph.nodes):
        out = node.output
        for x in node.inputs:
            if _moves(node) and out.dtype == FLOAT32:
                use(x, found.get(out, FLOAT32))
            else:
                use(x, out.dtype if node.op is cast else x.dtype)
    return found


def _moves(node: Node) -> bool:
    return node.op is setitem or node.op.kind is Kind.MOVEMENT
