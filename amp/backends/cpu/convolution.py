"""The convolutions, on the copy, add and matmul kernels."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from amp.backends.cpu.runtime import core, empty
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

    def kernel(self, name: str) -> Callable[..., Array]:
        def compute(operands: Sequence[Array], attrs: Mapping[str, Any], dtype: Any) -> Array:
            dtypes = {dtype, *(x.dtype for x in operands if hasattr(x, "dtype"))}
            if dtypes <= FORMATS.keys():
                return getattr(self, name)(*operands, **attrs, dtype=dtype)
            return None

        return compute
