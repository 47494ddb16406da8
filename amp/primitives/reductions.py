"""These ops reduce. Each takes `axis`, a sorted tuple of non-negative axes, and `keepdims`."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from amp.base.formats import BOOL, Array
from amp.primitives.declaration import GradientRule, Kind, Primitive, declare, fused, single_op
from amp.primitives.promotion import accumulated, inexact
from amp.primitives.scans import shifted
from amp.primitives.shapes import extremum, reduced

Axes = tuple[int, ...]


def reduction(
    name: str,
    reference: Callable[..., Array],
    scalar: str,
    identity: str,
    vjp: GradientRule,
    **fields: Any,
) -> Primitive:
    """Declare a reduction whose kernels fold with `scalar`, starting from `identity`."""
    fields = {"scalar": scalar, "identity": identity, "shape_rule": reduced, **fields}
    return declare(name, reference, kind=Kind.REDUCTION, vjp=vjp, **fields)


def unreduce(x: Array, shape: tuple[int, ...], axis: Axes) -> Array:
    """Give a reduction's result back the axes that it lost, with length 1."""
    return x.reshape([1 if i in axis else n for i, n in enumerate(shape)])


def _sum_vjp(g: Array, shape: tuple[int, ...], axis: Axes) -> Array:
    return np.broadcast_to(unreduce(g, shape, axis), shape)


def _mean_vjp(g: Array, shape: tuple[int, ...], axis: Axes) -> Array:
    return _sum_vjp(g / math.prod(shape[i] for i in axis), shape, axis)


def _tie_vjp(g: Array, x: Array, out: Array, axis: Axes) -> Array:
    """Ties share the gradient equally. A NaN extremum equals nothing, and spreads as 0 * inf."""
    chosen = x == unreduce(out, x.shape, axis)
    ties = chosen.astype(g.dtype).sum(axis, keepdims=True)
    return chosen * (unreduce(g, x.shape, axis) / ties)


sum_ = reduction("sum", np.sum, "acc + x", "0.0f", single_op(_sum_vjp), promote=accumulated)
# A kernel divides this fold by the count before it rounds.
mean = reduction("mean", np.mean, "acc + x", "0.0f", single_op(_mean_vjp), promote=inexact)
max_ = reduction("max", np.max, "amp::maximum(acc, x)", "-INFINITY", _tie_vjp, shape_rule=extremum)
min_ = reduction("min", np.min, "amp::minimum(acc, x)", "INFINITY", _tie_vjp, shape_rule=extremum)


def _var(x: Array, axis: Axes, keepdims: bool, ddof: float) -> Array:
    centred = x - x.mean(axis, keepdims=True)
    return np.square(centred).sum(axis, keepdims=keepdims) / _degrees(x.shape, axis, ddof)


def _var_vjp(g: Array, x: Array, axis: Axes, ddof: float) -> Array:
    centred = x - x.mean(axis, keepdims=True)
    return centred * (2 * unreduce(g, x.shape, axis) / _degrees(x.shape, axis, ddof))


def _std_vjp(g: Array, x: Array, axis: Axes, ddof: float) -> Array:
    """Where all the values are equal the gradient is taken to be zero, as in PyTorch."""
    variance = var(x, axis=axis, keepdims=True, ddof=ddof)
    scaled = unreduce(g, x.shape, axis) / (2 * np.sqrt(variance + (variance == 0)))
    return _var_vjp(scaled, x, axis, ddof)


def _degrees(shape: tuple[int, ...], axis: Axes, ddof: float) -> float:
    return max(math.prod(shape[i] for i in axis) - ddof, 0)


var = fused("var", _var, vjp=_var_vjp, shape_rule=reduced)
std = fused("std", lambda x, **attrs: np.sqrt(_var(x, **attrs)), vjp=_std_vjp, shape_rule=reduced)


def _norm_vjp(g: Array, x: Array, axis: Axes) -> Array:
    """At the origin the gradient is taken to be zero, as in PyTorch."""
    squares = np.square(x).sum(axis, keepdims=True)
    return x * (unreduce(g, x.shape, axis) / np.sqrt(squares + (squares == 0)))


norm = fused(
    "norm",
    lambda x, axis, keepdims: np.sqrt(np.square(x).sum(axis, keepdims=keepdims)),
    vjp=_norm_vjp,
    shape_rule=reduced,
)


def product_of_others(rows: Array) -> Array:
    """Multiply the factors before each element by those after it. Dividing would fail at zero."""
    before = shifted(rows.cumprod(-1), rows.ndim - 1, 1)
    return before * shifted(rows[..., ::-1].cumprod(-1), rows.ndim - 1, 1)[..., ::-1]


def _prod_vjp(g: Array, x: Array, axis: Axes) -> Array:
    last = range(x.ndim - len(axis), x.ndim)
    moved = np.moveaxis(x, axis, last)
    rows = moved.reshape(*moved.shape[: last.start], math.prod(moved.shape[last.start :]))
    others = product_of_others(rows).reshape(moved.shape)
    return unreduce(g, x.shape, axis) * np.moveaxis(others, last, axis)


prod = declare("prod", np.prod, vjp=_prod_vjp, shape_rule=reduced, promote=accumulated)
any_ = declare("any", np.any, discrete=True, shape_rule=reduced, promote=lambda x: BOOL)
all_ = declare("all", np.all, discrete=True, shape_rule=reduced, promote=lambda x: BOOL)
