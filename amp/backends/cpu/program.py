"""Run a plan on the CPU. Each stretch of kernels and matmuls is one call into the core library."""

import ctypes
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from amp.backends.cpu import dispatch, fused, movement, runtime
from amp.backends.cpu.runtime import core, empty
from amp.backends.fused_source import op_definitions
from amp.backends.program import Program
from amp.base.formats import KERNEL_CODES, Array
from amp.ir.graph import Value
from amp.ir.plan import Access, Action, Call, Kernel, Matmul, Plan, PlanStep, View
from amp.primitives import Kind

_MOST_RANK, _MOST_OPERANDS = 16, 512  # kMaxRank, kMaxOperands
_TASK_INSTRUCTIONS = 1 << 17
"""A task's elements times its instructions come to this, a few microseconds of work."""


class _Stretch(NamedTuple):
    """A stretch is the work between two returns to Python, with the buffers that it needs."""

    work: Call | np.ndarray
    """This is one eager call, or consecutive kernels and matmuls as `_words` encodes them."""
    allocated: list[Value]
    used: list[Value]
    released: list[Value]


class CpuProgram(Program):
    _empty, _assign = staticmethod(empty), staticmethod(movement.assign)

    @staticmethod
    def block_rows(rows: int, columns: int) -> int:
        """Choose a block regardless of the number of threads, so that sums do not depend on it."""
        return rows if rows <= 64 else max(-(-rows // 64), -(-8192 // columns), 16)

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self._sources = {kernel: fused.kernel_source(kernel) for kernel in plan.kernels()}
        self._functions = _build(self._sources)
        self._stretches = list(self._cut([part for step in plan.steps for part in _runnable(step)]))

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        memory = self._constants.copy()
        memory.update(zip(self._inputs, inputs))  # noqa: B905
        memory[self._arena] = empty(self._arena.shape, self._arena.dtype)
        for work, allocated, used, released in self._stretches:
            memory |= self._allocated(allocated)
            if isinstance(work, Call):
                self._call(work, memory)
            else:
                core.amp_run_steps(work.ctypes.data, tuple([memory[x] for x in used]))
            for x in released:
                del memory[x]
        return [self._array(view, memory) for view in self._plan.outputs]

    def _cut(self, steps: Sequence[PlanStep]) -> Iterator[_Stretch]:
        runs: list[list[PlanStep]] = []
        for step in steps:
            if not runs or isinstance(step, Call) or isinstance(runs[-1][0], Call):
                runs.append([])
            runs[-1].append(step)
        present = {*self._inputs, *self._constants}
        for run, released in zip(runs, self._released(runs), strict=True):
            values = dict.fromkeys(x for step in run for x in step.reads + step.writes)
            used = [self._arena, *(x for x in values if x not in self._places)]
            if isinstance(run[0], Call):
                yield _Stretch(run[0], [], used, released)
            else:
                words = self._words(run, {x: i for i, x in enumerate(used)})
                yield _Stretch(words, [x for x in used[1:] if x not in present], used, released)
            present.update(used)

    def _words(self, steps: Sequence[PlanStep], numbers: dict[Value, int]) -> np.ndarray:
        """Encode the steps as `run_steps` in kernels/cpu/steps.cpp reads them."""

        def address(x: View | Access) -> list[int]:
            buffer, start = self._locate(x)
            return [numbers[buffer], start]

        def launch(kernel: Kernel) -> list[int]:
            source, operands = self._sources[kernel], kernel.accesses(*Action)
            assert len(operands) <= _MOST_OPERANDS
            sizes = (kernel.rows, kernel.columns, *_task(kernel), source.scratch, len(operands))
            return [self._functions[source.text], *sizes, *itertools.chain(*map(address, operands))]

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

    def _strided(self, view: View, buffer: Array, start: int, strides: list[int]) -> Array:
        return np.ndarray(view.shape, view.base.dtype, buffer.ravel("K"), start, strides)

    def _run(self, call: Call, operands: list[Array], dtype: np.dtype | None) -> Array:
        return np.asarray(dispatch.run(call.op, operands, call.attrs, dtype))

    def _is_fresh(self, call: Call, operands: list[Array], result: Array) -> bool:
        is_view = call.op.kind is Kind.MOVEMENT and np.may_share_memory(result, operands[0])
        return result.flags.writeable and not is_view


def _runnable(step: PlanStep) -> Iterable[PlanStep]:
    """Turn a product that the core library has no kernel for into a call."""
    if not isinstance(step, Matmul):
        return [step]
    if core.amp_has_matmul() and len(step.out.shape) <= _MOST_RANK and not step.op.tf32:
        return [step]
    call = Call(step.out, step.op, [step.left, step.right], {}, None)
    return [call, step.epilogue] if step.epilogue else [call]


def _task(kernel: Kernel) -> tuple[int, int]:
    """Return the rows and columns that a thread takes at a time."""
    elements = _TASK_INSTRUCTIONS // len(kernel.instructions)
    columns = kernel.columns
    if not any(i.per_row for i in kernel.instructions):
        most = max(elements // (kernel.block or 1), 512)
        columns = min(columns, most - most % fused.TILE)
    return kernel.block if kernel.has(Action.TALLY) else -(-elements // columns), columns


def _build(sources: dict[Kernel, fused.KernelSource]) -> dict[str, int]:
    """Compile each distinct kernel, in two halves of like length, and return its address."""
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
