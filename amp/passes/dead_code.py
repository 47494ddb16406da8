"""Drop the nodes that no output depends on.

    a = exp(x)
    b = sin(x)    ->    b = sin(x)
    return b            return b

Every op is pure, so only its result can matter.
"""

from amp.ir.graph import Graph


def remove_dead_code(graph: Graph) -> Graph:
    needed, kept = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            kept.append(node)
    return Graph(graph.inputs, kept[::-1], graph.outputs)
