"""Save the fewest bytes for the backward pass, and recompute the rest there.

    forward     w: f32 = cast(p: f16)    ->    w = cast(p)
                y = sin(w)                     y = sin(w)
    backward    c = cos(w)                     c = cos(cast(barrier(p)))    # p is half of w's size

An elementwise op costs almost nothing inside a kernel that runs anyway. So every path from a value
that is costly to compute to one that the backward pass reads has to be cut somewhere, and the
cheapest set of cuts is a minimum cut.
"""

import dataclasses
import itertools
import math
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable

from amp.base.formats import is_inexact
from amp.ir.graph import Graph, Node, Value
from amp.ir.plan import nbytes
from amp.passes.fusible import barrier, is_fusible, is_view
from amp.primitives import Kind

Vertex = tuple[Value, int]


def split_phases(graph: Graph) -> tuple[list[Node], list[Node]]:
    """Return the forward nodes, and those that belong to a gradient or depend on one."""
    late: set[Value] = set()
    phases: tuple[list[Node], list[Node]] = ([], [])
    for node in graph.nodes:
        if node.backward_of is not None or not late.isdisjoint(node.inputs):
            late.add(node.output)
        phases[node.output in late].append(node)
    return phases


def rematerialise(
    graph: Graph, blocked: Collection[Node] = (), free: Collection[Value] = ()
) -> Graph:
    """Return a graph whose backward nodes come last, and read forward values through barriers.

    The `blocked` nodes, and the elementwise ops that follow them, are recomputed whatever their
    size, since a chain will run them in cache. Keeping the `free` values costs nothing.
    """
    forward, backward = split_phases(graph)
    makers = {node.output: node for node in forward}
    cheap = _cheap_nodes(forward, blocked)
    in_memory = {x for node in forward if node.output not in cheap for x in node.inputs}

    wide = {node.output for node in blocked}
    for node in cheap.values():
        if any(x in wide and x in cheap for x in node.inputs):
            wide.add(node.output)

    def cost(value: Value) -> float:
        if value in free:
            return 0
        if value in cheap and (is_view(cheap[value]) or value in wide):
            return math.inf
        return nbytes(value) * (1 if value in in_memory or value not in cheap else 2)

    needed = dict.fromkeys(x for node in backward for x in node.inputs if x in makers)
    recomputed = _beyond_cut(needed, cheap, cost)

    nodes = list(forward)
    again: dict[Value, Value] = {}
    serials = itertools.count()
    early = {*makers, *graph.inputs.values()}
    for node in backward:
        pending = [x for x in reversed(node.inputs) if x in early]
        while pending:  # each is made just before its first reader
            value = pending[-1]
            if value in again:
                pending.pop()
                continue
            if value in recomputed:
                made = cheap[value]
                if missing := [x for x in made.inputs if x in early and x not in again]:
                    pending += missing
                    continue
                made = dataclasses.replace(made, inputs=tuple(again.get(x, x) for x in made.inputs))
            else:
                made = Node(barrier, (value,), {"serial": next(serials)}, (value,), node.site)
            again[value] = Value(value.shape, value.dtype)
            nodes.append(dataclasses.replace(made, outputs=(again[value],), backward_of=made.op))
        nodes.append(dataclasses.replace(node, inputs=tuple(again.get(x, x) for x in node.inputs)))
    return Graph(graph.inputs, nodes, graph.outputs)


def _cheap_nodes(forward: list[Node], blocked: Collection[Node]) -> dict[Value, Node]:
    """Return the views and elementwise ops that may be recomputed, by their results.

    A result that is carried past a costly op, as a residual stream is, does not count: recomputing
    it would go back through every layer. One that comes before any layer, such as a mask, does.
    """
    depth: defaultdict[Value, int] = defaultdict(int)
    cheap: dict[Value, Node] = {}
    for node in forward:
        fused = is_view(node) or is_fusible(node)
        is_layer = not fused and any(
            x.constant is None and is_inexact(x.dtype) for x in node.inputs
        )
        depth[node.output] = max(depth[x] for x in node.inputs) + is_layer
        for x in node.inputs if fused else ():
            while x in cheap and is_view(cheap[x]):
                x = cheap[x].inputs[0]
            if 0 < depth[x] < depth[node.output]:
                cheap.pop(x, None)
        if node in blocked or (fused and node.op.kind is not Kind.REDUCTION):
            cheap[node.output] = node
    return cheap


def _beyond_cut(
    needed: Iterable[Value], cheap: dict[Value, Node], cost: Callable[[Value], float]
) -> set[Value]:
    """Return the values between the minimum cut and `needed`. A tie goes to the smaller set.

    Flow goes from each needed value back through the cheap nodes, and drains at the others. A value
    is two vertices, (value, 0) and (value, 1), and the edge between them has its cost.
    """
    room: defaultdict[Vertex, dict[Vertex, float]] = defaultdict(dict)
    pending = list(needed)
    while pending:
        if ((value := pending.pop()), 0) not in room:
            room[value, 0][value, 1] = cost(value)
            sources = cheap[value].inputs if value in cheap else ()
            room[value, 1] |= {(x, 0): math.inf for x in sources if x.constant is None}
            pending += [x for x in sources if x.constant is None]

    stuck: dict[Vertex, Vertex | None] = {}
    for value in needed:
        while (value, 0) not in stuck:
            came_from: dict[Vertex, Vertex | None] = {(value, 0): None}
            queue, drain = deque(came_from), None
            while queue and drain is None:
                for onward, left in room[vertex := queue.popleft()].items():
                    if left and onward not in came_from and onward not in stuck:
                        came_from[onward] = vertex
                        queue.append(onward)
                        if onward[1] and onward[0] not in cheap:
                            drain = onward
            if drain is None:
                stuck |= came_from
                break
            path = []
            while (previous := came_from[drain]) is not None:
                path.append((previous, drain))
                drain = previous
            flow = min(room[a][b] for a, b in path)
            for a, b in path:
                room[a][b] -= flow
                room[b][a] = room[b].get(a, 0) + flow
    return {value for value, half in stuck if half}
