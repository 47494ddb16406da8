"""Dropout draws its mask from a key and a position, so the mask is made again and never saved."""

import math

import numpy as np

from amp.base.formats import BOOL, Array
from amp.primitives.declaration import Kind, Primitive, declare, single_op
from amp.primitives.shapes import Result, Shape


def _kept(key: Array, to: Shape, threshold: int) -> Array:
    """Keep the elements, counted in C order, whose 32-bit draw is at least `threshold`."""
    size = math.prod(to)
    draws = np.random.Philox(key=int(key)).random_raw(math.ceil(size / 2)).view(np.uint32)
    return draws[:size].reshape(to) >= threshold


def _dropout(x: Array, scale: Array, key: Array, threshold: int) -> Array:
    return np.where(_kept(key, x.shape, threshold), x * scale, 0)


dropout_mask = Primitive(
    "dropout_mask",
    Kind.OTHER,
    _kept,
    (),
    (),
    discrete=True,
    promote=lambda: BOOL,
    shape_rule=lambda key, to, **_: Result(to),
)
"""The compiler splits this off a dropout, so that the rest fuses with its neighbours."""


dropout: Primitive = declare(
    "dropout",
    _dropout,
    operands="x scale",
    shape_rule=lambda x, scale, key, threshold: Result(x.shape, is_array=True),
    vjp=single_op(
        lambda g, scale, indices, threshold: dropout(g, scale, *indices, threshold=threshold)
    ),
)
