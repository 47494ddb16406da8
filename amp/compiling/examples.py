"""Compute the value that a node being recorded has in the call that is recording it."""

from collections.abc import Sequence

from amp.base.formats import Array
from amp.compiling.placeholders import compute
from amp.ir.graph import Graph, Node, Value, asked_dtype


class Examples:
    """Operands are not cast, and a feed has only its example, so a value is not exact."""

    def __init__(self) -> None:
        self.known: dict[Value, Array] = {}
        """The inputs, and what has been asked for, from which later values are a short way."""
        self._makers: dict[Value, tuple[int, Node]] = {}

    def note(self, node: Node) -> None:
        self._makers[node.output] = len(self._makers), node

    def inputs_of(self, value: Value) -> set[Value]:
        """Return the values that `value` is computed from, apart from constants."""
        seen, pending = set(), [value]
        while pending:
            if (value := pending.pop()) not in seen and value.constant is None:
                seen.add(value)
                pending += self._makers[value][1].inputs if value in self._makers else ()
        return seen - self._makers.keys()

    def of(self, values: Sequence[Value]) -> list[Array]:
        nodes: dict[int, Node] = {}
        sources: dict[Value, Array] = {}
        pending = list(values)
        while pending:
            if (value := pending.pop()) in self.known:
                sources[value] = self.known[value]
            elif value.constant is None and (made := self._makers[value])[0] not in nodes:
                nodes[made[0]] = made[1]
                pending += made[1].inputs
        graph = Graph.of(sources, [nodes[i] for i in sorted(nodes)], list(values))
        found = graph.evaluate(list(sources.values()), _run)
        self.known |= zip(values, found, strict=True)
        return found


def _run(node: Node, operands: Sequence[Array]) -> Array:
    return compute(node.op, list(operands), dict(node.attrs), asked_dtype(node.op, node.output))
