"""Run the ops that round by a recipe. Each returns None for a case that is the reference's."""

import functools
import math
from collections.abc import Sequence
from ctypes import c_int, c_int64, c_void_p

import numpy as np

from amp.backends.cpu import movement
from amp.backends.cpu.runtime import Library, core, empty, including, is_addressable
from amp.backends.protocol import Attrs, Operands
from amp.base.formats import FLOAT32, FORMATS, INT8, MATMUL_CODES, Array
from amp.base.recipes import Pair, Rounding, Scaling
from amp.primitives.scaled import maxima_by_operand

Words = list[int]

_kernels = Library(
    "scaled",
    including("cpu/scaled.cpp"),
    amp_round_to=(c_int64, c_void_p, c_int, c_void_p, c_void_p),
    amp_scaled_multiply=(c_void_p,),
)


def round_to(operands: Operands, attrs: Attrs, dtype: np.dtype | None) -> Array:
    (x,) = operands
    if not is_addressable(x) or dtype != FLOAT32:
        return None
    result = _rounded(x, attrs["rounding"])
    return result if result.flags.c_contiguous else core.amp_cast(result, FLOAT32, False)


def matmul(operands: Operands, attrs: Attrs, dtype: np.dtype | None) -> Array:
    x, y, *given = operands
    pair: Pair | None = attrs["rounded"].operands
    is_packed = type(y) is np.ndarray and y.dtype == INT8 and pair and pair[1].is_given
    if dtype not in FORMATS or not (is_addressable(x) and (is_packed or is_addressable(y))):
        return None
    if not core.amp_has_matmul() or x.shape[-1] != y.shape[-2] or not y.size:
        return None
    if pair is None:
        return core.amp_matmul(x, y, dtype)
    maxima = maxima_by_operand(pair, [np.asarray(m, FLOAT32) for m in given])
    if y.ndim == 2:
        return _times_matrix(x, y, pair, maxima, dtype)
    if x.ndim == 2:
        turned = _times_matrix(y.mT, x.mT, pair[::-1], maxima[::-1], dtype)
        return core.amp_cast(turned.mT, dtype, False)
    if pair[0].scaling is Scaling.INTEGER:
        return None
    return core.amp_matmul(_rounded(x, pair[0]), _rounded(y.mT, pair[1]).mT, dtype)


def operand_words(pair: Pair, shape: tuple[int, int, int], maxima: Sequence[Words | None]) -> Words:
    """Return the words that make a matmul step of this (m, k, n) a scaled one.

    `maxima` has the address and the stride of each operand's given maxima, or None.
    """
    words = [_kernels.amp_scaled_multiply()]
    for rounding, extent, axis, given in zip(
        pair, (shape[:2], shape[1:]), (-1, -2), maxima, strict=True
    ):
        words += [*_rounding_words(rounding, extent, axis), *([1, *given] if given else [0])]
    return words


def _rounding_words(rounding: Rounding, shape: Sequence[int], axis: int) -> Words:
    _, largest, smallest_normal, mantissa = rounding.element
    element = [int(largest), int(math.log2(smallest_normal)), mantissa]
    return [rounding.scaling, *element, *rounding.group(shape[0], shape[1], axis)]


def _rounded(x: np.ndarray, rounding: Rounding) -> np.ndarray:
    """Round along the last axis. The result has the order in memory that was quickest to write."""
    matrix = _as_matrix(x)
    out = empty(matrix.shape, FLOAT32)
    layout = [*matrix.shape, *_strides(matrix), *_rounding_words(rounding, matrix.shape, -1)]
    words, code = np.array(layout, np.int64), MATMUL_CODES[x.dtype]
    stride = _kernels.amp_round_to(matrix.ctypes.data, code, words.ctypes.data, out.ctypes.data)
    if not stride:
        raise MemoryError
    return (out.reshape(matrix.shape[::-1]).T if stride == 1 else out).reshape(x.shape)


def _times_matrix(
    x: np.ndarray, y: np.ndarray, pair: Pair, maxima: Sequence[Array], dtype: np.dtype
) -> np.ndarray:
    """Run one step of a program, whose slots are the result, the operands and their maxima."""
    out = empty((*x.shape[:-1], y.shape[1]), dtype)
    rows, columns = maxima
    if rows is not None and rows.size > 1:
        rows = np.broadcast_to(rows, x.shape[:-1]).ravel()
    matrices = (_as_matrix(out), _as_matrix(x), y)
    layouts = tuple((a.dtype, a.shape, _strides(a)) for a in matrices)
    given = tuple(None if a is None else sum(_strides(a)) for a in (rows, columns))
    words = _step(layouts, pair, given, _kernels.amp_scaled_multiply())
    core.amp_run_steps(words.ctypes.data, (*matrices, rows, columns))
    return out


@functools.lru_cache(maxsize=1024)
def _step(
    layouts: tuple[tuple[np.dtype, tuple[int, int], tuple[int, ...]], ...],
    pair: Pair,
    given: tuple[int | None, ...],
    _function: int,
) -> np.ndarray:
    """The words hold the kernel's address, which a restart changes, so that is part of the key."""
    (m, k), (_, n) = layouts[1][1], layouts[2][1]
    words = [m * k * n // 8, 1, 1, 2]  # the work, and one step: a matmul of rank 2
    for slot, (dtype, shape, strides) in enumerate(layouts):
        words += [slot, 0, MATMUL_CODES[dtype], *shape, *strides]
    maxima = [None if stride is None else [slot, 0, stride] for slot, stride in enumerate(given, 3)]
    return np.array([*words, False, *operand_words(pair, (m, k, n), maxima), False], np.int64)


def _as_matrix(x: np.ndarray) -> np.ndarray:
    shape = (math.prod(x.shape[:-1]), math.prod(x.shape[-1:]))
    return x if x.ndim == 2 else movement.reshape([x], {"to": shape}, None)


def _strides(x: np.ndarray) -> tuple[int, ...]:
    return tuple(s // x.itemsize * (n > 1) for n, s in zip(x.shape, x.strides, strict=True))
