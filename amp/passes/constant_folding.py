"""Compute now what does not depend on the inputs, unless the constant would grow.

    a = sqrt(4.0)
    y = multiply(x, a)    ->    y = multiply(x, 2.0)

A result whose elements are all equal becomes a broadcast scalar.
"""

import math
from collections.abc import Callable

import numpy as np

from amp.base.formats import Array
from amp.ir.graph import Graph, Node, Value, asked_dtype
from amp.passes.fusible import barrier
from amp.passes.rewriting import Rewriter, rewrite
from amp.primitives import Kind
from amp.primitives.accumulation import UPDATES
from amp.primitives.movement import broadcast_to
from amp.primitives.windows import windows


def fold_constants(graph: Graph, run: Callable[..., Array]) -> Graph:
    """Fold the constants of `graph`, computing them with a backend's `run` function."""
    spread: dict[Value, Value] = {}

    def visit(node: Node, graph: Rewriter) -> Value | None:
        sources = [spread.get(x, x) for x in node.inputs]
        if any(x.constant is None for x in sources):
            return None
        if node.op is barrier:  # what `recompute` runs again must be folded as it was at first
            return node.inputs[0]
        if node.op is broadcast_to:
            spread[node.output] = sources[0]  # a kernel broadcasts for free
            return None
        if node.op in UPDATES and node.backward_of:  # a loop would make a constant for each row
            return None
        if node.op is windows:  # and this view may be as large as the square of its operand
            return None
        operands = [
            np.broadcast_to(spread[x].constant, x.shape) if x in spread else x.constant
            for x in node.inputs
        ]
        shape, dtype = node.output.shape, node.output.dtype
        result = np.array(run(node.op, operands, node.attrs, asked_dtype(node.op, node.output)))
        if result.size > 1 and result.tobytes() == result.flat[0].tobytes() * result.size:
            scalar = Value((), dtype, result.flat[0])
            spread[uniform := graph.emit(node, broadcast_to, scalar, to=shape)] = scalar
            return uniform
        grows = result.size > max(math.prod(x.shape) for x in sources)
        if grows and node.op.kind in (Kind.ELEMENTWISE, Kind.MOVEMENT):
            return None
        return Value(shape, dtype, result[()])

    return rewrite(graph, visit)
