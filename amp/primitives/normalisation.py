"""Softmax, the norms and cross entropy: ops that look at a whole row."""

import numpy as np

from amp.ir.formats import Array
from amp.primitives.declaration import composite, single_op
from amp.primitives.reductions import Axes, unreduce


def _softmax(x: Array, axis: Axes) -> Array:
    e = np.exp(x - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


def _log_softmax(x: Array, axis: Axes) -> Array:
    shifted = x - x.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


softmax = composite(
    "softmax",
    _softmax,
    vjp=lambda g, out, axis: out * (g - (g * out).sum(axis, keepdims=True)),
)
log_softmax = composite(
    "log_softmax",
    _log_softmax,
    vjp=lambda g, x, axis: g - softmax(x, axis=axis) * g.sum(axis, keepdims=True),
)


def _logsumexp(x: Array, axis: Axes, keepdims: bool) -> Array:
    top = x.max(axis, keepdims=True)
    top = np.where(np.isfinite(top), top, 0)
    total = np.log(np.exp(x - top).sum(axis, keepdims=True)) + top
    return total if keepdims else total.squeeze(axis)[()]


logsumexp = composite(
    "logsumexp",
    _logsumexp,
    vjp=lambda g, x, axis: unreduce(g, x.shape, axis) * softmax(x, axis=axis),
)


def _cross_entropy(x: Array, targets: Array, counted: Array, reduction: str) -> Array:
    shifted = x - x.max(-1, keepdims=True)
    picked = np.take_along_axis(shifted, targets[..., None], -1)[..., 0]
    losses = np.where(counted, np.log(np.exp(shifted).sum(-1)) - picked, 0)
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else losses.sum() / np.maximum(counted.sum(), 1)


def _cross_entropy_vjp(g: Array, x: Array, indices: tuple[Array, Array], reduction: str) -> Array:
    targets, counted = indices
    if reduction == "mean":
        g = g / np.maximum(counted.sum(), 1)
    one_hot = targets[..., None] == np.arange(x.shape[-1])
    slopes = softmax(x, axis=(x.ndim - 1,)) - one_hot
    return np.where(counted[..., None], g[..., None] * slopes, 0)


cross_entropy = composite("cross_entropy", _cross_entropy, vjp=_cross_entropy_vjp)


def _unit_rms(x: Array, axis: Axes, epsilon: float) -> tuple[Array, Array]:
    """`x` scaled to a root mean square of 1, and the factor that did it."""
    factor = 1 / np.sqrt(np.square(x).mean(axis, keepdims=True) + epsilon)
    return x * factor, factor


def _unit_rms_vjp(g: Array, x: Array, axis: Axes, epsilon: float) -> Array:
    unit, factor = _unit_rms(x, axis, epsilon)
    return (g - unit * (g * unit).mean(axis, keepdims=True)) * factor


def _centred(x: Array, axis: Axes) -> Array:
    return x - x.mean(axis, keepdims=True)


rms_norm = composite(
    "rms_norm",
    lambda x, weight, axis, epsilon: _unit_rms(x, axis, epsilon)[0] * weight,
    operands="x weight",
    vjp=(
        lambda g, x, weight, axis, epsilon: _unit_rms_vjp(g * weight, x, axis, epsilon),
        lambda g, x, axis, epsilon: g * _unit_rms(x, axis, epsilon)[0],
    ),
)
layer_norm = composite(
    "layer_norm",
    lambda x, weight, bias, axis, epsilon: (
        _unit_rms(_centred(x, axis), axis, epsilon)[0] * weight + bias
    ),
    operands="x weight bias",
    vjp=(
        lambda g, x, weight, axis, epsilon: _centred(
            _unit_rms_vjp(g * weight, _centred(x, axis), axis, epsilon), axis
        ),
        lambda g, x, axis, epsilon: g * _unit_rms(_centred(x, axis), axis, epsilon)[0],
        single_op(lambda g: g),
    ),
)
