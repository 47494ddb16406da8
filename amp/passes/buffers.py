"""Pack a plan's intermediate arrays into one block of memory, the arena, by liveness.

    a = x @ w          a at offset 0
    b = a @ w    ->    b at offset 1024
    c = b @ w          c at offset 0, since nothing reads a any more
    return c @ w

The plan's outputs, and the results of eager calls, have memory of their own.
"""

import bisect
import dataclasses
from collections import defaultdict

from amp.ir.graph import Value
from amp.ir.plan import Call, Plan, padded


def reuse_buffers(plan: Plan) -> Plan:
    last_use = {x: i for i, step in enumerate(plan.steps) for x in (*step.reads, *step.writes)}
    outputs = {view.base for view in plan.outputs}
    offsets: dict[Value, int] = {}
    dying: defaultdict[int, list[Value]] = defaultdict(list)
    arena = _Arena()
    for i, step in enumerate(plan.steps):
        for value in () if isinstance(step, Call) else step.writes:
            if value not in outputs and value not in offsets:
                offsets[value] = arena.take(padded(value))
                dying[last_use[value]].append(value)
        for value in dying.pop(i, ()):
            arena.give_back(offsets[value], padded(value))
    return dataclasses.replace(plan, offsets=offsets, arena=arena.size)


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
