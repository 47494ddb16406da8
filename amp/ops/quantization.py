"""Simulate quantisation: to a grid of integers, or by a recipe below 16 bits."""

from typing import Any

import numpy as np

from amp.base.arguments import count, real
from amp.base.devices import is_array
from amp.base.formats import FLOAT32, Array, widened
from amp.base.recipes import ROUNDINGS, recipe_name
from amp.ops.conventions import floats, move_towards, on_tracers
from amp.primitives import checks, layers, scaled
from amp.tracing.bind import bind, bind_as
from amp.tracing.escapes import is_unknown
from amp.tracing.grad import stop_gradient
from amp.tracing.tracer import Tracer, term_of


@on_tracers
def round_to(x: Array, recipe: str) -> Array:
    """Return the float32 values that `recipe` would hold for `x`, in groups along the last axis.

    An inf or a NaN makes its whole group NaN. The gradient is 1. [Below 16 bits](recipes.md)
    defines the recipes.

    >>> round_to(np.array([6.0, 2.4, -0.3]), "mxfp4")
    array([ 6. ,  2. , -0.5], dtype=float32)
    """
    return bind_as(FLOAT32, scaled.round_to, floats(x), rounding=ROUNDINGS[recipe_name(recipe)])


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
    except where `x` is clipped. A given `scale` can be learnt, as in LSQ. Under
    `autocast(matmul="int8")` a matmul of the result runs on integers, and keeps this grid.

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
    if scale is not None:
        rows = _unless(np.any(scale < 0), "scale must not be negative", rows)

    if scale is None or (momentum is not None and training):
        largest = abs(stop_gradient(rows)).max(tuple(range(rows.ndim - len(shape))))
        if scale is None:
            scale = largest
        else:
            rate = np.where(scale == 0, 1, real("momentum", momentum, at_least=0, at_most=1))
            move_towards(scale, largest.astype(widened(x.dtype)), rate)
    elif momentum is not None:
        problem = "the moving-average scale is still zero; run a batch with training=True"
        rows = _unless(~np.any(scale), problem, rows)
    result = bind(layers.fake_quantize, rows, scale, 2 ** (bits - 1) - 1)
    return result if axis is None else np.moveaxis(result, -1, axis)


def _unless(failed: Array, problem: str, x: Array) -> Array:
    """Return `x`, or raise if a check of the scale has failed. Compiled code checks at each run."""
    if type(failed) is Tracer and is_unknown(failed):
        attrs: dict[str, Any] = {"problem": problem, "remedy": "", "fatal": True}
        return bind_as(term_of(x).dtype, checks.checked, x, failed, **attrs)
    if failed:
        raise ValueError(problem)
    return x
