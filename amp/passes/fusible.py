"""These tests say which nodes a generated kernel can compute, and which are only views."""

import math
from collections.abc import Mapping

import numpy as np

from amp.base.formats import FLOAT32, FORMATS, KERNEL_CODES
from amp.ir.graph import Node, Value
from amp.primitives import Kind, Primitive, movement
from amp.primitives.windows import windows

barrier = Primitive("barrier", Kind.MOVEMENT, lambda x, serial: x, ("x",), ())
"""This op returns its operand from memory. No pass merges or fuses the ops on its two sides."""

LONGEST_ROW = 1 << 16
LONG_LOOP = 8
"""From this many updates of one array on, saving its copies matters more than fusing."""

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


def is_float_array(value: Value) -> bool:
    return value.dtype in FORMATS and is_storable(value)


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


def is_computed(x: Value, makers: Mapping[Value, Node]) -> bool:
    """Return whether all of `x` is computed anyway. An argument is better indexed than read."""
    while (maker := makers.get(x)) and (is_view(maker) or maker.op is movement.setitem):
        x = maker.inputs[0]
    return maker is not None


def adds_rows(node: Node) -> bool:
    """Return whether a `scatter_add` or an `index_add` adds whole rows to a float32 array."""
    out, index = node.output, node.attrs["index"]
    if len(index) != 1 or index[0] is not movement.OPERAND or out.dtype != FLOAT32:
        return False
    *values, rows = node.inputs
    are_floats = all(is_float_array(x) and x.shape for x in values)
    are_indices = rows.dtype.kind in "iu" and rows.shape != ()
    return are_floats and are_indices and values[-1].shape == rows.shape + out.shape[1:]


def is_fusible(node: Node) -> bool:
    """Return whether the node is an elementwise op or a reduction that a kernel can compute."""
    if node.op.scalar is None or not is_storable(node.output):
        return False
    if node.op.kind is Kind.REDUCTION:
        return is_storable(node.inputs[0])
    return not node.attrs and all(
        is_storable(x) or type(x.constant) in (int, float) for x in node.inputs
    )
