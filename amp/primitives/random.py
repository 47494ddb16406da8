"""Dropout. Its mask is a function of a key and a position, so it is made again and never saved."""

import math

import numpy as np

from amp.base.formats import Array
from amp.primitives.declaration import Primitive, declare, single_op


def _dropout(x: Array, scale: Array, key: Array, threshold: int) -> Array:
    """Keeps the elements, counted in C order, whose 32-bit draw is at least `threshold`."""
    draws = np.random.Philox(key=int(key)).random_raw(math.ceil(x.size / 2)).view(np.uint32)
    return np.where(draws[: x.size].reshape(x.shape) >= threshold, x * scale, 0)


dropout: Primitive = declare(
    "dropout",
    _dropout,
    operands="x scale",
    vjp=single_op(
        lambda g, scale, indices, threshold: dropout(g, scale, *indices, threshold=threshold)
    ),
)
