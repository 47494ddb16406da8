"""Simulate the recipes below 16 bits: round both operands to float32 values, and multiply those."""

import functools
import math

import numpy as np

from amp.backends.cuda import elementwise, matmul, walk
from amp.backends.cuda.launch import C_TYPES, CudaKernel, ceil_div, including
from amp.base.formats import FLOAT32, FORMATS, INT8, Array
from amp.base.recipes import Rounded, Rounding
from amp.primitives.scaled import maxima_by_operand

_WARP_COLUMNS = 256
_BITS = np.dtype(np.int32)
_GROUPS = "amp::Index rows, amp::Index columns, amp::Index height, amp::Index width"


def round_to(x: Array, rounding: Rounding, given: Array = None) -> Array:
    """Queue the rounding of `x` along its last axis. `given` has the rows' maxima."""
    x = elementwise.as_array(x)
    x = elementwise.contiguous(x if x.dtype in FORMATS else elementwise.cast(x, FLOAT32))
    out = walk.empty(x.shape, FLOAT32)
    if not x.size:
        return out
    rows, columns = math.prod(x.shape[:-1]), math.prod(x.shape[-1:])
    padded = ceil_div(columns, _WARP_COLUMNS) * _WARP_COLUMNS
    groups = (rows, columns, height := rounding.height or 1, width := rounding.block or padded)
    maxima = elementwise.full((1 + ceil_div(rows, height) * ceil_div(columns, width),), 0, _BITS)
    if given is not None:
        given = elementwise.full(x.shape[:-1], given, FLOAT32)
    measure, apply = kernels_for(x.dtype)
    blocks = ceil_div(rows * padded, 8 * measure.threads)
    measure(blocks, maxima, x, *groups)
    apply(blocks, out, x, maxima, given, *groups, rounding.scaling, *rounding.element[1:])
    return out


def product(x: Array, y: Array, *given: Array, rounded: Rounded, out: Array) -> Array:
    """Do `out[...] = x @ y` on rounded operands. A `y` of int8 is rounded already."""
    if (pair := rounded.operands) is None:
        return matmul.product(x, y, out)
    rows, columns = maxima_by_operand(pair, given)
    if y.dtype == INT8 and pair[1].is_given:
        operands = elementwise.cast(y, FLOAT32), columns, pair[1].element.largest
        right = elementwise.compute("x * (a / n)", ("x", "a", "n"), operands, FLOAT32)
    else:
        right = round_to(y.swapaxes(-1, -2), pair[1], columns).swapaxes(-1, -2)
    return matmul.product(round_to(x, pair[0], rows), right, out)


@functools.cache
def kernels_for(source: np.dtype) -> tuple[CudaKernel, CudaKernel]:
    x, prelude = f"const {C_TYPES[source]}* x", including("cuda/recipes.cuh")
    measure = CudaKernel(
        "find_maxima",
        f"int* maxima, {x}, {_GROUPS}",
        "amp::find_maxima(maxima, x, {rows, columns, height, width});",
        prelude=prelude,
    )
    apply = CudaKernel(
        "round_groups",
        f"float* out, {x}, const int* maxima, const float* given, {_GROUPS}, "
        "int scaling, float largest, float smallest_normal, int mantissa",
        "amp::round_groups(out, x, maxima, given, {rows, columns, height, width},\n"
        "                    amp::Scaling(scaling), {largest, smallest_normal, mantissa});",
        prelude=prelude,
    )
    return measure, apply
