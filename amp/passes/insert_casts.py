"""Insert the casts that the precision rule asks for, and give each result its dtype.

Before, with a float16 policy in the scope of both nodes:

    %0: float32[4,3] = matmul(%x, %w)
    %1: float32[4,3] = exp(%0)

After:

    %0: float16[4,2] = cast(%x)        # for matmul
    %1: float16[2,3] = cast(%w)        # for matmul
    %2: float16[4,3] = matmul(%0, %1)  # allow
    %3: float32[4,3] = exp(%2)         # deny
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from amp.ir.graph import Graph, Node, Value, literal
from amp.passes.decisions import chooser, describe, variant, weakened
from amp.policy.policy import entries_at
from amp.policy.rule import Decision, Operand, Reason
from amp.primitives import Kind
from amp.primitives.elementwise import cast


class CastInserter:
    """This is the pass. It decides each node's precision from the node's own scope.

    It may be run on a part of a graph, and later on a larger part: it leaves alone the nodes that
    it has made, and casts each value to each dtype only once.
    """

    def __init__(self) -> None:
        self.replaced: dict[Value, Value] = {}
        """A result whose dtype changes is a new value. This has it for the old one."""
        self._casts: dict[tuple[Value, np.dtype], Node] = {}
        self._made: set[Node] = set()

    def run(self, nodes: Sequence[Node], seen: set[Node] | None = None) -> list[Node]:
        """Return `nodes` with their casts. `seen` has the nodes that come before a subgraph."""
        seen = set() if seen is None else seen
        result = []
        for node in nodes:
            if node.body is not None:
                body = Graph.around(self.run(node.body.nodes, seen))
                inputs, outputs = tuple(body.inputs.values()), tuple(body.outputs)
                result.append(replace(node, inputs=inputs, outputs=outputs, body=body))
                continue
            for made in (node,) if node in self._made else self._with_casts(node):
                if made not in seen:
                    seen.add(made)
                    self._made.add(made)
                    result.append(made)
        return result

    def _with_casts(self, node: Node) -> list[Node]:
        inputs = [self.replaced.get(value, value) for value in node.inputs]
        op, nodes = node.op, []
        if node.reason.is_fixed:
            decision = Decision(node.outputs[0].dtype, (), node.reason)
        elif op.kind is Kind.MOVEMENT:
            decision = Decision(inputs[0].dtype, (), node.reason)
        else:
            if node.scope.policy is not None:
                for position in weakened(_operands(node, inputs)):
                    inputs[position] = literal(inputs[position].constant.item())
            decision = decide(node, inputs)
            op = variant(op, decision, node.scope) if node.scope.tf32 else op
        for position, dtype in decision.casts:
            nodes.append(self._cast(inputs[position], dtype, node))
            inputs[position] = nodes[-1].output
        outputs = tuple(self._as(value, decision.dtype) for value in node.outputs)
        made = replace(node, op=op, inputs=tuple(inputs), outputs=outputs, reason=decision.reason)
        return [*nodes, made]

    def _cast(self, value: Value, dtype: np.dtype, consumer: Node) -> Node:
        if (value, dtype) not in self._casts:
            self._casts[value, dtype] = replace(
                consumer,
                op=cast,
                inputs=(value,),
                attrs={},
                outputs=(Value(value.shape, dtype),),
                reason=Reason.OPERAND,
                consumer=consumer.op,
            )
        return self._casts[value, dtype]

    def _as(self, value: Value, dtype: np.dtype | None) -> Value:
        if dtype is None or dtype == value.dtype:
            return value
        self.replaced[value] = Value(value.shape, dtype)
        return self.replaced[value]


def decide(node: Node, inputs: Sequence[Value]) -> Decision:
    """Return what the precision rule decides for `node`, if it is given these inputs."""
    policy, at_site_entry = node.scope.policy, node.reason is Reason.SITE_ENTRY
    # A backward node has the site of its forward op, which is not where its own code stands.
    if policy is not None and policy.sites and node.backward_of is None:
        at_site_entry = bool(entries_at(policy, node.op.listed_name, node.site))
    return chooser(node.scope)(node.op, at_site_entry, *_operands(node, inputs))


def _operands(node: Node, inputs: Sequence[Value]) -> list[Operand]:
    return [
        describe(x.dtype, len(x.shape), x.constant if x.literal else None)
        for x in node.op.values(inputs)
    ]
