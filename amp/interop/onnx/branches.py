"""Find the branches and loop bodies that no batch entered, and that 16 bits can affect."""

from collections.abc import Iterable, Iterator, Mapping, Set

import onnx_ir as ir

from amp.interop.onnx import schemas
from amp.interop.onnx.control import control_flow
from amp.interop.onnx.plan import TypePlan
from amp.interop.onnx.tensors import FLOATS, is_narrow

_OF_SHAPES = ("Shape", "Size")


def unverified(
    model: ir.Model, plan: TypePlan, reached: Set[ir.Graph]
) -> Iterator[tuple[ir.Node, str, ir.Graph]]:
    """Yield each outermost graph that is not in `reached`, with its node and its attribute's name.

    A graph counts if a value in it depends on a 16-bit one, or if its floats are rounded later.
    """
    nodes, opset = list(model.graph.all_nodes()), model.opset_imports.get("", 0)
    skipped = [
        (node, name, attribute.as_graph())
        for node in nodes
        if node.graph in reached and control_flow(node, opset)
        for name, attribute in node.attributes.items()
        if attribute.type is ir.AttributeType.GRAPH and attribute.as_graph() not in reached
    ]
    if not skipped:
        return
    owners = {graph: node for node in nodes for graph in schemas.subgraphs(node)}
    values = (x for node in nodes for x in (*node.inputs, *node.outputs) if x is not None)
    rounded = {x for x in values if is_narrow(plan.type_of(x)) or is_narrow(plan.at_edge(x))}
    low = (node for node, dtype in plan.precisions.items() if is_narrow(dtype))
    rounded.update(x for node in low if node.op_type not in _OF_SHAPES for x in node.outputs)
    affected = _downstream(rounded, owners)
    for node, name, graph in skipped:
        inside = [*graph.outputs, *(x for inner in graph.all_nodes() for x in inner.outputs)]
        floats = (x for x in graph.outputs if x.dtype is None or x.dtype in FLOATS)
        if affected.intersection(inside) or rounded & _downstream(floats, owners):
            yield node, name, graph


def _downstream(start: Iterable[ir.Value], owners: Mapping[ir.Graph, ir.Node]) -> set[ir.Value]:
    """Return some values, and all that may depend on their elements."""
    found, pending = set[ir.Value](), list(start)
    while pending:
        if (value := pending.pop()) in found:
            continue
        found.add(value)
        readers = [node for node, _ in value.uses() if node.op_type not in _OF_SHAPES]
        if value.graph is not None and value.is_graph_output() and value.graph in owners:
            readers.append(owners[value.graph])
        for node in readers:  # A loop passes its operands and its body's results to its body.
            pending += [*node.outputs, *(x for g in schemas.subgraphs(node) for x in g.inputs)]
    return found
