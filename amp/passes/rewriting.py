"""Build a new graph from an old one, node by node. The passes from graph to graph share this."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from amp.ir.graph import Graph, Node, Value
from amp.primitives import Primitive


class Rewriter:
    """A rewriter collects the nodes of the new graph, and knows which one makes each value."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.makers: dict[Value, Node] = {}

    def keep(self, node: Node) -> Value:
        self.nodes.append(node)
        self.makers[node.output] = node
        return node.output

    def emit(
        self,
        origin: Node,
        op: Primitive,
        *inputs: Value,
        shape: tuple[int, ...] | None = None,
        dtype: np.dtype | None = None,
        **attrs: Any,
    ) -> Value:
        """Add a node that has the site of `origin`, and by default its shape and dtype."""
        old = origin.output
        output = Value(old.shape if shape is None else shape, dtype or old.dtype)
        return self.keep(
            dataclasses.replace(origin, op=op, inputs=inputs, attrs=attrs, outputs=(output,))
        )


def rewrite(graph: Graph, visit: Callable[[Node, Rewriter], Value | None]) -> Graph:
    """Replace each node's result by the value that `visit` returns. None keeps the node."""
    rewriter = Rewriter()
    renamed: dict[Value, Value] = {}
    for node in graph.nodes:
        if any(value in renamed for value in node.inputs):
            node = dataclasses.replace(node, inputs=tuple(renamed.get(x, x) for x in node.inputs))
        if (replacement := visit(node, rewriter)) is None:
            rewriter.keep(node)
        else:
            renamed[node.output] = replacement
    return Graph(graph.inputs, rewriter.nodes, [renamed.get(x, x) for x in graph.outputs])
