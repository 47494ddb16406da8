"""Let a matmul round a float32 weight as it packs it, so that no 16-bit copy is stored.

    v: f16 = Kernel(cast(w: f32))
    y = Matmul(x: f16, v)            ->    y = Matmul(x: f16, w: f32, rounds_right=True)

The weight is then read and rounded each time that it is packed. So this is done only for one that
is large, and that is packed no more often than a forward and a backward product need.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Collection, Sequence

from amp.base.formats import FLOAT32, is_narrow
from amp.ir.graph import Value
from amp.ir.plan import Action, Kernel, Matmul, PlanStep
from amp.primitives.elementwise import cast
from amp.primitives.linalg import matmul

_LARGE = 1 << 19
"""The copy of a weight with fewer elements stays in cache, and takes little memory."""
_ROWS_PER_PACKING, _MOST_PACKINGS = 1024, 2  # kMaxRectangle
_MOST_VECTORS = 4  # A product with so few rows or columns packs nothing.


def fold_weight_casts(
    steps: Sequence[PlanStep], inputs: Collection[Value], outputs: Collection[Value]
) -> list[PlanStep]:
    readers: defaultdict[Value, list[PlanStep]] = defaultdict(list)
    for step in steps:
        for value in step.reads:
            readers[value].append(step)
    changes: dict[PlanStep, Matmul | None] = {}
    for step in filter(_is_large_cast, steps):
        (weight,), (copy,) = step.reads, step.writes
        products = [x for x in readers[copy] if isinstance(x, Matmul) and _packs(x, copy)]
        packings = sum(math.ceil(_rows(x) / _ROWS_PER_PACKING) for x in products)
        is_needed = products != readers[copy] or copy in outputs
        if weight in inputs and not is_needed and packings <= _MOST_PACKINGS:
            changes[step] = None
            for x in products:
                right = x.right._replace(base=weight)
                changes[x] = dataclasses.replace(x, right=right, rounds_right=True)
    return [new for step in steps if (new := changes.get(step, step))]


def _is_large_cast(step: PlanStep) -> bool:
    """Return whether a step only rounds a whole float32 array, and keeps its order in memory."""
    if not isinstance(step, Kernel) or [i.op for i in step.instructions] != [None, cast, None]:
        return False
    load, rounding, store = step.instructions
    size = step.rows * step.columns
    is_whole = all(
        x.offset == 0 and x.axes == ((size, 1),) and math.prod(x.base.shape) == size
        for x in step.accesses(*Action)
    )
    is_rounding = load.dtype == FLOAT32 and is_narrow(rounding.dtype)
    return is_whole and is_rounding and store.action is Action.STORE and size >= _LARGE


def _packs(product: Matmul, weight: Value) -> bool:
    """Return whether a product is a dense layer's, and packs `weight` as its right operand."""
    left, right = product.left, product.right
    is_dense = product.op is matmul and len(right.shape) == 2 and len(left.shape) <= 3
    is_right = left.base is not weight and left.base.dtype == weight.dtype
    return is_dense and is_right and min(_rows(product), right.shape[-1]) > _MOST_VECTORS


def _rows(product: Matmul) -> int:
    return math.prod(product.left.shape[:-1])
