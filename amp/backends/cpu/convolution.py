"""Compute the convolutions with the copy, add and matmul kernels."""

from collections.abc import Callable

import numpy as np

from amp.backends.cpu.runtime import core, empty
from amp.backends.protocol import Attrs, Implementation, Operands
from amp.base.formats import FORMATS, Array
from amp.primitives import elementwise, linalg
from amp.primitives.im2col import Convolver


class CompiledConvolver(Convolver):
    def __init__(self, run: Callable[..., Array]) -> None:
        self._run = run

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        return empty(shape, dtype)

    def assign(self, target: np.ndarray, source: Array) -> None:
        if core.amp_assign(target, source) is None:
            with np.errstate(over="ignore"):
                target[...] = source

    def add(self, x: np.ndarray, y: Array, dtype: np.dtype) -> np.ndarray:
        return self._run(elementwise.add, (x, y), {}, dtype)

    def matmul(self, x: np.ndarray, y: np.ndarray, dtype: np.dtype) -> np.ndarray:
        return self._run(linalg.matmul, (x, y), {}, dtype)


def on_formats(convolve: Callable[..., Array]) -> Implementation:
    """Wrap a method of the convolver so that it declines dtypes that the kernels lack."""

    def compute(operands: Operands, attrs: Attrs, dtype: np.dtype | None) -> Array:
        dtypes = {dtype, *(x.dtype for x in operands if hasattr(x, "dtype"))}
        return convolve(*operands, **attrs, dtype=dtype) if dtypes <= FORMATS.keys() else None

    return compute
