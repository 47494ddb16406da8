"""Attach to a matmul the elementwise kernel that follows it, as its epilogue.

    p = Matmul(x, w)
    y = Kernel(tanh(p + b))    ->    p, y = Matmul(x, w, epilogue=Kernel(tanh(p + b)))

A backend can then run the kernel on each part of the product while that part is in cache.
A later kernel moves up to become an epilogue if it only makes results of the plan, as the cast of
a weight's gradient does. Moving any other could keep a temporary alive for longer.
"""

import dataclasses
from collections.abc import Collection, Iterable

from amp.ir.graph import Value
from amp.ir.plan import Action, Kernel, Matmul, PlanStep, split


def attach_epilogues(steps: Iterable[PlanStep], outputs: Collection[Value]) -> list[PlanStep]:
    result: list[PlanStep] = []
    written: dict[Value, int] = {}
    for step in steps:
        at = len(result)
        if isinstance(step, Kernel):
            ready = max((written.get(x, -1) for x in step.reads + step.writes), default=-1)
            may_move = ready == at - 1 or all(x in outputs for x in step.writes)
            product = result[ready] if ready >= 0 and may_move else None
            if isinstance(product, Matmul) and _can_follow(product, step):
                at, columns = ready, product.out.shape[-1]
                kernel = dataclasses.replace(
                    step, rows=product.out.size // columns, columns=columns
                )
                step = dataclasses.replace(product, epilogue=kernel)
        result[at : at + 1] = [step]
        written |= dict.fromkeys(step.writes, at)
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
