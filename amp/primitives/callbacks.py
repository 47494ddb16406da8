"""These ops call a Python function from a compiled program.

The compiler's passes take nodes with one result. So the call gives the bytes of all the function's
results, and each is then unpacked.
"""

import math
from typing import Any

import numpy as np

from amp.base.formats import Array
from amp.primitives.declaration import Kind, Primitive
from amp.primitives.shapes import Result, Shape

BYTE = np.dtype(np.uint8)

callback = Primitive(
    "callback",
    Kind.OTHER,
    lambda *operands, function, size: function(operands),
    (),
    (None,),
    shape_rule=lambda *operands, function, size: Result((size,)),
    promote=lambda *operands: BYTE,
    variadic=True,
)


def _unpack(x: Array, start: int, to: Shape, held: np.dtype) -> Array:
    return x[start : start + math.prod(to) * held.itemsize].copy().view(held).reshape(to)[()]


def _unpacked_shape(x: Array, to: Shape, held: np.dtype, **_: Any) -> Result:
    return Result(to, dtype=held)


unpack = Primitive("unpack", Kind.OTHER, _unpack, ("x",), (), shape_rule=_unpacked_shape)
