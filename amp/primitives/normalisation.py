"""These fused ops read a whole row: softmax, the norms and cross entropy."""

import numpy as np

from amp.base.formats import Array
from amp.primitives import shapes
from amp.primitives.declaration import Primitive, fused, single_op
from amp.primitives.reductions import Axes, unreduce


def _softmax(x: Array, axis: Axes) -> Array:
    e = np.exp(x - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


def _log_softmax(x: Array, axis: Axes) -> Array:
    shifted = x - x.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def _softmax_shape(x: Array, axis: Axes) -> shapes.Result:
    shapes.extremum(x, axis, keepdims=True)  # it raises for an empty row
    return shapes.broadcast(x)


softmax_vjp = fused(
    "softmax_vjp",
    lambda g, out, axis: out * (g - (g * out).sum(axis, keepdims=True)),
    operands="g out",
)
log_softmax_vjp = fused(
    "log_softmax_vjp",
    lambda g, x, axis: g - softmax(x, axis=axis) * g.sum(axis, keepdims=True),
    operands="g x",
)
softmax: Primitive = fused(
    "softmax",
    _softmax,
    vjp=lambda g, out, axis: softmax_vjp(g, out, axis=axis),
    shape_rule=_softmax_shape,
)
log_softmax = fused(
    "log_softmax",
    _log_softmax,
    vjp=lambda g, x, axis: log_softmax_vjp(g, x, axis=axis),
    shape_rule=_softmax_shape,
)


def _logsumexp(x: Array, axis: Axes, keepdims: bool) -> Array:
    top = x.max(axis, keepdims=True)
    top = np.where(np.isfinite(top), top, 0)
    total = np.log(np.exp(x - top).sum(axis, keepdims=True)) + top
    return total if keepdims else total.squeeze(axis)[()]


def _logsumexp_vjp(g: Array, x: Array, out: Array, axis: Axes) -> Array:
    """A row of -inf shares its gradient equally. A NaN there would spread even from g = 0."""
    x = np.where(unreduce(out, x.shape, axis) == -np.inf, 0, x)
    return unreduce(g, x.shape, axis) * softmax(x, axis=axis)


logsumexp = fused("logsumexp", _logsumexp, vjp=_logsumexp_vjp, shape_rule=shapes.extremum)


def _row_losses(x: Array, targets: Array, counted: Array) -> Array:
    shifted = x - x.max(-1, keepdims=True)
    picked = np.take_along_axis(shifted, targets[..., None], -1)[..., 0]
    return np.where(counted, np.log(np.exp(shifted).sum(-1)) - picked, 0)


def _row_losses_vjp(g: Array, x: Array, targets: Array, counted: Array) -> Array:
    one_hot = targets[..., None] == np.arange(x.shape[-1])
    slopes = softmax(x, axis=(x.ndim - 1,)) - one_hot
    return np.where(counted[..., None], g[..., None] * slopes, 0)


def _loss_shape(x: Array, targets: Array, counted: Array, reduction: str = "none") -> shapes.Result:
    shapes.require_equal(shapes.extremum(x, (x.ndim - 1,), False).shape, targets.shape)
    return (
        shapes.selected(x[..., 0], targets, counted) if reduction == "none" else shapes.Result(())
    )


row_losses = fused("row_losses", _row_losses, shape_rule=_loss_shape)
row_losses_vjp = fused(
    "row_losses_vjp",
    _row_losses_vjp,
    operands="g x",
    shape_rule=lambda g, x, *_: shapes.Result(x.shape),
)


def _cross_entropy(x: Array, targets: Array, counted: Array, reduction: str) -> Array:
    losses = row_losses(x, targets, counted)
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else losses.sum() / np.maximum(counted.sum(), 1)


def _cross_entropy_vjp(g: Array, x: Array, indices: tuple[Array, Array], reduction: str) -> Array:
    targets, counted = indices
    if reduction == "mean":
        g = g / np.maximum(counted.sum(), 1)
    return row_losses_vjp(g, x, targets, counted)


cross_entropy = fused(
    "cross_entropy", _cross_entropy, vjp=_cross_entropy_vjp, shape_rule=_loss_shape
)


def _unit_rms(x: Array, axis: Axes, epsilon: float) -> tuple[Array, Array]:
    """Return `x` scaled to a root mean square of 1, and the factor that scaled it."""
    factor = 1 / np.sqrt(np.square(x).mean(axis, keepdims=True) + epsilon)
    return x * factor, factor


def _unit_rms_vjp(g: Array, x: Array, axis: Axes, epsilon: float) -> Array:
    unit, factor = _unit_rms(x, axis, epsilon)
    return (g - unit * (g * unit).mean(axis, keepdims=True)) * factor


def _centred(x: Array, axis: Axes) -> Array:
    return x - x.mean(axis, keepdims=True)


def _rms_norm_vjp(g: Array, x: Array, weight: Array, axis: Axes, epsilon: float) -> Array:
    return _unit_rms_vjp(g * weight, x, axis, epsilon)


def _rms_norm_weight_vjp(g: Array, x: Array, axis: Axes, epsilon: float) -> Array:
    return g * _unit_rms(x, axis, epsilon)[0]


def _layer_norm_vjp(g: Array, x: Array, weight: Array, axis: Axes, epsilon: float) -> Array:
    return _centred(_unit_rms_vjp(g * weight, _centred(x, axis), axis, epsilon), axis)


def _layer_norm_weight_vjp(g: Array, x: Array, axis: Axes, epsilon: float) -> Array:
    return g * _unit_rms(_centred(x, axis), axis, epsilon)[0]


rms_norm_vjp = fused("rms_norm_vjp", _rms_norm_vjp, operands="g x weight")
rms_norm_weight_vjp = fused("rms_norm_weight_vjp", _rms_norm_weight_vjp, operands="g x")
layer_norm_vjp = fused("layer_norm_vjp", _layer_norm_vjp, operands="g x weight")
layer_norm_weight_vjp = fused("layer_norm_weight_vjp", _layer_norm_weight_vjp, operands="g x")

rms_norm = fused(
    "rms_norm",
    lambda x, weight, axis, epsilon: _unit_rms(x, axis, epsilon)[0] * weight,
    operands="x weight",
    vjp=(
        lambda g, x, weight, axis, epsilon: rms_norm_vjp(g, x, weight, axis=axis, epsilon=epsilon),
        lambda g, x, axis, epsilon: rms_norm_weight_vjp(g, x, axis=axis, epsilon=epsilon),
    ),
)
layer_norm = fused(
    "layer_norm",
    lambda x, weight, bias, axis, epsilon: (
        _unit_rms(_centred(x, axis), axis, epsilon)[0] * weight + bias
    ),
    operands="x weight bias",
    vjp=(
        lambda g, x, weight, axis, epsilon: layer_norm_vjp(
            g, x, weight, axis=axis, epsilon=epsilon
        ),
        lambda g, x, axis, epsilon: layer_norm_weight_vjp(g, x, axis=axis, epsilon=epsilon),
        single_op(lambda g: g),
    ),
)
