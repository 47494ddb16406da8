"""These ops are convolution in any number of dimensions, and its two transposes.

The gradients of each are made of the other two.

Arrays are (batch, channels, *space), weights are (output channels, input channels of a group,
*kernel), and `to` is the spatial shape of the result.
"""

from amp.base.formats import Array
from amp.primitives import im2col
from amp.primitives.declaration import Primitive, declare, single_op
from amp.primitives.im2col import Geometry
from amp.primitives.shapes import Result, Shape, require_equal


def channels_last(rank: int) -> Shape:
    """Return the memory order of the results of `conv` and `conv_transpose`."""
    return (0, *range(2, rank), 1)


def _conv_shape(x: Array, weight: Array, bias: Array, geometry: Geometry, to: Shape) -> Result:
    require_equal(x.shape[1], weight.shape[1] * geometry.groups)
    return Result((len(x), len(weight), *to), channels_last(x.ndim))


def _transpose_shape(y: Array, weight: Array, bias: Array, geometry: Geometry, to: Shape) -> Result:
    require_equal(y.shape[1], len(weight))
    return Result((len(y), weight.shape[1] * geometry.groups, *to), channels_last(y.ndim))


def _weight_shape(x: Array, y: Array, geometry: Geometry, to: Shape) -> Result:
    return Result((y.shape[1], x.shape[1] // geometry.groups, *to))


def _to_input(y: Array, weight: Array, geometry: Geometry, shape: Shape) -> Array:
    return conv_transpose(y, weight, 0, geometry=geometry, to=shape[2:])


def _to_output(x: Array, weight: Array, geometry: Geometry, shape: Shape) -> Array:
    return conv(x, weight, 0, geometry=geometry, to=shape[2:])


_bias_vjp = single_op(lambda g: g.sum((0, *range(2, g.ndim))))

conv: Primitive = declare(
    "conv",
    im2col.NUMPY.conv,
    operands="x weight bias",
    shape_rule=_conv_shape,
    uncast="bias",
    vjp=(
        single_op(_to_input),
        single_op(lambda g, x, geometry, shape: conv_weight(x, g, geometry=geometry, to=shape[2:])),
        _bias_vjp,
    ),
)
conv_transpose: Primitive = declare(
    "conv_transpose",
    im2col.NUMPY.conv_transpose,
    operands="y weight bias",
    shape_rule=_transpose_shape,
    uncast="bias",
    vjp=(
        single_op(_to_output),
        single_op(lambda g, y, geometry, shape: conv_weight(g, y, geometry=geometry, to=shape[2:])),
        _bias_vjp,
    ),
)
conv_weight: Primitive = declare(
    "conv_weight",
    im2col.NUMPY.conv_weight,
    operands="x y",
    shape_rule=_weight_shape,
    vjp=(
        single_op(lambda g, y, geometry, shape: _to_input(y, g, geometry, shape)),
        single_op(lambda g, x, geometry, shape: _to_output(x, g, geometry, shape)),
    ),
)
