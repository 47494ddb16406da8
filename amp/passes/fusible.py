"""Which nodes a generated kernel can compute, and which only look at memory in another way."""

import math

import numpy as np

from amp.base.formats import KERNEL_CODES
from amp.ir.graph import Node, Value
from amp.primitives import Kind, Primitive, movement
from amp.primitives.windows import windows

BOOL = np.dtype(np.bool_)

barrier = Primitive("barrier", Kind.MOVEMENT, lambda x, serial: x, ("x",), ())
"""Its operand, in memory. No pass looks through it, so what follows it is computed afresh."""

_VIEWS = {
    barrier,
    movement.broadcast_to,
    movement.diagonal,
    movement.reshape,
    movement.transpose,
    windows,
}


def is_storable(value: Value) -> bool:
    """Whether kernels, which compute in float32, can read and write it."""
    return value.dtype in KERNEL_CODES and math.prod(value.shape) > 0


def is_view(node: Node) -> bool:
    """A reshape counts, though it has to copy some layouts first."""
    if node.op is movement.getitem:
        return len(node.inputs) == 1 and not any(
            isinstance(item, bool | np.bool_) for item in node.attrs["index"]
        )
    return node.op in _VIEWS


def is_fusible(node: Node) -> bool:
    if node.op.scalar is None or not is_storable(node.output):
        return False
    if node.op.kind is Kind.REDUCTION:
        return is_storable(node.inputs[0])
    return not node.attrs and all(
        is_storable(x) or type(x.constant) in (int, float) for x in node.inputs
    )
