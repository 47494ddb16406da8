"""Convolution in any number of dimensions, and its two transposes. Each is the others' gradient.

Arrays are (batch, channels, *space), weights are (output channels, input channels of a group,
*kernel), and `to` is the spatial shape of the result.
"""

from amp.base.formats import Array
from amp.primitives import im2col
from amp.primitives.declaration import Primitive, declare, single_op


def _bias_vjp(g: Array) -> Array:
    return g.sum((0, *range(2, g.ndim)))


conv: Primitive = declare(
    "conv",
    im2col.NUMPY.conv,
    operands="x weight bias",
    uncast="bias",
    vjp=(
        single_op(
            lambda g, weight, geometry, shape: conv_transpose(
                g, weight, 0, geometry=geometry, to=shape[2:]
            )
        ),
        single_op(lambda g, x, geometry, shape: conv_weight(x, g, geometry=geometry, to=shape[2:])),
        single_op(_bias_vjp),
    ),
)
conv_transpose: Primitive = declare(
    "conv_transpose",
    im2col.NUMPY.conv_transpose,
    operands="y weight bias",
    uncast="bias",
    vjp=(
        single_op(
            lambda g, weight, geometry, shape: conv(g, weight, 0, geometry=geometry, to=shape[2:])
        ),
        single_op(lambda g, y, geometry, shape: conv_weight(g, y, geometry=geometry, to=shape[2:])),
        single_op(_bias_vjp),
    ),
)
conv_weight: Primitive = declare(
    "conv_weight",
    im2col.NUMPY.conv_weight,
    operands="x y",
    vjp=(
        single_op(
            lambda g, y, geometry, shape: conv_transpose(y, g, 0, geometry=geometry, to=shape[2:])
        ),
        single_op(lambda g, x, geometry, shape: conv(x, g, 0, geometry=geometry, to=shape[2:])),
    ),
)
