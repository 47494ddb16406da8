"""Cast insertion: the graph that eager execution would record under a policy."""

import dataclasses

import numpy as np

from amp.ir.formats import HALVES, Array, widened
from amp.ir.graph import Graph, Node, Value
from amp.ir.sites import Site
from amp.policy.policy import Policy, entries_at
from amp.policy.rule import Decision, Operand, decide, entry_casts
from amp.primitives import Kind, Primitive
from amp.primitives.elementwise import cast

_PYTHON_NUMBERS = (bool, int, float, complex)


def describe(dtype: np.dtype, rank: int, constant: Array = None) -> Operand:
    """What the rule is told of an operand. Of a constant it learns the value only at rank 0."""
    if constant is None or rank:
        return Operand(dtype, rank)
    weak = type(constant) in _PYTHON_NUMBERS
    return Operand(dtype, 0, constant if weak else constant.item(), weak)


def decide_for(
    op: Primitive, policy: Policy, operands: list[Operand], natural: np.dtype, pinned: str
) -> Decision:
    """The rule's decision, with what the op's declaration says of its accumulator."""
    dtype, casts, reason = decide(policy, op.listed_name, operands, natural, pinned)
    if op.uncast is not None:
        spared = op.operands.index(op.uncast)
        casts = tuple((i, to) for i, to in casts if i != spared or to not in HALVES)
    return Decision(widened(dtype) if dtype and op.keeps_accumulator else dtype, casts, reason)


def insert_casts(graph: Graph, policy: Policy) -> Graph:
    """Apply `policy` to a forward graph that was recorded under `autocast("float32")`."""
    nodes: list[Node] = []
    renamed: dict[Value, Value] = {}
    converted: dict[tuple[Value, np.dtype], Value] = {}

    def convert(value: Value, dtype: np.dtype, site: Site, reason: str) -> Value:
        if (value, dtype) not in converted:
            converted[value, dtype] = output = Value(value.shape, dtype)
            nodes.append(Node(cast, (value,), {}, output, site, reason=reason))
        return converted[value, dtype]

    for argument in graph.inputs.values() if graph.nodes else ():
        for dtype in entry_casts(policy, Operand(argument.dtype, len(argument.shape))):
            value = renamed.get(argument, argument)
            renamed[argument] = convert(value, dtype, graph.nodes[0].site, "level O2")

    for node in graph.nodes:
        inputs = [renamed.get(value, value) for value in node.inputs]
        if node.op is cast and not node.explicit:  # the baseline's own, from float64 or integers
            renamed[node.output] = inputs[0]
            continue
        decision = _decide(node, inputs, policy)
        for position, dtype in decision.casts:
            inputs[position] = convert(inputs[position], dtype, node.site, f"for {node.op}")
        output = renamed[node.output] = Value(
            node.output.shape, decision.dtype or node.output.dtype
        )
        nodes.append(
            dataclasses.replace(node, inputs=(*inputs,), output=output, reason=decision.reason)
        )
    return Graph(graph.inputs, nodes, [renamed.get(value, value) for value in graph.outputs])


def _decide(node: Node, inputs: list[Value], policy: Policy) -> Decision:
    if node.explicit:
        return Decision(node.output.dtype, (), node.reason)
    if node.op.kind is Kind.MOVEMENT:
        return Decision(inputs[0].dtype, (), "")
    operands = [describe(x.dtype, len(x.shape), x.constant) for x in node.op.values(inputs)]
    pinned = "keep_fp32" if node.keep_fp32 else ""
    if entries_at(policy, node.op.listed_name, node.site):
        pinned = "site entry"
    return decide_for(node.op, policy, operands, node.output.dtype, pinned)
