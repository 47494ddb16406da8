"""Remove from a backward pass what follows only from the cotangents of unused results.

With `h` known to be zero:

    a = multiply(g, x)    ->    a = multiply(g, x)
    b = multiply(h, y)          b = broadcast_to(0)
    d = add(a, b)               d = add(a, b)

Multiplying by the zeros would waste time, and would turn an unused infinity into NaN.
"""

from collections.abc import Collection

from amp.base.sites import caller
from amp.ir.graph import Graph, Node, Value
from amp.passes.dead_code import remove_dead_code
from amp.primitives.movement import broadcast_to


def without_cotangents(graph: Graph, seeds: Collection[Value], zero: Collection[Value]) -> Graph:
    """Return `graph` without the inputs `zero`, which are some of its cotangents, `seeds`."""
    live, dead, site = set(seeds) - set(zero), set(zero), caller()

    def zeros(x: Value) -> Node:
        scalar = Value((), x.dtype, x.dtype.type(0))
        return Node(broadcast_to, (scalar,), {"to": x.shape}, (x,), site)

    nodes = [zeros(x) for x in seeds if x in dead]
    for node in graph.nodes:
        if not live.isdisjoint(node.inputs):
            live.update(node.outputs)
        elif not dead.isdisjoint(node.inputs):  # a gradient is linear in its cotangents
            dead.update(node.outputs)
        nodes += map(zeros, node.outputs) if node.outputs[0] in dead else [node]
    inputs = {name: x for name, x in graph.inputs.items() if x not in zero}
    return remove_dead_code(Graph(inputs, nodes, graph.outputs))
