"""Simulate integer quantisation."""

import numpy as np

from amp.base.arguments import count, real
from amp.base.devices import is_array
from amp.base.formats import Array, widened
from amp.ops.conventions import floats, move_towards, on_tracers
from amp.primitives import layers
from amp.tracing.bind import bind
from amp.tracing.grad import stop_gradient


@on_tracers
def fake_quantize(
    x: Array,
    scale: Array = None,
    *,
    bits: int = 8,
    axis: int | None = None,
    momentum: float | None = None,
    training: bool = True,
) -> Array:
    """Round `x` to the grid of a signed `bits`-bit integer that spans `[-scale, scale]`.

    There is one scale for the whole array, or with `axis` one for each channel. It defaults to the
    largest magnitude. With `momentum`, training first moves `scale` that far towards the largest
    magnitude, in place; a scale of zero starts at it. The gradient passes straight through,
    except where `x` is clipped. A given `scale` can be learnt, as in LSQ.

    >>> fake_quantize(np.array([-1.0, 0.4, 0.6]), bits=2)
    array([-1.,  0.,  1.])
    """
    if count("bits", bits, at_least=2) > 24:
        raise ValueError(f"bits must be at most 24, which is all that float32 holds, not {bits}")
    x = floats(x)
    rows = x if axis is None else np.moveaxis(x, axis, -1)
    shape = () if axis is None else rows.shape[-1:]
    if scale is not None and np.shape(scale) not in (shape, shape or (1,)):
        raise ValueError(f"scale has shape {np.shape(scale)}, but axis={axis} needs {shape}")
    if momentum is not None and not is_array(scale):
        raise TypeError("momentum needs a scale array to update, such as np.zeros(())")
    if scale is not None and np.any(scale < 0):
        raise ValueError("scale must not be negative")

    if scale is None or (momentum is not None and training):
        largest = abs(stop_gradient(rows)).max(tuple(range(rows.ndim - len(shape))))
        if scale is None:
            scale = largest
        else:
            rate = np.where(scale == 0, 1, real("momentum", momentum, at_least=0, at_most=1))
            move_towards(scale, largest.astype(widened(x.dtype)), rate)
    elif momentum is not None and not np.any(scale):
        raise ValueError("the moving-average scale is still zero; run a batch with training=True")
    result = bind(layers.fake_quantize, rows, scale, 2 ** (bits - 1) - 1)
    return result if axis is None else np.moveaxis(result, -1, axis)
