"""Define the normalisation layers."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from amp.base.arguments import real
from amp.base.formats import Array, widened
from amp.ops.conventions import channel_axis, floats, move_towards, on_tracers, per_channel
from amp.primitives import layers, normalisation, reductions
from amp.tracing.bind import bind, bind_as
from amp.tracing.lowerings.dispatch import array
from amp.tracing.lowerings.shapes import integers


def layer_norm(
    x: Array,
    weight: Array = None,
    bias: Array = None,
    *,
    normalized_shape: int | Sequence[int] | None = None,
    epsilon: float = 1e-5,
) -> Array:
    """Return `(x - mean) / sqrt(variance + epsilon) * weight + bias`, with the biased variance.

    It normalises the trailing axes that `normalized_shape` gives, by default the last.

    >>> layer_norm(np.array([800, -800, 0, 0], np.float16))
    array([ 1.414, -1.414,  0.   ,  0.   ], dtype=float16)
    """
    x = array(x)
    axis = _trailing_axes(x, normalized_shape)
    weight, bias = _fitted(weight, 1.0, "weight", x, axis), _fitted(bias, 0.0, "bias", x, axis)
    epsilon = real("epsilon", epsilon, at_least=0)
    return bind(normalisation.layer_norm, x, weight, bias, axis=axis, epsilon=epsilon)


def rms_norm(
    x: Array,
    weight: Array = None,
    *,
    normalized_shape: int | Sequence[int] | None = None,
    epsilon: float = 1e-6,
) -> Array:
    """Return `x / sqrt(mean(x**2) + epsilon) * weight`, over the same axes as `layer_norm`.

    >>> rms_norm(np.array([300, 400], np.float16))
    array([0.8486, 1.132 ], dtype=float16)
    """
    x = array(x)
    axis = _trailing_axes(x, normalized_shape)
    weight = _fitted(weight, 1.0, "weight", x, axis)
    epsilon = real("epsilon", epsilon, at_least=0)
    return bind(normalisation.rms_norm, x, weight, axis=axis, epsilon=epsilon)


@on_tracers
def batch_norm(
    x: Array,
    running_mean: Array = None,
    running_var: Array = None,
    weight: Array = None,
    bias: Array = None,
    *,
    training: bool = False,
    momentum: float = 0.1,
    epsilon: float = 1e-5,
    data_format: str = "NCHW",
) -> Array:
    """Normalise each channel: by the batch's statistics in training, else by the running ones.

    Training moves the running statistics, if given, towards the batch's by `momentum`, in place,
    as PyTorch does. A channel that overflowed leaves them alone, since its step will be skipped.

    >>> batch_norm(np.array([[1.0], [3.0]]), training=True, epsilon=0)
    array([[-1.],
           [ 1.]])
    """
    axis = channel_axis(data_format, x.ndim)
    x = floats(x)
    rows = np.moveaxis(x, axis, -1)
    given = {
        "running_mean": running_mean,
        "running_var": running_var,
        "weight": weight,
        "bias": bias,
    }
    for name, vector in given.items():
        if vector is not None:
            per_channel(vector, name, rows)
    if (running_mean is None) != (running_var is None) or (running_mean is None and not training):
        raise ValueError("batch_norm needs both running statistics, or training=True and neither")

    epsilon = real("epsilon", epsilon, at_least=0)
    mean, var, wide = running_mean, running_var, widened(x.dtype)
    if training:
        momentum = real("momentum", momentum, at_least=0, at_most=1)
        if (count := math.prod(rows.shape[:-1])) < 2:
            raise ValueError(
                f"training needs more than one value for each channel, but x is {x.shape}"
            )
        over: dict[str, Any] = {"axis": tuple(range(x.ndim - 1)), "keepdims": False}
        mean = bind_as(wide, reductions.mean, rows, **over)
        var = bind_as(wide, reductions.var, rows, ddof=0, **over)
        if running_mean is not None:
            move_towards(running_mean, mean, momentum)
            move_towards(running_var, var * (count / (count - 1)), momentum)
    factor = (1 if weight is None else weight) / np.sqrt(var.astype(wide) + epsilon)
    normalised = bind(layers.batch_norm, rows, mean, factor, 0 if bias is None else bias)
    return np.moveaxis(normalised, -1, axis)


def clip_by_norm(x: Array, max_norm: float) -> Array:
    """Return `x`, scaled down if need be so that its L2 norm is at most `max_norm`.

    >>> clip_by_norm(np.array([300, 400], np.float16), 5)
    array([3., 4.], dtype=float16)
    """
    return bind(layers.clip_by_norm, floats(x), max_norm=real("max_norm", max_norm, above=0))


def _trailing_axes(x: Array, normalized_shape: int | Sequence[int] | None) -> tuple[int, ...]:
    shape = x.shape[-1:] if normalized_shape is None else integers(normalized_shape)
    if not shape or x.shape[-len(shape) :] != shape:
        raise ValueError(f"normalized_shape {shape} is not the end of the shape {x.shape}")
    return tuple(range(x.ndim - len(shape), x.ndim))


def _fitted(parameter: Array, default: float, name: str, x: Array, axis: tuple[int, ...]) -> Array:
    if parameter is None:
        return default
    parameter, shape = array(parameter), x.shape[axis[0] :]
    if np.shape(parameter) not in (shape, (int(np.prod(shape)),)):
        raise ValueError(f"{name} has shape {parameter.shape}, but the normalised shape is {shape}")
    return parameter if parameter.shape == shape else parameter.reshape(shape)
