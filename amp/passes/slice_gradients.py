"""Join the gradients of an array's slices, in place of padding each with zeros and adding them.

    a = scatter_add(g, index=[0:2], to=[5])
    b = scatter_add(h, index=[2:4], to=[5])
    d = add(a, b)                              ->    d = concatenate(g, h, zeros: [1])

The gradient of a split is then written once, and not once for each part.
"""

import itertools
from typing import NamedTuple

from amp.ir.graph import Graph, Node, Value
from amp.passes.fusible import is_storable
from amp.passes.patterns import Pattern, Rules, apply_rules
from amp.passes.rewriting import Rewriter
from amp.primitives.elementwise import add, cast
from amp.primitives.movement import broadcast_to, concatenate, scatter_add

_MOST_PARTS = 32  # each sum lists all the parts so far, which is quadratic


class _Padded(NamedTuple):
    """A padded array is zero outside `parts`, which are keyed by where they start along `axis`."""

    axis: int
    parts: dict[int, Value]


def join_slice_gradients(graph: Graph) -> Graph:
    padded: dict[Value, _Padded] = {}

    def pad(new: Rewriter, node: Node, part: Value) -> Value | None:
        found = _placed(node, part)
        return found and join(new, node, found)

    def merge(new: Rewriter, node: Node, x: Value, y: Value) -> Value | None:
        if x.shape != y.shape or not _are_side_by_side(padded[x], padded[y]):
            return None
        return join(new, node, _Padded(padded[x].axis, padded[x].parts | padded[y].parts))

    def join(new: Rewriter, node: Node, found: _Padded) -> Value:
        """Concatenate the parts, with zeros in the gaps between them."""
        axis, shape, dtype = found.axis, node.output.shape, node.output.dtype
        parts, at = [], 0
        for start, part in [*sorted(found.parts.items()), (shape[axis], None)]:
            if start > at:
                gap = (*shape[:axis], start - at, *shape[axis + 1 :])
                zero = Value((), dtype, dtype.type(0))
                parts.append(new.emit(node, broadcast_to, zero, shape=gap, to=gap))
            if part is not None:
                if part.dtype != dtype:
                    part = found.parts[start] = new.emit(node, cast, part, shape=part.shape)
                parts.append(part)
                at = start + part.shape[axis]
        padded[joined := new.emit(node, concatenate, *parts, axis=axis)] = found
        return joined

    rules: Rules = {
        Pattern(scatter_add, is_storable): pad,
        Pattern(add, padded.__contains__, padded.__contains__, gives=is_storable): merge,
    }
    return apply_rules(graph, rules)


def _placed(node: Node, part: Value) -> _Padded | None:
    """Describe a scatter that puts `part` into one unbroken range of one axis, or return None."""
    index, to = node.attrs["index"], node.output.shape
    if len(part.shape) != len(to) or part.dtype != node.output.dtype:
        return None
    if not all(item is ... or (type(item) is slice and item.step in (None, 1)) for item in index):
        return None
    if ... in index:
        at = index.index(...)
        index = (*index[:at], *[slice(None)] * (len(to) - len(index) + 1), *index[at + 1 :])
    cut = [axis for axis, n in enumerate(to) if part.shape[axis] != n]
    if len(cut) != 1:
        return None
    return _Padded(cut[0], {index[cut[0]].indices(to[cut[0]])[0]: part})


def _are_side_by_side(x: _Padded, y: _Padded) -> bool:
    """Return whether their parts lie along one axis, do not overlap, and are not too many."""
    parts = [*x.parts.items(), *y.parts.items()]
    spans = sorted((start, start + part.shape[x.axis]) for start, part in parts)
    apart = all(a[1] <= b[0] for a, b in itertools.pairwise(spans))
    return x.axis == y.axis and apart and len(parts) <= _MOST_PARTS
