"""These tests say which nodes a generated kernel can compute, and which are only views."""

import math

import numpy as np

from amp.base.formats import KERNEL_CODES
from amp.ir.graph import Node, Value
from amp.primitives import Kind, Primitive, movement
from amp.primitives.windows import windows

barrier = Primitive("barrier", Kind.MOVEMENT, lambda x, serial: x, ("x",), ())
"""This op returns its operand from memory. No pass merges or fuses the ops on its two sides."""

LONGEST_ROW = 1 << 16

_VIEWS = {
    barrier,
    movement.broadcast_to,
    movement.diagonal,
    movement.reshape,
    movement.transpose,
    windows,
}


def is_storable(value: Value) -> bool:
    """Return whether kernels, which compute in float32, can read and write the value."""
    return value.dtype in KERNEL_CODES and math.prod(value.shape) > 0


def fits_in_rows(rows: int, columns: int) -> bool:
    """Return whether one thread or block should take each row, keeping its values in cache.

    Rows as long as a large vocabulary qualify only if there are enough of them to share out.
    """
    return columns <= LONGEST_ROW or (columns <= 8 * LONGEST_ROW and rows >= 16)


def is_view(node: Node) -> bool:
    """Return whether the node only changes strides. A reshape counts, though it may copy."""
    if node.op is movement.getitem:
        return len(node.inputs) == 1 and not any(
            isinstance(item, bool | np.bool_) for item in node.attrs["index"]
        )
    return node.op in _VIEWS


def is_fusible(node: Node) -> bool:
    """Return whether the node is an elementwise op or a reduction that a kernel can compute."""
    if node.op.scalar is None or not is_storable(node.output):
        return False
    if node.op.kind is Kind.REDUCTION:
        return is_storable(node.inputs[0])
    return not node.attrs and all(
        is_storable(x) or type(x.constant) in (int, float) for x in node.inputs
    )
