"""Find the nodes that a runtime fuses with their quantisers into integer kernels.

    QLinearMatMul          <-    QuantizeLinear(MatMul(DequantizeLinear(a), DequantizeLinear(b)))
    MatMulNBits            <-    MatMul(x, DequantizeLinear(w))
    MatMulIntegerToFloat   <-    Add(Mul(Cast(MatMulInteger(a, b)), Mul(scale_a, scale_b)), bias)

A cast anywhere inside such a group hides the pattern, and the model then runs in floats.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping

import onnx_ir as ir

from amp.interop.onnx import tensors
from amp.interop.onnx.constants import MOVES
from amp.interop.onnx.operators import PRODUCTS
from amp.interop.onnx.schemas import Ties

_PASSED = MOVES | {"MaxPool", "Resize"}
"""The ops across which onnxruntime moves a quantiser, to complete a group."""
_FOLDED = frozenset({"Add", "BatchNormalization", "Clip", "Relu"})
"""The ops that it folds into the product before them, or into the quantiser after them."""
_SMALLEST_BLOCK = 16
"""The fewest weights that MatMulNBits packs together."""


def grouped(ties: Mapping[ir.Node, Ties]) -> frozenset[ir.Node]:
    """Return the nodes of the quantised groups, which must keep their types."""
    nodes = [node for graph in {node.graph for node in ties} for node in graph or ()]

    def starts(*ops: str) -> list[ir.Node]:
        return [node for node in nodes if node.op_type in ops]

    after = _reach(starts("DequantizeLinear"), ir.Node.successors, _PASSED)
    before = _reach(starts("QuantizeLinear"), ir.Node.predecessors, _PASSED | _FOLDED)

    def is_core(node: ir.Node) -> bool:
        dequantised = [x.producer() in after for i in ties[node].inputs if (x := node.inputs[i])]
        if any(dequantised) and not before.isdisjoint(node.successors()):
            return bool(ties[node].outputs)
        has_integer_weight = node.op_type in PRODUCTS and dequantised[1:2] == [True]
        return has_integer_weight and (dequantised[0] or _fills_a_block(node.inputs[1]))

    cores = list(filter(is_core, ties))
    members = _reach(cores, lambda x: after.intersection(x.predecessors()), _PASSED)
    members |= _reach(cores, lambda x: before.intersection(x.successors()), _PASSED | _FOLDED)
    members = members.union(*map(_rescaling, starts("ConvInteger", "MatMulInteger")))
    return frozenset(members & ties.keys())


def _fills_a_block(operand: ir.Value | None) -> bool:
    """Return whether a dequantised operand is large enough for an integer kernel to matter."""
    producer = operand.producer() if operand else None
    stored = tensors.weight(producer.inputs[0]) if producer else None
    return stored is None or stored.size >= _SMALLEST_BLOCK


def _reach(
    starts: Iterable[ir.Node], step: Callable[[ir.Node], Iterable[ir.Node]], ops: frozenset[str]
) -> set[ir.Node]:
    """Return `starts`, and the nodes to which `step` leads from them by way of `ops` alone."""
    found = set(starts)
    waiting = list(found)
    while waiting:
        for node in step(waiting.pop()):
            if node.op_type in ops and node not in found:
                found.add(node)
                waiting.append(node)
    return found


def _rescaling(product: ir.Node) -> Iterator[ir.Node]:
    """Yield the nodes that turn an integer product into floats: a cast, the scales, and a bias."""
    for cast in _of_type("Cast", product.successors()):
        yield cast
        for scaled in _of_type("Mul", cast.successors()):
            yield from (scaled, *_of_type("Mul", scaled.predecessors()))
            yield from _of_type("Add", scaled.successors())


def _of_type(op: str, nodes: Iterable[ir.Node]) -> list[ir.Node]:
    return [node for node in nodes if node.op_type == op]
