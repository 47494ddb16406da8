"""Ops that choose positions. A rounding error can change what they choose."""

import math

import numpy as np

from amp.base.devices import array_module
from amp.primitives.declaration import declare
from amp.primitives.windows import Window, windows


def _top_k(x: np.ndarray, k: int, largest: bool) -> np.ndarray:
    """Along the last axis, in order. The first of a tie wins, and NaN is the largest."""
    if not largest:
        return np.argsort(x, kind="stable")[..., :k].copy()
    return x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable")[..., ::-1][..., :k]


def _pool_argmax(
    x: np.ndarray, along: tuple[Window, ...], sides: tuple[tuple[int, int], ...]
) -> np.ndarray:
    """Where in its plane each window's largest value is. NaN wins, else the first of a tie."""
    plane = array_module(x).arange(math.prod(x.shape[2:]), dtype=np.int32)
    # Repeating the edge pads a window with elements that it holds anyway, in the same order.
    values, positions = (
        windows(np.pad(array, ((0, 0), (0, 0), *sides), "edge"), along=along)
        for array in (x, plane.reshape(1, 1, *x.shape[2:]))
    )
    first, *others = ((..., *offset) for offset in np.ndindex(values.shape[x.ndim :]))
    best = values[first]
    index = np.broadcast_to(positions[first], best.shape).copy()
    for offset in others:
        better = ~(values[offset] <= best) & (best == best)
        index += better * (positions[offset] - index)
        best = np.maximum(best, values[offset])
    return index


pool_argmax = declare("pool_argmax", _pool_argmax, discrete=True)
topk = declare("topk", _top_k, discrete=True)
argmax = declare("argmax", np.argmax, discrete=True)
argmin = declare("argmin", np.argmin, discrete=True)
argsort = declare("argsort", np.argsort, discrete=True)
argpartition = declare("argpartition", np.argpartition, discrete=True)
