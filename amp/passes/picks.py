"""Turn a gather or a scatter of one element in each row into ops that fuse with the row's kernel.

    p = getitem(x: [2,5], [0, 1], t)            c = getitem(columns, t)    # columns = 0.0 ... 4.0
    d = scatter_add(g, [0, 1], t)         ->    p = max(pick(c, columns, x, -inf), axis=-1)
                                                d = pick(c, columns, g, 0)

A classifier's shifted logits then need not be stored, nor its gradient built in an array of zeros.
The small gather that is left resolves negative indices, and raises NumPy's IndexError. A one-hot
comparison of integers, `t[:, None] == np.arange(5)`, is done in float32 so that it fuses too.
"""

import math

import numpy as np

from amp.base.formats import FLOAT32, is_inexact
from amp.ir.graph import Graph, Node, Value, literal
from amp.passes.fusible import fits_in_rows, is_computed, is_float_array
from amp.passes.patterns import Pattern, Rules, apply_rules
from amp.passes.rewriting import Rewriter
from amp.primitives import Kind, Primitive
from amp.primitives.elementwise import add, cast, equal, not_equal
from amp.primitives.movement import OPERAND, getitem, reshape, scatter_add, setitem
from amp.primitives.reductions import max_

pick = Primitive(
    "pick",
    Kind.ELEMENTWISE,
    lambda target, column, x, y: np.where(target == column, x, y),
    ("target", "column", "x", "y"),
    (),
    scalar="target == column ? x : y",
)
"""As one op, this leaves no mask of the logits' size that the backward pass might keep."""

_EXACT = 2**24  # float32 holds every integer below this


def fuse_picks(graph: Graph) -> Graph:
    targets: list[Value] = []

    def as_floats(new: Rewriter, node: Node, shape: tuple[int, ...]) -> tuple[Value, Value]:
        """Return the target of each row of an array of this shape, and the columns' numbers."""
        *leading, count = shape
        index, columns = node.inputs[-1], np.arange(count, dtype=FLOAT32)
        table = _constant(columns.reshape(*[1] * len(leading), count))  # the error names the axis
        where = (*[0] * len(leading), OPERAND)
        found = new.emit(node, getitem, table, index, shape=index.shape, dtype=FLOAT32, index=where)
        targets.append(found)
        return _reshaped(new, node, found, (*leading, 1)), _constant(columns)

    def gather(new: Rewriter, node: Node, x: Value) -> Value | None:
        indices = node.inputs[1:]
        if not is_computed(x, new.makers) or not _is_one_in_each_row(node, indices, x.shape):
            return None
        alone = new.emit(
            node, pick, *as_floats(new, node, x.shape), x, literal(-math.inf), shape=x.shape
        )
        rows = x.shape[:-1]
        found = new.emit(node, max_, alone, shape=rows, axis=(len(rows),), keepdims=False)
        return _reshaped(new, node, found, node.output.shape)

    def place(new: Rewriter, node: Node, y: Value, elsewhere: Value) -> Value | None:
        shape, indices = node.output.shape, node.inputs[len(node.op.operands) :]
        if not _is_one_in_each_row(node, indices, shape) or y.shape not in ((), indices[-1].shape):
            return None
        y = _reshaped(new, node, y, (*shape[:-1], 1)) if y.shape else y
        if node.op is scatter_add:  # adding to zero drops the sign of a zero
            y = new.emit(node, add, y, literal(0.0), shape=y.shape)
        return new.emit(node, pick, *as_floats(new, node, shape), y, elsewhere)

    def one_hot(new: Rewriter, node: Node, x: Value, y: Value) -> Value | None:
        """Compare in float32. An integer that is rounded there is too large to be a column."""
        index, columns = (x, y) if x.constant is None else (y, x)
        if index.constant is not None or columns.constant is None:
            return None
        is_spread = math.prod(node.output.shape) > math.prod(index.shape)
        numbers = np.asarray(columns.constant, FLOAT32)
        if not is_spread or np.abs(numbers).max() >= _EXACT:
            return None
        targets.append(found := new.emit(node, cast, index, shape=index.shape, dtype=FLOAT32))
        return new.emit(node, node.op, found, _constant(numbers))

    rules: Rules = {
        Pattern(getitem, is_float_array): gather,
        Pattern(scatter_add, is_float_array, gives=is_float_array): (
            lambda new, node, y: place(new, node, y, literal(0.0))
        ),
        Pattern(setitem, is_float_array, _is_float_or_number, gives=is_float_array): (
            lambda new, node, x, y: place(new, node, y, x) if is_computed(x, new.makers) else None
        ),
        **{Pattern(op, _is_integer, _is_integer): one_hot for op in (equal, not_equal)},
    }
    return _hoisted(apply_rules(graph, rules), targets)


def _is_one_in_each_row(node: Node, indices: tuple[Value, ...], shape: tuple[int, ...]) -> bool:
    """Return whether the index visits the rows in order, and its last array picks the columns."""
    if len(shape) < 2 or not len(shape) == len(indices) == len(node.attrs["index"]):
        return False
    *leading, target = indices
    rows = math.prod(shape[:-1])
    if not all(map(_is_integer, indices)) or any(x.constant is None for x in leading):
        return False
    picked = np.broadcast_shapes(*(x.shape for x in indices))
    if picked != target.shape or math.prod(picked) != rows or not fits_in_rows(rows, shape[-1]):
        return False
    in_order = np.indices(shape[:-1]).reshape(-1, *picked)
    return all((x.constant == each).all() for x, each in zip(leading, in_order, strict=True))


def _hoisted(graph: Graph, targets: list[Value]) -> Graph:
    """Compute the targets first where no float is needed for them.

    They are calls, which would otherwise stand between the product and the kernel that reads it.
    """
    early, wanted = {x for x in graph.inputs.values() if not is_inexact(x.dtype)}, set(targets)
    for node in graph.nodes:
        # A backward node stays behind the forward ones, or it could be merged in place of one.
        is_ready = all(x in early or x.constant is not None for x in node.inputs)
        if is_ready and node.backward_of is None:
            early.add(node.output)
    wanted &= early
    for node in reversed(graph.nodes):
        if node.output in wanted:
            wanted.update(node.inputs)
    nodes = sorted(graph.nodes, key=lambda node: node.output not in wanted)
    return Graph(graph.inputs, nodes, graph.outputs)


def _reshaped(new: Rewriter, node: Node, x: Value, to: tuple[int, ...]) -> Value:
    return x if x.shape == to else new.emit(node, reshape, x, shape=to, dtype=x.dtype, to=to)


def _constant(array: np.ndarray) -> Value:
    return Value(array.shape, array.dtype, array[()])


def _is_float_or_number(x: Value) -> bool:
    return is_float_array(x) or type(x.constant) in (int, float)


def _is_integer(x: Value) -> bool:
    return x.dtype.kind in "iu" and 0 not in x.shape
