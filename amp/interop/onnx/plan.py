"""Record the type in which each node computes, for the emulator to run or the rewriter to write."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from amp.base.recipes import Rounded
from amp.interop.onnx.loading import ASSUMED_TYPE
from amp.interop.onnx.schemas import Ties
from amp.interop.onnx.tensors import FLOATS


@dataclass
class TypePlan:
    """Overrides the types that a model declares. An empty plan runs the model as it is."""

    ties: Mapping[ir.Node, Ties] = field(default_factory=dict)
    precisions: dict[ir.Node, ir.DataType] = field(default_factory=dict)
    """The type of each node's tied inputs and outputs."""
    types: dict[ir.Value, ir.DataType] = field(default_factory=dict)
    edges: dict[ir.Value, ir.DataType] = field(default_factory=dict)
    """The types in which the model takes its inputs and gives its outputs."""
    swapped: Mapping[ir.DataType, ir.DataType] = field(default_factory=dict)
    """Replaces a declared type everywhere, as float32 does in a 16-bit model's reference run."""
    recipes: dict[ir.Node, Rounded] = field(default_factory=dict)
    """How each product that has a recipe rounds its operands."""

    def assign(self, node: ir.Node, dtype: ir.DataType) -> None:
        self.precisions[node] = dtype
        for position in self.ties[node].outputs:
            self.types[node.outputs[position]] = dtype

    def declared(self, value: ir.Value) -> ir.DataType | None:
        dtype = value.dtype or value.meta.get(ASSUMED_TYPE)
        return dtype and self.swapped.get(dtype, dtype)

    def type_of(self, value: ir.Value) -> ir.DataType | None:
        return self.types.get(value) or self.declared(value)

    def at_edge(self, value: ir.Value) -> ir.DataType | None:
        """Return the type of a graph's input or output. Those of subgraphs never change."""
        return self.edges.get(value) or self.declared(value)

    def read_as(self, node: ir.Node, position: int, value: ir.Value) -> ir.DataType | None:
        """Return the type in which `node` reads `value`, its input at `position`."""
        if node in self.precisions and position in self.ties[node].inputs:
            return self.precisions[node]
        return self.type_of(value) if is_cast(node) else self.declared(value)

    def demands(self, value: ir.Value) -> Iterator[tuple[ir.Node | None, ir.DataType | None]]:
        """Yield each type that `value` is read as, with the reader if its precision sets it."""
        if value.is_graph_output():
            yield None, self.at_edge(value)
        for node, position in value.uses():
            if not is_cast(node):
                tied = node in self.ties and position in self.ties[node].inputs
                yield node if tied else None, self.read_as(node, position, value)
            elif (to := self.type_of(node.outputs[0])) in FLOATS:
                yield node, to


def is_cast(node: ir.Node) -> bool:
    return node.op_type == "Cast" and not node.domain
