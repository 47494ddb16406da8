"""Read from ONNX's schemas which of a node's types must agree, and which can be 16-bit."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir

from amp.interop.onnx.tensors import FLOATS, NARROW_TYPES

# Their schemas give each float operand a type of its own, but runtimes have kernels for one.
_OF_ONE_TYPE = frozenset({"Attention", "BatchNormalization"})
TYPED_BY_ATTRIBUTE = frozenset({"Cast", "ConstantOfShape"})


class Ties(NamedTuple):
    """Lists the inputs and outputs of a node that share a float type, and change it together."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    dtype: ir.DataType
    narrow_types: frozenset[ir.DataType]
    """The 16-bit formats that the schema takes for them."""


def ties(node: ir.Node, opsets: Mapping[str, int]) -> Ties | None:
    """Return a node's ties, or None if it has no schema or no float type that can change."""
    schema = _schema(node.op_type, node.domain, opsets.get(node.domain, 0))
    if schema is None or subgraphs(node):
        return None
    inputs, outputs = _floats(node.inputs, schema.inputs), _floats(node.outputs, schema.outputs)
    if node.op_type in TYPED_BY_ATTRIBUTE:
        inputs = {}
    elif outputs and outputs.get(0) not in inputs.values():
        return None
    if not (first := outputs.get(0) or next(iter(inputs.values()), None)):
        return None
    tied = {*inputs.values(), *outputs.values()} if node.op_type in _OF_ONE_TYPE else {first}
    ins, outs = ([i for i, name in side.items() if name in tied] for side in (inputs, outputs))
    values = [*(node.inputs[i] for i in ins), *(node.outputs[i] for i in outs)]
    dtype, *others = {value.dtype for value in values if value is not None}
    if others or dtype is None:
        return None
    taken = {c.type_param_str: c.allowed_type_strs for c in schema.type_constraints}
    allowed = set.intersection(*(set(taken.get(name, ())) for name in tied))
    narrow_types = frozenset(x for x in NARROW_TYPES if f"tensor({x.name.lower()})" in allowed)
    return Ties(tuple(ins), tuple(outs), dtype, narrow_types)


def alike(node: ir.Node, opsets: Mapping[str, int]) -> list[list[ir.Value]]:
    """Return groups of the node's inputs and outputs that must have the same type."""
    schema = _schema(node.op_type, node.domain, opsets.get(node.domain, 0))
    groups: dict[str, list[ir.Value]] = {}
    if schema is not None:
        for values, formals in ((node.inputs, schema.inputs), (node.outputs, schema.outputs)):
            for _, value, name in _bound(values, formals):
                groups.setdefault(name, []).append(value)
    return list(groups.values())


def is_function(node: ir.Node, opsets: Mapping[str, int]) -> bool:
    """Return whether ONNX defines the op by other ops, which a runtime with no kernel runs."""
    schema: Any = _schema(node.op_type, node.domain, opsets.get(node.domain, 0))
    return schema is not None and (schema.has_function or schema.has_context_dependent_function)


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    found: list[ir.Graph] = []
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            found.append(attribute.as_graph())
        elif attribute.type == ir.AttributeType.GRAPHS:
            found += attribute.as_graphs()
    return found


@functools.cache
def _schema(op: str, domain: str, version: int) -> onnx.defs.OpSchema | None:
    known = onnx.defs.has(op, version, domain)
    return onnx.defs.get_schema(op, version, domain) if known else None


def _bound(
    values: Sequence[ir.Value | None], formals: Sequence[onnx.defs.OpSchema.FormalParameter]
) -> Iterator[tuple[int, ir.Value, str]]:
    """Yield each value that is present, with its position and its type's name in the schema."""
    for position, value in enumerate(values if formals else ()):
        formal = formals[min(position, len(formals) - 1)]  # the last may be variadic
        if value is not None and value.name and formal.is_homogeneous:
            yield position, value, formal.type_str


def _floats(
    values: Sequence[ir.Value | None], formals: Sequence[onnx.defs.OpSchema.FormalParameter]
) -> dict[int, str]:
    return {
        position: name
        for position, value, name in _bound(values, formals)
        if isinstance(value.type, ir.TensorType) and value.dtype in FLOATS
    }
