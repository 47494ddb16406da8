"""The gradient of a split: join the slices' gradients, in place of padding each and adding them."""

import itertools
from typing import NamedTuple

from amp.ir.graph import Graph, Node, Value
from amp.passes.fusible import is_storable
from amp.passes.rewriting import Rewriter, rewrite
from amp.primitives.elementwise import add, cast
from amp.primitives.movement import broadcast_to, concatenate, scatter_add

_MOST_PARTS = 32  # each sum lists all the parts so far, which is quadratic


class _Padded(NamedTuple):
    """Zeros, but for these parts, by where they start along `axis`."""

    axis: int
    parts: dict[int, Value]


def join_slice_gradients(graph: Graph) -> Graph:
    padded: dict[Value, _Padded] = {}

    def visit(node: Node, graph: Rewriter) -> Value | None:
        if not is_storable(node.output):
            return None
        found = None
        if node.op is scatter_add:
            found = _placed(node)
        elif node.op is add and all(
            x in padded and x.shape == node.output.shape for x in node.inputs
        ):
            found = _side_by_side(padded[node.inputs[0]], padded[node.inputs[1]], node, graph)
        if found is None:
            return None
        joined = _joined(found, node, graph)
        padded[joined] = found
        return joined

    return rewrite(graph, visit)


def _placed(node: Node) -> _Padded | None:
    """If it puts its operand into one unbroken stretch of one axis."""
    index, to, part = node.attrs["index"], node.output.shape, node.inputs[0]
    if len(part.shape) != len(to) or part.dtype != node.output.dtype:
        return None
    if not all(item is ... or (type(item) is slice and item.step in (None, 1)) for item in index):
        return None
    if ... in index:
        at = index.index(...)
        index = (*index[:at], *[slice(None)] * (len(to) - len(index) + 1), *index[at + 1 :])
    cut = [axis for axis, n in enumerate(to) if part.shape[axis] != n]
    if len(cut) != 1 or not is_storable(part):
        return None
    return _Padded(cut[0], {index[cut[0]].indices(to[cut[0]])[0]: part})


def _side_by_side(x: _Padded, y: _Padded, node: Node, graph: Rewriter) -> _Padded | None:
    parts = [*x.parts.items(), *y.parts.items()]
    spans = sorted((start, start + part.shape[x.axis]) for start, part in parts)
    if x.axis != y.axis or any(a[1] > b[0] for a, b in itertools.pairwise(spans)):
        return None
    if len(parts) > _MOST_PARTS:
        return None
    dtype = node.output.dtype
    return _Padded(
        x.axis,
        {
            start: part if part.dtype == dtype else graph.emit(node, cast, part, shape=part.shape)
            for start, part in parts
        },
    )


def _joined(padded: _Padded, node: Node, graph: Rewriter) -> Value:
    axis, shape, dtype = padded.axis, node.output.shape, node.output.dtype
    parts, at = [], 0
    for start, part in [*sorted(padded.parts.items()), (shape[axis], None)]:
        if start > at:
            gap = (*shape[:axis], start - at, *shape[axis + 1 :])
            zero = Value((), dtype, dtype.type(0))
            parts.append(graph.emit(node, broadcast_to, zero, shape=gap, to=gap))
        if part is not None:
            parts.append(part)
            at = start + part.shape[axis]
    return graph.emit(node, concatenate, *parts, axis=axis)
