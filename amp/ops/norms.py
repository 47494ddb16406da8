"""Normalisation layers."""

from collections.abc import Sequence

import numpy as np

from amp.ir.formats import Array
from amp.primitives import normalisation
from amp.tracing.bind import bind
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
    """`(x - mean) / sqrt(variance + epsilon) * weight + bias`, with the biased variance.

    It normalises the trailing axes that `normalized_shape` gives, by default the last.

    >>> layer_norm(np.array([800, -800, 0, 0], np.float16))
    array([ 1.414, -1.414,  0.   ,  0.   ], dtype=float16)
    """
    x = array(x)
    axis = _trailing_axes(x, normalized_shape)
    weight, bias = _fitted(weight, 1.0, "weight", x, axis), _fitted(bias, 0.0, "bias", x, axis)
    return bind(normalisation.layer_norm, x, weight, bias, axis=axis, epsilon=float(epsilon))


def rms_norm(
    x: Array,
    weight: Array = None,
    *,
    normalized_shape: int | Sequence[int] | None = None,
    epsilon: float = 1e-6,
) -> Array:
    """`x / sqrt(mean(x**2) + epsilon) * weight`, over the same axes as `layer_norm`.

    >>> rms_norm(np.array([300, 400], np.float16))
    array([0.8486, 1.132 ], dtype=float16)
    """
    x = array(x)
    axis = _trailing_axes(x, normalized_shape)
    weight = _fitted(weight, 1.0, "weight", x, axis)
    return bind(normalisation.rms_norm, x, weight, axis=axis, epsilon=float(epsilon))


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
