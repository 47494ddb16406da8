"""Let go of each old version of an array that a loop updates, so that it can be updated in place.

    b = setitem(a, x, [1])          b = setitem(a, x, [1])
    c = setitem(b, y, [1])          r = copy(b[1])
    d = setitem(c, z, [2])    ->    c = setitem(b, y, [1])
    e = multiply(b[1], c[1])        d = setitem(c, z, [2])
                                    e = multiply(r, d[1])

A part that is read after the next update is taken from the last version if nothing has changed it
by then, and is otherwise copied just before that update. The backward pass has most such reads.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from amp.ir.graph import Graph, Node, Value
from amp.passes.fusible import LONG_LOOP, barrier, is_view
from amp.passes.regions import look_through
from amp.primitives.accumulation import UPDATES
from amp.primitives.movement import copy, fill, getitem, reshape, transpose

_NARROWING = (barrier, getitem, reshape, transpose)
"""These views have no more elements than their operands."""


class _Loop:
    """A loop is a run of updates, each of which takes the result of the one before."""

    def __init__(self) -> None:
        self.updates: list[Node] = []
        self._stamps: np.ndarray | None = None
        """For each element, this counts the updates up to the last one that may change it."""

    def leaves_alone(self, turn: int, views: Sequence[Node]) -> bool:
        """Return whether no update from `turn` on changes what the views show."""
        if self._stamps is None:
            self._stamps = np.zeros(self.updates[0].output.shape, np.int32)
            for count, node in enumerate(self.updates, 1):
                arrays = tuple(x.constant for x in node.inputs[2:])
                is_known = all(x is not None for x in arrays)
                self._stamps[fill(node.attrs["index"], arrays) if is_known else ...] = count
        seen = look_through(self._stamps, [(n.op, n.attrs) for n in views if n.op is not barrier])
        return seen is not None and seen.max(initial=0) <= turn


def versions_read_in_parts(graph: Graph) -> set[Value]:
    """Return the old versions that cost nothing to keep, since this pass keeps only their parts."""
    whole = {
        x
        for node in graph.nodes
        for x in node.inputs[node.op in UPDATES :]
        if node.op not in _NARROWING
    }
    return _old_versions(graph).keys() - whole


def redirect_overwritten_reads(graph: Graph) -> Graph:
    if not (versions := _old_versions(graph)):
        return graph
    positions = {node: i for i, node in enumerate(graph.nodes)}
    views: dict[Value, tuple[Value, tuple[Node, ...]]] = {x: (x, ()) for x in versions}
    added: defaultdict[Node | None, list[Node]] = defaultdict(list)
    """The new nodes that go before each node. None stands for the end of the graph."""
    redirected: dict[Value, Value] = {}

    def read(x: Value, reader: Node | None, slot: int) -> Value:
        if x not in views:
            return x
        version, chain = views[x]
        loop, turn = versions[version]
        following, last = loop.updates[turn], loop.updates[-1]
        at = len(positions) if reader is None else positions[reader]
        is_early = reader is not None and at < positions[following] and not is_view(reader)
        if is_early or (reader is following and not slot):
            return x
        if at < positions[following] and reader is not None:  # a view, which may be read later
            return _repeat(_copying(chain, x, reader), version, reader, added[reader])
        if x not in redirected:
            if at > positions[last] and loop.leaves_alone(turn, chain):
                redirected[x] = _repeat(chain, last.output, reader or last, added[reader])
            else:
                steps = _copying(chain, x, following)
                redirected[x] = _repeat(steps, version, following, added[following])
        return redirected[x]

    nodes = {}
    for node in graph.nodes:
        if node.op in _NARROWING and is_view(node) and node.inputs[0] in views:
            version, chain = views[node.inputs[0]]
            views[node.output], nodes[node] = (version, (*chain, node)), node
        else:
            inputs = tuple(read(x, node, slot) for slot, x in enumerate(node.inputs))
            nodes[node] = dataclasses.replace(node, inputs=inputs)
    outputs = [read(x, None, 0) for x in graph.outputs]
    ordered = [new for node in graph.nodes for new in (*added[node], nodes[node])]
    return Graph(graph.inputs, ordered + added[None], outputs)


def _old_versions(graph: Graph) -> dict[Value, tuple[_Loop, int]]:
    """Map each value in the middle of a long loop to that loop, and to the turn that updates it."""
    ends: dict[Value, _Loop] = {}
    for node in graph.nodes:
        if node.op in UPDATES:
            goes_on = node.inputs[0] in ends and node.inputs[0].dtype == node.output.dtype
            loop = ends[node.output] = ends.pop(node.inputs[0]) if goes_on else _Loop()
            loop.updates.append(node)
    return {
        node.inputs[0]: (loop, turn)
        for loop in ends.values()
        for turn, node in enumerate(loop.updates)
        if turn and len(loop.updates) >= LONG_LOOP
    }


def _copying(views: Sequence[Node], x: Value, beside: Node) -> list[Node]:
    """Return the steps that take the view `x` and copy it."""
    copying = Node(copy, (), {"order": "K"}, (x,), beside.site)
    return [*(node for node in views if node.op is not barrier), copying]


def _repeat(steps: Sequence[Node], x: Value, beside: Node, nodes: list[Node]) -> Value:
    """Apply one-operand `steps` to `x` in the pass that `beside` is in, and add them to `nodes`."""
    for step in steps:
        out = Value(step.output.shape, step.output.dtype)
        phase = beside.backward_of
        nodes.append(dataclasses.replace(step, inputs=(x,), outputs=(out,), backward_of=phase))
        x = out
    return x
