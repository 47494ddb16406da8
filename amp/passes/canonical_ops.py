"""Spell ops in the few ways that kernels are generated for.

    m = bitwise_and(a: bool, b: bool)    ->    m = logical_and(a, b)
    r = power(x, 0.5)                          r = sqrt(x)
    y = mean(x: f16[8])                        y = divide(sum(x): f32, 8)

Kernels compute in float32, so ops on integers and float64 are left as they are.
"""

import math

from amp.base.formats import BOOL, FLOAT32
from amp.ir.graph import Graph, Node, Value, literal
from amp.passes.fusible import is_storable
from amp.passes.patterns import Pattern, Rules, apply_rules
from amp.passes.rewriting import Rewriter
from amp.primitives import elementwise as ops
from amp.primitives.reductions import mean, sum_


def canonicalise(graph: Graph) -> Graph:
    return apply_rules(graph, _RULES)


def _is_mask(x: Value) -> bool:
    return x.dtype == BOOL and is_storable(x)


def _sum_and_divide(new: Rewriter, node: Node, x: Value) -> Value:
    total = new.emit(node, sum_, x, dtype=FLOAT32, **node.attrs)
    count = math.prod(x.shape[axis] for axis in node.attrs["axis"])
    return new.emit(node, ops.divide, total, literal(count))


_RULES: Rules = {
    Pattern(ops.bitwise_and, _is_mask, _is_mask): ops.logical_and,
    Pattern(ops.bitwise_or, _is_mask, _is_mask): ops.logical_or,
    Pattern(ops.bitwise_xor, _is_mask, _is_mask): ops.logical_xor,
    Pattern(ops.invert, _is_mask): ops.logical_not,
    Pattern(ops.power, is_storable, -1, gives=is_storable): ops.reciprocal,
    Pattern(ops.power, is_storable, 0.5, gives=is_storable): ops.sqrt,
    Pattern(ops.power, is_storable, 1, gives=is_storable): ops.cast,
    Pattern(mean, is_storable, gives=is_storable): _sum_and_divide,
}
