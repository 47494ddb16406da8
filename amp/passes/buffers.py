"""Pack a plan's intermediate arrays into one block of memory, the arena, by liveness.

    a = x @ w          a at offset 0
    b = a @ w    ->    b at offset 1024
    c = b @ w          c at offset 0, since nothing reads a any more
    return c @ w

A kernel writes over an operand that dies in it, if it visits the two in the same order. So a
classifier's gradient replaces its logits.

The plan's outputs, and the results of eager calls, have memory of their own.
"""

import bisect
import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Iterator

from amp.ir.graph import Value
from amp.ir.plan import Action, Call, Kernel, Plan, nbytes, padded


def reuse_buffers(plan: Plan) -> Plan:
    last_use = {x: i for i, step in enumerate(plan.steps) for x in (*step.reads, *step.writes)}
    outputs = {view.base for view in plan.outputs}
    offsets: dict[Value, int] = {}
    dying: defaultdict[int, list[Value]] = defaultdict(list)
    arena = _Arena()
    for i, step in enumerate(plan.steps):
        for value, old in _overwrites(step) if isinstance(step, Kernel) else ():
            if old in dying[i] and value not in outputs and value not in offsets:
                offsets[value] = offsets[old]
                dying[i].remove(old)
                dying[last_use[value]].append(value)
        for value in () if isinstance(step, Call) else step.writes:
            if value not in outputs and value not in offsets:
                offsets[value] = arena.take(padded(value))
                dying[last_use[value]].append(value)
        for value in dying.pop(i, ()):
            arena.give_back(offsets[value], padded(value))
    return dataclasses.replace(plan, offsets=offsets, arena=arena.size)


def _overwrites(kernel: Kernel) -> Iterator[tuple[Value, Value]]:
    """Yield each result of a kernel, with each operand that it could safely be stored over.

    A row is swept once more after each fold. The store must be in the last sweep, and after the
    operand's only load.
    """
    folds: list[int] = []  # how many each instruction waits for, one after another
    for i in kernel.instructions:
        before = max((folds[x] for x in i.operands if isinstance(x, int)), default=0)
        folds.append(before + (i.action is Action.FOLD))
    pairs = list(zip(kernel.instructions, folds, strict=True))
    last = max((n for i, n in pairs if not i.per_row), default=0)
    whole, uses = ((kernel.rows * kernel.columns, 1),), Counter(kernel.reads + kernel.writes)
    loaded: list[Value] = []
    for i, sweep in pairs:
        if i.access is None or i.per_row or (i.access.offset, i.access.axes) != (0, whole):
            continue
        x = i.access.base
        if math.prod(x.shape) != whole[0][0] or uses[x] > 1:
            continue
        if i.action is Action.LOAD:
            loaded.append(x)
        elif i.action is Action.STORE and sweep == last:
            yield from ((x, old) for old in loaded if nbytes(old) == nbytes(x))


class _Arena:
    def __init__(self) -> None:
        self.size = 0
        self._gaps: list[tuple[int, int]] = []
        """The start and end of each free range, in order."""

    def take(self, size: int) -> int:
        """Allocate from the smallest gap that is large enough, or else at the end."""
        fitting = [gap for gap in self._gaps if gap[1] - gap[0] >= size]
        at_end = [gap for gap in self._gaps[-1:] if gap[1] == self.size]
        if not (fitting or at_end):
            self.size += size
            return self.size - size
        start, end = min(fitting or at_end, key=lambda gap: gap[1] - gap[0])
        at = self._gaps.index((start, end))
        self._gaps[at : at + 1] = [(start + size, end)] if start + size < end else []
        self.size = max(self.size, start + size)
        return start

    def give_back(self, start: int, size: int) -> None:
        end, at = start + size, bisect.bisect(self._gaps, (start, start))
        if at < len(self._gaps) and self._gaps[at][0] == end:
            end = self._gaps.pop(at)[1]
        if at and self._gaps[at - 1][1] == start:
            at -= 1
            start = self._gaps.pop(at)[0]
        self._gaps.insert(at, (start, end))
