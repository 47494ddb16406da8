"""Runs a plan. Each stretch of kernels and matmuls is one call into the core library."""

import ctypes
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from amp.backends.cpu import dispatch, fused, runtime
from amp.backends.cpu.runtime import core, empty
from amp.backends.fused_source import op_definitions
from amp.base.formats import KERNEL_CODES
from amp.ir.graph import Value
from amp.ir.plan import Access, Action, Call, Kernel, Matmul, Plan, Step, View
from amp.primitives import Kind

_MOST_RANK, _MOST_OPERANDS = 16, 512  # kMaxRank, kMaxOperands
_TASK_INSTRUCTIONS = 1 << 17
"""Elements times instructions in a task: a few microseconds of work."""


class _Stretch(NamedTuple):
    work: Call | np.ndarray
    """A call, or the words of some kernels and matmuls."""
    allocated: list[tuple[int, Value]]
    used: list[int]
    released: list[int]
    """The slots that it is the last to use."""


class Program:
    @staticmethod
    def block_rows(rows: int, columns: int) -> int:
        """How many rows one task sums. It is the same for any number of threads."""
        return rows if rows <= 64 else max(-(-rows // 64), -(-8192 // columns), 16)

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._sources = {kernel: fused.kernel_source(kernel) for kernel in plan.kernels()}
        self._functions = _build(self._sources)
        steps = [part for step in plan.steps for part in _runnable(step)]

        self._slots: dict[Value, int] = {view.base: i + 1 for i, view in enumerate(plan.inputs)}
        for value in (x for step in steps for x in (*step.reads, *step.writes)):
            if value not in plan.offsets:
                self._slots.setdefault(value, len(self._slots) + 1)
        self._memory: list[Any] = [None] * (len(self._slots) + 1)
        """For each slot its flat array, with the arena in the first."""
        for value, slot in self._slots.items():
            if value.constant is not None:
                self._memory[slot] = np.ravel(value.constant)
        self._stretches = self._cut(steps)

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The inputs must be laid out as the plan says."""
        memory = self._memory.copy()
        memory[0] = empty((self._plan.arena,), np.dtype(np.uint8))
        memory[1 : 1 + len(inputs)] = inputs
        for work, allocated, used, released in self._stretches:
            for slot, value in allocated:
                memory[slot] = empty((math.prod(value.shape),), value.dtype)
            if isinstance(work, Call):
                self._call(work, memory)
            else:
                core.amp_run_steps(work.ctypes.data, tuple([memory[slot] for slot in used]))
            for slot in released:
                memory[slot] = None
        return [self._array(view, memory) for view in self._plan.outputs]

    def _cut(self, steps: Sequence[Step]) -> list[_Stretch]:
        runs: list[list[Step]] = []
        for step in steps:
            if not runs or isinstance(step, Call) or isinstance(runs[-1][0], Call):
                runs.append([])
            runs[-1].append(step)
        slots, stretches = self._slots, []
        made: set[Value] = set()
        last_use: dict[int, list[int]] = {}
        for run in runs:
            values = dict.fromkeys(x for step in run for x in (*step.reads, *step.writes))
            used = [0, *(slots[x] for x in values if x in slots)]
            written = {x for step in run for x in step.writes if x in slots} - made
            made |= written
            released: list[int] = []
            last_use |= dict.fromkeys(used[1:], released)
            if isinstance(run[0], Call):
                stretches.append(_Stretch(run[0], [], used, released))
            else:
                words = self._words(run, {slot: i for i, slot in enumerate(used)})
                stretches.append(_Stretch(words, [(slots[x], x) for x in written], used, released))
        outputs = {slots[view.base] for view in self._plan.outputs}
        for slot in last_use.keys() - outputs:
            last_use[slot].append(slot)
        return stretches

    def _words(self, steps: Sequence[Step], numbers: dict[int, int]) -> np.ndarray:
        """What `run_steps` in kernels/cpu/steps.cpp reads."""

        def address(x: View | Access) -> list[int]:
            start = self._plan.offsets.get(x.base, 0) + x.offset * x.base.dtype.itemsize
            return [numbers[self._slots.get(x.base, 0)], start]

        def launch(kernel: Kernel) -> list[int]:
            text, operands, scratch = self._sources[kernel]
            assert len(operands) <= _MOST_OPERANDS
            sizes = (kernel.rows, kernel.columns, *_task(kernel), scratch, len(operands))
            return [self._functions[text], *sizes, *itertools.chain(*map(address, operands))]

        words, work = [], 0
        for step in steps:
            if isinstance(step, Kernel):
                words += [0, *launch(step)]
                work += step.rows * step.columns
            elif isinstance(step, Matmul):
                words += [1, rank := len(step.out.shape)]
                for x in (step.out, step.left, step.right):
                    added = rank - len(x.shape)
                    words += [*address(x), KERNEL_CODES[x.base.dtype]]
                    words += [*[1] * added, *x.shape, *[0] * added, *x.strides]
                words += [1, *launch(step.epilogue)] if step.epilogue else [0]
                work += step.out.size * step.left.shape[-1] // 8
        return np.array([work, len(steps), *words], np.int64)

    def _array(self, view: View, memory: list[Any]) -> np.ndarray:
        base, size = view.base, view.base.dtype.itemsize
        if not view.size:
            return np.empty(view.shape, base.dtype)
        start = self._plan.offsets.get(base, 0) + view.offset * size
        flat = memory[self._slots.get(base, 0)].ravel("K")
        return np.ndarray(view.shape, base.dtype, flat, start, [s * size for s in view.strides])

    def _call(self, call: Call, memory: list[Any]) -> None:
        operands = [self._array(x, memory) if isinstance(x, View) else x for x in call.operands]
        out = call.out
        try:
            result = np.asarray(dispatch.run(call.op, operands, call.attrs, call.dtype))
        except Exception as error:
            if call.site is not None:
                error.add_note(call.site.explain(f"the compiled {call.op} raised this", "").strip())
            raise
        if out.base not in self._plan.offsets:
            is_view = call.op.kind is Kind.MOVEMENT and np.may_share_memory(result, operands[0])
            if out.is_layout_of(result) and result.flags.writeable and not is_view:
                memory[self._slots[out.base]] = result
                return
            memory[self._slots[out.base]] = empty((out.size,), out.base.dtype)
        target = self._array(out, memory)
        if core.amp_assign(target, result) is None:
            target[...] = result


def _runnable(step: Step) -> Iterable[Step]:
    """A product that the core library has no kernel for becomes a call."""
    if not isinstance(step, Matmul):
        return [step]
    if core.amp_has_matmul() and len(step.out.shape) <= _MOST_RANK and not step.op.tf32:
        return [step]
    call = Call(step.out, step.op, [step.left, step.right], {}, None)
    return [call, step.epilogue] if step.epilogue else [call]


def _task(kernel: Kernel) -> tuple[int, int]:
    """The rows and columns that a thread takes at a time."""
    elements = _TASK_INSTRUCTIONS // len(kernel.instructions)
    columns = kernel.columns
    if not any(i.per_row for i in kernel.instructions):
        most = max(elements // (kernel.block or 1), 512)
        columns = min(columns, most - most % fused.TILE)
    return kernel.block if kernel.has(Action.TALLY) else -(-elements // columns), columns


def _build(sources: dict[Kernel, fused.Source]) -> dict[str, int]:
    """The address of each distinct kernel. They are compiled in two halves of like length."""
    distinct = {source.text: kernel for kernel, source in sources.items()}
    texts = sorted(distinct, key=lambda text: (-len(text), text))
    if not texts:
        return {}
    halves: tuple[list[str], list[str]] = ([], [])
    for i, text in enumerate(texts):
        min(halves, key=lambda half: sum(map(len, half))).append(f"{fused.EXPORT} kernel_{i}{text}")
    preamble = fused.PREAMBLE + op_definitions(map(distinct.__getitem__, texts))
    units = ["\n".join([preamble, *half]) for half in halves if half]
    library = runtime.start()[0].load("fused", *units)
    addresses = (ctypes.cast(library[f"kernel_{i}"], ctypes.c_void_p) for i in range(len(texts)))
    return {text: address.value or 0 for text, address in zip(texts, addresses, strict=True)}
