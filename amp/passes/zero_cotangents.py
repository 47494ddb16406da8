"""Zero cotangents: take out of a backward pass what follows only from results that nobody used.

Multiplying by their zeros would waste time, and would turn an unused infinity into NaN.
"""

import dataclasses
from collections.abc import Collection

from amp.base.sites import caller
from amp.ir.graph import Graph, Node, Value
from amp.passes.dead_code import remove_dead_code
from amp.primitives.movement import broadcast_to


def without_cotangents(graph: Graph, seeds: Collection[Value], zero: Collection[Value]) -> Graph:
    """`zero` are those of the `seeds` that are no longer inputs."""
    live, dead = set(seeds) - set(zero), set(zero)
    nodes: list[Node] = []

    def zeros(value: Value) -> Value:
        if value not in dead:
            return value
        scalar = Value((), value.dtype, value.dtype.type(0))
        output, attrs = Value(value.shape, value.dtype), {"to": value.shape}
        nodes.append(Node(broadcast_to, (scalar,), attrs, (output,), caller()))
        return output

    for node in graph.nodes:
        if not live.isdisjoint(node.inputs):
            live.add(node.output)
        elif not dead.isdisjoint(node.inputs):  # a gradient is linear in its cotangents
            dead.add(node.output)
            continue
        inputs = tuple(map(zeros, node.inputs))
        nodes.append(dataclasses.replace(node, inputs=inputs))
    outputs = list(map(zeros, graph.outputs))
    inputs_left = {name: x for name, x in graph.inputs.items() if x not in zero}
    return remove_dead_code(Graph(inputs_left, nodes, outputs))
