"""Dropout draws its mask from a key and a position, so the mask is made again and never saved."""

import math

import numpy as np

from amp.base.formats import Array
from amp.primitives.declaration import Primitive, declare, single_op
from amp.primitives.shapes import Result


def _dropout(x: Array, scale: Array, key: Array, threshold: int) -> Array:
    """Keep the elements, counted in C order, whose 32-bit draw is at least `threshold`."""
    draws = np.random.Philox(key=int(key)).random_raw(math.ceil(x.size / 2)).view(np.uint32)
    return np.where(draws[: x.size].reshape(x.shape) >= threshold, x * scale, 0)


dropout: Primitive = declare(
    "dropout",
    _dropout,
    operands="x scale",
    shape_rule=lambda x, scale, key, threshold: Result(x.shape, is_array=True),
    vjp=single_op(
        lambda g, scale, indices, threshold: dropout(g, scale, *indices, threshold=threshold)
    ),
)
