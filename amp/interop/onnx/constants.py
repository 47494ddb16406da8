"""Find the constants that each node reads, for the precision rule to judge."""

import functools
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from amp.base.formats import FLOAT32
from amp.interop.onnx import tensors
from amp.interop.onnx.plan import is_cast
from amp.interop.onnx.schemas import Ties
from amp.policy.lists import group
from amp.policy.rule import constant_hazard

MOVES = group("onnx", "follow", "moves_values")
_LOOKUPS = frozenset({"Gather", "GatherElements", "GatherND"})
_WITH_BIAS = frozenset({"Conv", "ConvTranspose", "Gemm"})
_RULED_AS = {"ScatterElements": "Where", "ScatterND": "Where", "Sum": "Add"}
"""The ops that use a constant as another op does, which the rule knows by name."""


class Constants:
    """Knows the values that hold only stored numbers, also after they are moved or cast."""

    def __init__(self, ties: Mapping[ir.Node, Ties]) -> None:
        self._ties = ties
        self.keep_wide = functools.cache(self._keep_wide)

    def __contains__(self, value: ir.Value | None) -> bool:
        return value in self._elements

    def _keep_wide(self, node: ir.Node, low: ir.DataType) -> bool:
        """Return whether rounding one of the node's constants to `low` would change its meaning."""
        op, constants = node.op_type, []
        for position in self._ties[node].inputs:
            if (elements := self._elements.get(node.inputs[position])) is not None:
                # A bias that is too small to matter is no reason to widen a whole product.
                is_bias = position == 2 and op in _WITH_BIAS
                constants.append(np.append(elements, 1) if is_bias else elements)
        if op == "Gemm":  # The CUDA kernel rounds its two factors to the operands' type.
            constants += (np.array(node.attributes.get_float(x, 1.0)) for x in ("alpha", "beta"))
        return any(constant_hazard(_RULED_AS.get(op, op), x, low.numpy()) for x in constants)

    @functools.cached_property
    def _elements(self) -> dict[ir.Value | None, np.ndarray]:
        """The numbers that each constant value may hold, as `_representatives` gives them."""
        known: dict[ir.Value | None, np.ndarray] = {}
        for node, tied in self._ties.items():
            positions = range(len(node.inputs)) if is_cast(node) else tied.inputs
            operands = [x for i in positions if (x := node.inputs[i]) is not None]
            for x in operands:
                if x not in known and x.dtype == tied.dtype and (weight := tensors.weight(x)):
                    known[x] = _representatives(weight)
            copies = is_cast(node) or (node.op_type in MOVES and not is_lookup(node))
            if node.op_type == "ConstantOfShape":
                fill = node.attributes.get_tensor("value")
                known[node.outputs[0]] = _representatives(fill) if fill else np.zeros(1, FLOAT32)
            elif is_cast(node) and operands[0].dtype == ir.DataType.BOOL:
                known[node.outputs[0]] = np.array([0, 1], FLOAT32)
            elif copies and operands and all(x in known for x in operands):
                together = np.unique(np.concatenate([known[x] for x in operands]))
                known |= dict.fromkeys((node.outputs[i] for i in tied.outputs), together)
        return known


def is_lookup(node: ir.Node) -> bool:
    table = node.op_type in _LOOKUPS and tensors.weight(node.inputs[0])
    return bool(table and len(table.shape) >= 2)


def _representatives(tensor: ir.TensorProtocol) -> np.ndarray:
    """Return the elements of a small tensor, and the finite extremes of a large one."""
    if tensor.size <= tensors.SMALL:
        return tensors.read(tensor).ravel()
    extremes = []
    for piece in tensors.pieces(tensor):
        piece = np.asarray(piece, FLOAT32)
        if not np.isfinite(ends := [piece.min(), piece.max()]).all():
            finite = piece[np.isfinite(piece)]
            ends = [finite.min(), finite.max()] if finite.size else []
        extremes += ends
    return np.array(extremes, FLOAT32)
