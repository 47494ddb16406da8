"""Generate and launch reductions. The order in which one adds depends only on the layout."""

import functools
import math

import numpy as np

from amp.backends.cuda import walk
from amp.backends.cuda.launch import CudaKernel, ceil_div, including
from amp.backends.fused_source import op_definition
from amp.base.formats import FLOAT32, Array
from amp.primitives import Primitive
from amp.primitives.reductions import mean
from amp.primitives.shapes import Shape


def reduce(op: Primitive, x: Array, axis: Shape, keepdims: bool, dtype: np.dtype) -> Array:
    """Reduce a non-empty array. Each launch folds one axis, or each segment of a long one."""
    shape, strides = x.shape, walk.strides_of(x)
    order = walk.order_of_result(shape, (strides,))
    out = walk.empty(tuple(1 if i in axis else n for i, n in enumerate(shape)), dtype, order)
    count = math.prod(shape[i] for i in axis)

    kept = [i for i in order if i not in axis]
    reduced = [i for i in order if i in axis]
    groups = walk.merged(walk.taken(shape, reduced), walk.taken(strides, reduced)) or ((1, (0,)),)
    # Outermost first: the axes that are still to be reduced, and then those that stay.
    axes = [(n, step) for n, (step,) in groups] + [(shape[i], strides[i]) for i in kept]
    pending = len(groups)
    while True:
        length, stride = axes.pop(pending - 1)
        lengths, steps = tuple(n for n, _ in axes), tuple(step for _, step in axes)
        closest = min((abs(step) for n, step in axes if n > 1), default=math.inf)
        kind, threads, segment = _method(length, is_innermost=0 < abs(stride) <= closest)
        segments = ceil_div(length, segment)
        is_last = pending == segments == 1
        target = out if is_last else walk.empty((segments, *lengths), FLOAT32)
        places = walk.strides_of(target)
        places = (0, *(places[i] for i in kept)) if is_last else places
        starts = (segment, *[0] * len(axes))
        layout = (segments, *lengths), (places, (segment * stride, *steps), starts)
        plan = walk.plan(*layout)
        if plan.strides[2][0]:  # the elements of a run must share a segment
            plan = walk.plan(*layout, singly=True)
        kernel = kernel_for(op, kind, threads, x.dtype, target.dtype, len(plan.shape))
        kernel(
            ceil_div(plan.runs(1 if kind == "along" else 8) * threads, kernel.threads),
            *(plan.shape, target, plan.strides[0], x, plan.strides[1], plan.strides[2]),
            *(length, stride, segment, count if is_last and op is mean else 1),
        )
        if is_last:
            return out if keepdims else out.squeeze(axis)
        x, axes = target, list(zip(target.shape, places, strict=True))
        if segments == 1:
            axes, pending = axes[1:], pending - 1
        else:
            axes.insert(pending - 1, axes.pop(0))


def _method(length: int, *, is_innermost: bool) -> tuple[str, int, int]:
    """Choose the kernel, how many threads share a result, and the longest segment."""
    if is_innermost and length > 8:
        return "along", 8 if length <= 128 else 32 if length <= 2048 else 256, 16384
    return ("across", 1, 32) if length <= 32 else ("across", 8, 128)


@functools.cache
def kernel_for(
    op: Primitive, kind: str, threads: int, source: np.dtype, result: np.dtype, rank: int
) -> CudaKernel:
    out, x = walk.declared("out", result, rank, ""), walk.declared("x", source, rank)
    return CudaKernel(
        f"reduce_{kind}",
        f"amp::Longs<{rank}> shape, {out[0]}, {x[0]}, amp::Longs<{rank}> starts, "
        "amp::Index length, amp::Index stride, amp::Index segment, float divisor",
        f"const amp::Reduced<{rank}> axis = {{length, stride, segment, starts, divisor}};\n"
        f"  amp::reduce_{kind}<op_{op}, {threads}>(shape, axis, {out[1]}, {x[1]});",
        prelude=including("cuda/reduce.cuh") + op_definition(op),
    )
