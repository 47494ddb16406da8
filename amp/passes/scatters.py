"""Spell the scatters that need no index as views and elementwise ops, which a kernel can fuse.

    d = scatter_add(g: [4,1], index=[..., None])    ->    d = reshape(g, [4])
    y = setitem(s, -inf, mask, index=[..., array])        y = where(mask, -inf, s)

The first is the gradient of `x.max(-1)[..., None]`, and the second is `s[..., mask] = -inf`. As
calls, both would cut a softmax in two, and its scores would have to be stored.
"""

import math

import numpy as np

from amp.base.formats import BOOL
from amp.ir.graph import Graph, Node, Value
from amp.passes.fusible import is_computed, is_float_array, is_storable
from amp.passes.patterns import Pattern, Rules, apply_rules
from amp.passes.rewriting import Rewriter
from amp.primitives.elementwise import where
from amp.primitives.movement import OPERAND, Index, reshape, scatter_add, setitem

_LEAST_SHARE = 1 / 8
"""Constant indices become a mask if they cover this much of it. Fewer are cheaper to visit."""


def fuse_scatters(graph: Graph) -> Graph:
    return apply_rules(graph, _RULES)


def _as_reshape(new: Rewriter, node: Node, g: Value) -> Value | None:
    out = node.output
    is_in_order = len(node.inputs) == 1 and not any(
        type(item) is slice and (item.step or 1) < 0 for item in node.attrs["index"]
    )
    if not is_in_order or g.dtype != out.dtype or math.prod(g.shape) != math.prod(out.shape):
        return None
    return new.emit(node, reshape, g, to=out.shape)


def _as_where(new: Rewriter, node: Node, x: Value, y: Value) -> Value | None:
    indices = node.inputs[2:]
    rank = sum(len(i.shape) if i.dtype == BOOL else 1 for i in indices)
    if not is_computed(x, new.makers) or not _takes_last_axes(node.attrs["index"], rank, x):
        return None
    is_mask = len(indices) == 1 and indices[0].dtype == BOOL
    mask = indices[0] if is_mask else _mask_of(indices, x.shape[-rank:])
    if mask is None:
        return None
    with np.errstate(over="ignore"):
        number = np.asarray(y.constant).astype(node.output.dtype)
    return new.emit(node, where, mask, Value((), number.dtype, number[()]), x)


def _takes_last_axes(index: Index, rank: int, x: Value) -> bool:
    """Return whether the index's arrays cover the last `rank` axes, and it takes the rest whole."""
    leading = index[: len(index) - sum(item is OPERAND for item in index)]
    if not rank or not all(item is ... or item == slice(None) for item in leading):
        return False
    return ... in leading or len(leading) + rank == len(x.shape)


def _mask_of(indices: tuple[Value, ...], shape: tuple[int, ...]) -> Value | None:
    if any(i.constant is None or i.dtype == BOOL for i in indices):
        return None
    count = math.prod(np.broadcast_shapes(*(i.shape for i in indices)))
    if count < _LEAST_SHARE * math.prod(shape):
        return None
    mask = np.zeros(shape, BOOL)
    mask[tuple(i.constant for i in indices)] = True
    return Value(shape, BOOL, mask)


def _is_number(x: Value) -> bool:
    return not x.shape and x.constant is not None


_RULES: Rules = {
    Pattern(scatter_add, is_storable): _as_reshape,
    Pattern(setitem, is_float_array, _is_number, gives=is_float_array): _as_where,
}
