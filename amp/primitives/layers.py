"""These small layers need a declaration of their own in order to round once."""

import numpy as np

from amp.base.formats import Array
from amp.primitives import promotion, shapes
from amp.primitives.declaration import Primitive, fused, single_op
from amp.primitives.elementwise import elementwise

prelu = elementwise(
    "prelu",
    lambda x, slope: np.where(x > 0, x, x * slope),
    "x > 0 ? x : x * slope",
    single_op(lambda g, x, slope: np.where(x > 0, g, g * slope)),
    lambda g, x: g * np.minimum(x, 0),
    operands="x slope",
    shape_rule=shapes.selected,
)

batch_norm = elementwise(
    "batch_norm",
    lambda x, mean, factor, bias: (x - mean) * factor + bias,
    "(x - mean) * factor + bias",
    lambda g, factor: g * factor,
    lambda g, factor: g * -factor,
    lambda g, x, mean: g * (x - mean),
    single_op(lambda g: g),
    operands="x mean factor bias",
    promote=promotion.first,
)


def _fake_quantize(x: Array, scale: Array, levels: Array) -> Array:
    divisor = np.where(scale == 0, 1, scale).astype(x.dtype)[()]
    ratio = np.minimum(np.maximum(x / divisor, -1), 1)
    return np.rint(ratio * levels) / levels * scale


def _scale_vjp(g: Array, x: Array, scale: Array, levels: Array) -> Array:
    rounding = (fake_quantize(x, scale, levels) - x) / (scale + (scale == 0))
    return g * np.where(abs(x) > scale, np.sign(x), rounding)


# Its gradient is not its derivative, which is zero: it passes straight through what is not clipped.
fake_quantize: Primitive = elementwise(
    "fake_quantize",
    _fake_quantize,
    "rintf(amp::minimum(amp::maximum(x / (scale == 0 ? 1.0f : scale), -1.0f), 1.0f) * levels)"
    " / levels * scale",
    single_op(lambda g, x, scale: np.where(abs(x) > scale, 0, g)),
    _scale_vjp,
    operands="x scale levels",
    promote=promotion.first,
)


def _clip_by_norm_vjp(g: Array, x: Array, max_norm: float) -> Array:
    norm = np.linalg.norm(x)
    limit = np.maximum(norm, max_norm)
    unit = x / limit
    return (g - unit * ((g * unit).sum() * (norm > max_norm))) * (max_norm / limit)


clip_by_norm = fused(
    "clip_by_norm",
    lambda x, max_norm: x * (max_norm / np.maximum(np.linalg.norm(x), max_norm)),
    vjp=_clip_by_norm_vjp,
)
