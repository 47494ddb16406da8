"""Reductions. Each takes `axis`, a sorted tuple of non-negative axes, and `keepdims`."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from amp.ir.formats import Array
from amp.primitives.declaration import Kind, Primitive, declare, single_op

Axes = tuple[int, ...]


def reduction(name: str, reference: Callable[..., Array], **fields: Any) -> Primitive:
    return declare(name, reference, kind=Kind.REDUCTION, **fields)


def unreduce(reduced: Array, shape: tuple[int, ...], axis: Axes) -> Array:
    """Give a reduction's result back the axes that it lost, with length 1."""
    return reduced.reshape([1 if i in axis else n for i, n in enumerate(shape)])


def _sum_vjp(g: Array, shape: tuple[int, ...], axis: Axes) -> Array:
    return np.broadcast_to(unreduce(g, shape, axis), shape)


def _mean_vjp(g: Array, shape: tuple[int, ...], axis: Axes) -> Array:
    return _sum_vjp(g / math.prod(shape[i] for i in axis), shape, axis)


def _extremum_vjp(g: Array, x: Array, out: Array, axis: Axes) -> Array:
    """Ties share the gradient equally. A NaN extremum equals nothing, and spreads as 0 * inf."""
    chosen = x == unreduce(out, x.shape, axis)
    ties = chosen.astype(g.dtype).sum(axis, keepdims=True)
    return chosen * (unreduce(g, x.shape, axis) / ties)


sum_ = reduction("sum", np.sum, scalar="acc + x", identity="0.0f", vjp=single_op(_sum_vjp))
# A kernel divides this fold by the count before it rounds.
mean = reduction("mean", np.mean, scalar="acc + x", identity="0.0f", vjp=single_op(_mean_vjp))
max_ = reduction(
    "max", np.max, scalar="amp::maximum(acc, x)", identity="-INFINITY", vjp=_extremum_vjp
)
min_ = reduction(
    "min", np.min, scalar="amp::minimum(acc, x)", identity="INFINITY", vjp=_extremum_vjp
)
