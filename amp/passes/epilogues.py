"""Attach to a matmul the elementwise kernel that follows it, as its epilogue.

    p = Matmul(x, w)
    y = Kernel(tanh(p + b))    ->    p, y = Matmul(x, w, epilogue=Kernel(tanh(p + b)))

A backend can then run the kernel on each part of the product while that part is in cache.
"""

import dataclasses
from collections.abc import Iterable

from amp.ir.plan import Action, Kernel, Matmul, PlanStep, split


def attach_epilogues(steps: Iterable[PlanStep]) -> list[PlanStep]:
    result: list[PlanStep] = []
    for step in steps:
        last = result[-1] if result else None
        if isinstance(step, Kernel) and isinstance(last, Matmul) and _can_follow(last, step):
            columns = last.out.shape[-1]
            kernel = dataclasses.replace(step, rows=last.out.size // columns, columns=columns)
            result[-1] = dataclasses.replace(last, epilogue=kernel)
        else:
            result.append(step)
    return result


def _can_follow(product: Matmul, kernel: Kernel) -> bool:
    out = product.out
    if product.epilogue or kernel.rows * kernel.columns != out.size:
        return False
    if any(i.per_row or i.action is Action.TALLY for i in kernel.instructions):
        return False
    reads = {(x.offset, x.axes) for x in kernel.accesses(Action.LOAD) if x.base is out.base}
    evenly_spaced = all(split(x.axes, out.shape[-1]) for x in kernel.accesses(*Action))
    return reads == {(0, ((out.size, 1),))} and evenly_spaced
