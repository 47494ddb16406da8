"""Read a constant matrix whose diagonals are uniform as a view of one vector.

    y = add(s, constant [T,T])    ->    y = add(s, windows(constant [2T-1])[::-1])

Causal masks, sliding windows and biases by distance are such matrices. The vector stays in cache,
where the matrix would be read from memory again for every head.
"""

import dataclasses

import numpy as np

from amp.ir.graph import Graph, Node, Value
from amp.passes.fusible import is_fusible, is_storable
from amp.passes.rewriting import Rewriter, rewrite
from amp.primitives import Kind
from amp.primitives.movement import getitem
from amp.primitives.windows import Window, windows

_LEAST_LENGTH = 128  # a smaller matrix stays in cache as it is


def keep_diagonals(graph: Graph) -> Graph:
    views: dict[Value, Value] = {}

    def visit(node: Node, new: Rewriter) -> Value | None:
        if node.op.kind is not Kind.ELEMENTWISE or not is_fusible(node):
            return None
        for x in node.inputs:
            if x.constant is not None and x not in views:
                views[x] = _as_view(x, node, new) if _has_uniform_diagonals(x) else x
        inputs = tuple(views.get(x, x) for x in node.inputs)
        return None if inputs == node.inputs else new.keep(dataclasses.replace(node, inputs=inputs))

    return rewrite(graph, visit)


def _has_uniform_diagonals(x: Value) -> bool:
    if len(x.shape) < 2 or min(x.shape[-2:]) < _LEAST_LENGTH or not is_storable(x):
        return False
    bits = x.constant.view(f"u{x.dtype.itemsize}")
    return np.array_equal(bits[..., 1:, 1:], bits[..., :-1, :-1])


def _as_view(x: Value, reader: Node, new: Rewriter) -> Value:
    diagonals = np.concatenate([x.constant[..., :0:-1, 0], x.constant[..., 0, :]], -1)
    along = (Window(len(x.shape) - 2, x.shape[-1]),)
    vector = Value(diagonals.shape, x.dtype, diagonals)
    upside_down = new.emit(reader, windows, vector, shape=x.shape, dtype=x.dtype, along=along)
    index = (..., slice(None, None, -1), slice(None))
    return new.emit(reader, getitem, upside_down, shape=x.shape, dtype=x.dtype, index=index)
