"""Write to an array where it lies, and not to a copy that then replaces it.

    row = Call(setitem, cache[2], k, t)
    new = Call(setitem, cache, row, 2)    ->    new = Write(cache[2], k, t)
    return new, which replaces cache

The pass runs on a finished plan, whose order of steps says whether the old contents are still
needed. An array for which they are keeps its copies.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np

from amp.base.devices import phantom
from amp.base.formats import STORAGE_ONLY, is_inexact
from amp.ir.graph import Value
from amp.ir.plan import Call, Plan, PlanStep, View, Write
from amp.passes.layouts import dense, view_like
from amp.primitives.accumulation import UPDATES
from amp.primitives.movement import setitem


def write_in_place(plan: Plan, replacing: Mapping[int, int]) -> tuple[Plan, dict[int, int]]:
    """`replacing` maps the position of an output to that of the input which it is to replace.

    Return a plan without the outputs that it leaves in their inputs, and their part of `replacing`.
    """
    if not any(type(step) is Call and step.op in UPDATES for step in plan.steps) and not replacing:
        return plan, {}
    finder, done = _Finder(plan), {}
    changes: dict[PlanStep, Write | None] = dict(finder.writes_to_results())
    for position, argument in sorted(replacing.items()):
        if found := finder.writes(plan.inputs[argument], plan.outputs[position]):
            changes |= found
            done[position] = argument
    steps = [new for step in plan.steps if (new := changes.get(step, step))]
    outputs = [view for position, view in enumerate(plan.outputs) if position not in done]
    return dataclasses.replace(plan, steps=steps, outputs=outputs), done


class _Finder:
    """This finds the calls that lead from an argument to its new value, and their readers."""

    def __init__(self, plan: Plan) -> None:
        self._positions = {step: i for i, step in enumerate(plan.steps)}
        self._outputs = {view.base for view in plan.outputs}
        self._makers = {x.out.base: x for x in plan.steps if type(x) is Call and x.op is setitem}
        self._readers: defaultdict[Value, set[PlanStep]] = defaultdict(set)
        for step in plan.steps:
            for value in step.reads:
                self._readers[value].add(step)

    def writes(self, argument: View, output: View) -> dict[PlanStep, Write | None]:
        """Return what replaces each call between the two, or nothing unless all can be in place."""
        changes: dict[PlanStep, Write | None] = {}
        new = output.base
        while call := self._makers.get(new):
            old, nest = call.operands[0], [call]
            if not isinstance(old, View) or not _is_whole(old) or old.base.dtype != new.dtype:
                return {}
            while inner := self._written_back(nest[-1]):
                nest.append(inner)
            if not self._is_last_use(old.base, nest):
                return {}
            first = nest[-1]
            changes |= dict.fromkeys(nest)
            changes[first] = Write(
                call.out, setitem, first.operands, first.attrs, first.site, old.base
            )
            new = old.base
        return changes if new is argument.base and _is_whole(argument) else {}

    def writes_to_results(self) -> Iterator[tuple[PlanStep, Write]]:
        """Yield each update that can take the memory of another call's result, with its write."""
        calls = {x.out.base: x for x in self._positions if type(x) is Call}
        for new, call in calls.items():
            if call.op not in UPDATES or not isinstance(old := call.operands[0], View):
                continue
            is_exact = call.op is setitem or (
                is_inexact(new.dtype) and new.dtype not in STORAGE_ONLY
            )
            fits = is_exact and old.base.dtype == new.dtype and _is_whole(old)
            is_free = old.base in calls and new not in self._outputs  # which may have a place
            if fits and is_free and self._is_last_use(old.base, [call]):
                fields = (call.out, call.op, call.operands, call.attrs, call.site)
                yield call, Write(*fields, old.base, is_to_argument=False)

    def _written_back(self, call: Call) -> Call | None:
        """Return the write to a view, if all that `call` does is to put that view back."""
        target, part, *indices = call.operands
        if indices or not isinstance(target, View) or not isinstance(part, View):
            return None
        inner, index = self._makers.get(part.base), call.attrs["index"]
        assert isinstance(index, tuple)
        if inner is None or inner.out != part or part.base.dtype != target.base.dtype:
            return None
        is_shared = self._readers[part.base] != {call} or part.base in self._outputs
        if is_shared or any(isinstance(item, bool | np.bool_) for item in index):
            return None
        whole = phantom(target.shape, target.strides)
        seen = view_like(whole[index if ... in index else (*index, ...)], whole, target)
        source = inner.operands[0]
        return inner if isinstance(source, View) and source == seen else None

    def _is_last_use(self, old: Value, nest: list[Call]) -> bool:
        """Return whether nothing reads `old` once the last of `nest` begins to overwrite it."""
        later = {x for x in self._readers[old] if self._positions[x] >= self._positions[nest[-1]]}
        return later == set(nest) and nest[-1].reads.count(old) == 1 and old not in self._outputs


def _is_whole(view: View) -> bool:
    """Return whether a view has all of its base, in C order."""
    in_c_order = view[1:] == dense(Value(view.shape, view.base.dtype))[1:]
    return in_c_order and view.size == math.prod(view.base.shape) > 0
