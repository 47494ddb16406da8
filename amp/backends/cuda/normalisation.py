"""Launch the row kernels of kernels/cuda/normalisation.cuh."""

import functools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from amp.backends.cuda import driver, elementwise, walk
from amp.backends.cuda.launch import C_TYPES, CudaKernel, including
from amp.backends.cuda.rows import RowLayout, row_layout
from amp.base.devices import on_device
from amp.base.formats import FORMATS, Array
from amp.primitives import Primitive
from amp.primitives import normalisation as ops
from amp.primitives.shapes import Shape

# Each op's C++, in which {i} is operand i along the row, and [i] its one value for the row.
FORMULAS = {
    ops.softmax: "softmax(row, {0})",
    ops.softmax_vjp: "softmax_vjp(row, {0}, {1})",
    ops.log_softmax: "log_softmax(row, {0})",
    ops.log_softmax_vjp: "log_softmax_vjp(row, {0}, {1})",
    ops.rms_norm: "norm<false>(row, {0}, {1}, epsilon)",
    ops.rms_norm_vjp: "norm_vjp<false>(row, {0}, {1}, {2}, epsilon)",
    ops.rms_norm_weight_vjp: "norm<false>(row, {1}, {0}, epsilon)",
    ops.layer_norm: "layer_norm(row, {0}, {1}, {2}, epsilon)",
    ops.layer_norm_vjp: "norm_vjp<true>(row, {0}, {1}, {2}, epsilon)",
    ops.layer_norm_weight_vjp: "norm<true>(row, {1}, {0}, epsilon)",
    ops.row_losses: "cross_entropy(row, {0}, "
    "widen(x0[row.index * x0_strides[1] + Index([1]) * x0_strides[0]]), [2])",
    ops.row_losses_vjp: "cross_entropy_vjp(row, widen([0]), {1}, [2], [3])",
}
_PER_ROW = re.compile(r"(?<!\w)\[(\d)\]")


def compute(
    op: Primitive, operands: Sequence[Array], attrs: Mapping[str, Any], dtype: np.dtype | None
) -> Array:
    """Queue a row kernel over a non-empty float array's last axes, or else return None."""
    formula = FORMULAS[op]
    x, per_row = operands[int(formula[formula.index("{") + 1])], _PER_ROW.findall(formula)
    if dtype not in FORMATS or not on_device(x) or x.dtype not in FORMATS or not x.size:
        return None
    axis = attrs.get("axis", (x.ndim - 1,))
    split = x.ndim - len(axis)
    if not axis or axis != tuple(range(split, x.ndim)):
        return None
    arguments: list[Any] = []
    dtypes: list[np.dtype | None] = []
    for i, operand in enumerate(operands):
        is_index = str(i) in per_row and on_device(operand) and operand.dtype.kind in "iu"
        if not (is_index or elementwise.takes(operand)):
            return None
        shape = x.shape[:split] if str(i) in per_row else x.shape
        arguments += _as_matrix(operand, shape, split) if on_device(operand) else [float(operand)]
        dtypes.append(operand.dtype if on_device(operand) else None)

    rows, length = math.prod(x.shape[:split]), math.prod(x.shape[split:])
    out = walk.empty(x.shape[:split] if op is ops.row_losses else x.shape, dtype)
    layout = row_layout(length)
    kernel = kernel_for(op, tuple(dtypes), dtype, layout)
    kernel(layout.blocks(rows), out, rows, length, attrs.get("epsilon", 0), *arguments)
    return out


def _as_matrix(x: Array, shape: Shape, split: int) -> tuple[Array, Shape]:
    """Return `x` or a copy, with its strides within and between the rows of `shape`."""
    strides = walk.strides_of(x, shape)
    parts = (slice(split, None), slice(split))
    sides = [walk.merged(shape[part], strides[part]) for part in parts]
    if any(len(axes) > 1 for axes in sides):
        return _as_matrix(elementwise.copy(driver.cupy.broadcast_to(x, shape)), shape, split)
    return x, tuple(axes[0][1][0] if axes else 0 for axes in sides)


@functools.cache
def kernel_for(
    op: Primitive, dtypes: tuple[np.dtype | None, ...], result: np.dtype, layout: RowLayout
) -> CudaKernel:
    operands = [walk.declared(f"x{i}", dtype, 2) for i, dtype in enumerate(dtypes)]
    formula = _PER_ROW.sub(lambda i: f"value_of(row, {operands[int(i[1])][1]})", FORMULAS[op])
    formula = formula.format(*(f"row_of(row, {tensor})" for _, tensor in operands))
    out = C_TYPES[result]
    if op is ops.row_losses:
        store = f"if (row.leads()) out[row.index] = narrow<{out}>(result);"
    else:
        store = "row.write(out + row.index * length, result);"
    return CudaKernel(
        op.name,
        f"{out}* out, amp::Index rows, amp::Index length, float epsilon, "
        + ", ".join(parameters for parameters, _ in operands),
        f"using namespace amp;\n  const {layout.type} row(rows, length);\n"
        f"  const auto result = {formula};\n  {store}",
        prelude=including("cuda/normalisation.cuh"),
        threads=layout.block,
    )
