"""The convolutions, as unfold and GEMM on the device."""

from collections.abc import Callable

import numpy as np

from amp.backends.cuda import elementwise, walk
from amp.base.formats import Array
from amp.primitives import Primitive
from amp.primitives.elementwise import add
from amp.primitives.im2col import Convolver


class DeviceConvolver(Convolver):
    tile_factor = 64  # launches cost more than scratch memory does

    def __init__(self, run: Callable[..., Array], product: Primitive) -> None:
        self._run, self._product = run, product

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> Array:
        return walk.empty(shape, dtype)

    def assign(self, target: Array, source: Array) -> None:
        elementwise.assign(target, source)

    def add(self, x: Array, y: Array, dtype: np.dtype) -> Array:
        return self._run(add, (x, y), {}, dtype)

    def matmul(self, x: Array, y: Array, dtype: np.dtype) -> Array:
        return self._run(self._product, (x, y), {}, dtype)
