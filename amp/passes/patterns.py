"""Rewrite a graph by rules, each of which is a pattern over ops and its replacement.

This rule turns `power(x, 0.5)` into `sqrt(x)`, for any `x` that `is_storable` accepts:

    apply_rules(graph, {Pattern(power, is_storable, 0.5): sqrt})
"""

from collections.abc import Callable, Mapping

from amp.ir.graph import Graph, Node, Value
from amp.passes.rewriting import Rewriter, rewrite
from amp.primitives import Primitive

Test = Callable[[Value], bool]
Rules = Mapping["Pattern", Primitive | Callable[..., Value | None]]
"""A replacement is an op, which is applied to the captured values, or else a function.

The function takes the `Rewriter`, the node and the captured values. It returns the value that
replaces the node's result, or None to decline. Two rules may have equal patterns.
"""


def anything(value: Value) -> bool:
    return True


class Pattern:
    """A pattern matches a node of `op` whose result passes the test `gives`.

    Each of the node's leading operands is matched by one of:

    - a test, which captures the operand if it passes;
    - a number, which a scalar constant must equal;
    - another pattern, which the node that made the operand must match.
    """

    def __init__(self, op: Primitive, *operands: "Test | float | Pattern", gives: Test = anything):
        self.op, self.operands, self.gives = op, operands, gives

    def match(self, node: Node | None, makers: Mapping[Value, Node]) -> list[Value] | None:
        """Return the captured values from left to right, or None if `node` does not match."""
        if node is None or node.op is not self.op or not self.gives(node.output):
            return None
        captured = []
        for part, x in zip(self.operands, node.inputs, strict=False):
            if isinstance(part, Pattern):
                found = part.match(makers.get(x), makers)
            elif callable(part):
                found = [x] if part(x) else None
            else:
                found = [] if not x.shape and x.constant == part else None
            if found is None:
                return None
            captured += found
        return captured


def apply_rules(graph: Graph, rules: Rules) -> Graph:
    """Replace each node by the first rule that matches it and does not decline.

    A pattern sees earlier nodes as they were rewritten. A replacement is not matched again.
    """

    def visit(node: Node, new: Rewriter) -> Value | None:
        for pattern, replacement in rules.items():
            if node.op is pattern.op and (captured := pattern.match(node, new.makers)) is not None:
                if isinstance(replacement, Primitive):
                    return new.emit(node, replacement, *captured)
                if value := replacement(new, node, *captured):
                    return value
        return None

    return rewrite(graph, visit)
