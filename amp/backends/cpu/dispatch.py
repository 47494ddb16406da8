"""Find each op's kernel. Operands are checked in C++, where that costs nanoseconds."""

import dataclasses
import functools
import re
from ctypes import c_void_p

import numpy as np

from amp.backends import reference
from amp.backends.cpu import layers, movement, runtime, scaled
from amp.backends.cpu.generator import loops_source
from amp.backends.cpu.runtime import Library, core
from amp.backends.protocol import Attrs, Implementation, Operands
from amp.base.formats import BOOL, FORMATS, Array
from amp.primitives import (
    Kind,
    Primitive,
    convolution,
    elementwise,
    linalg,
    ordering,
    random,
    reductions,
)
from amp.primitives.im2col import Convolver
from amp.primitives.movement import copy, reshape, scatter_add
from amp.primitives.scaled import packed_matmul, round_to, scaled_matmul

_kernels: dict[Primitive, Implementation] = {}


def run(op: Primitive, operands: Operands, attrs: Attrs, dtype: np.dtype | None) -> Array:
    """Compute `op` and round its result to `dtype`, as `reference.run` does."""
    kernel = _kernels.get(op) or _kernels.setdefault(op, _kernel_for(op))
    result = kernel(operands, attrs, dtype)
    return reference.run(op, operands, attrs, dtype) if result is None else result


def restart() -> None:
    """Have the next op read the environment again, for tests. No kernel may be running."""
    _kernels.clear()
    runtime.restart()


def _kernel_for(op: Primitive) -> Implementation:
    if op in _WRITTEN_BY_HAND:
        return _WRITTEN_BY_HAND[op]
    if op in (convolution.conv, convolution.conv_transpose, convolution.conv_weight):
        return _convolution(op)
    if op is elementwise.power:
        return _power(op)
    if op.scalar is not None and op.kind is Kind.ELEMENTWISE:
        return _elementwise(op)
    if op.scalar is not None and op.kind is Kind.REDUCTION:
        return _reduction(op)
    return lambda operands, attrs, dtype: None


def _loops(op: Primitive) -> int:
    """Return the address of the op's `amp::Loops`."""
    return Library(op.name, loops_source(op), amp_loops=(c_void_p,)).amp_loops()


def _elementwise(op: Primitive) -> Implementation:
    walk, loops, arity = core.amp_elementwise, _loops(op), len(op.operands)
    unless_given = BOOL if op.discrete else None

    def kernel(operands: Operands, attrs: Attrs, dtype: np.dtype | None) -> Array:
        if attrs or len(operands) != arity:
            return None
        return walk(loops, tuple(operands), unless_given if dtype is None else dtype)

    return kernel


def _power(op: Primitive) -> Implementation:
    """Compile a common exponent in, since a vector loop calls `powf` on any branch."""

    @functools.cache
    def variant(exponent: float | None) -> Implementation:
        if exponent is None:
            return _elementwise(op)
        scalar = re.sub(r"\by\b", f"{exponent}f", str(op.scalar))
        # NumPy takes the square root, which differs from the power at -0.0 and -inf.
        return _elementwise(
            dataclasses.replace(op, scalar="sqrtf(x)" if exponent == 0.5 else scalar)
        )

    def kernel(operands: Operands, attrs: Attrs, dtype: np.dtype | None) -> Array:
        y = operands[1]
        is_common = isinstance(y, int | float | np.floating) and y in (-1, 0.5, 1, 2, 3)
        return variant(float(y) if is_common else None)(operands, attrs, dtype)

    return kernel


def _reduction(op: Primitive) -> Implementation:
    walk, loops, averages = core.amp_reduce, _loops(op), op is reductions.mean

    def kernel(operands: Operands, attrs: Attrs, dtype: np.dtype | None) -> Array:
        return walk(loops, operands[0], attrs["axis"], attrs["keepdims"], averages, dtype)

    return kernel


def _cast(operands: Operands, attrs: Attrs, dtype: np.dtype | None) -> Array:
    return core.amp_cast(operands[0], dtype, True)


def _matmul(operands: Operands, attrs: Attrs, dtype: np.dtype | None) -> Array:
    return core.amp_matmul(operands[0], operands[1], dtype)


def _convolution(op: Primitive) -> Implementation:
    """Return the convolver's method for `op`, made to decline dtypes that the kernels lack."""
    convolver = Convolver(
        runtime.empty,
        movement.assign,
        add=lambda x, y, dtype: run(elementwise.add, (x, y), {}, dtype),
        matmul=lambda x, y, dtype: run(linalg.matmul, (x, y), {}, dtype),
        matmul_flattened=core.amp_matmul_flattened if core.amp_has_matmul() else None,
    )
    convolve = getattr(convolver, op.name)

    def kernel(operands: Operands, attrs: Attrs, dtype: np.dtype | None) -> Array:
        dtypes = {dtype, *(x.dtype for x in operands if hasattr(x, "dtype"))}
        return convolve(*operands, **attrs, dtype=dtype) if dtypes <= FORMATS.keys() else None

    return kernel


_WRITTEN_BY_HAND: dict[Primitive, Implementation] = {
    elementwise.cast: _cast,
    linalg.matmul: _matmul,
    scaled_matmul: scaled.matmul,
    packed_matmul: scaled.matmul,
    round_to: scaled.round_to,
    copy: movement.copy,
    reshape: movement.reshape,
    scatter_add: movement.scatter_add,
    random.dropout: layers.dropout,
    random.dropout_mask: layers.dropout_mask,
    ordering.pool_argmax: layers.pool_argmax,
}
