"""Run a plan on the CPU. Each stretch of kernels and matmuls is one call into the core library."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from amp.backends import reference
from amp.backends.cpu import dispatch, movement
from amp.backends.cpu.code import compile_steps
from amp.backends.cpu.encoding import Encoder
from amp.backends.cpu.runtime import core, empty, reserve
from amp.backends.program import Memory, Program
from amp.base.formats import Array
from amp.ir.graph import Value
from amp.ir.plan import Call, Matmul, Plan, PlanStep, View, nbytes
from amp.primitives import Kind

_MOST_RANK = 16  # kMaxRank


class _Stretch(NamedTuple):
    """A stretch is the work between two returns to Python, with the buffers that it needs."""

    work: Call | np.ndarray
    """This is one eager call, or consecutive steps as `Encoder` writes them."""
    address: int
    """The address of those words."""
    allocated: list[Value]
    used: list[Value]
    released: list[Value]


class CpuProgram(Program):
    _empty, _assign = staticmethod(empty), staticmethod(movement.assign)
    _add_at = staticmethod(reference.add_at)

    @staticmethod
    def block_rows(rows: int, columns: int) -> int:
        """Choose a block regardless of the number of threads, so that sums do not depend on it."""
        return rows if rows <= 64 else max(-(-rows // 64), -(-8192 // columns), 16)

    @staticmethod
    def runs_chains() -> bool:
        return bool(core.amp_has_matmul())

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self._hosts = dict.fromkeys([self._arena, *(host for host, _ in self._places.values())])
        steps = [part for step in plan.steps for part in _runnable(step)]
        self._code = compile_steps(steps)
        self._stretches = list(self._cut(steps))
        reserve(self, plan.arena + sum(nbytes(view.base) for view in plan.outputs))

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        memory = self._constants.copy()
        memory.update(zip(self._inputs, inputs))  # noqa: B905
        memory |= self._allocated(self._hosts)
        for work, address, allocated, used, released in self._stretches:
            if allocated:
                memory |= self._allocated(allocated)
            if isinstance(work, Call):
                self._call(work, memory)
            else:
                core.amp_run_steps(address, tuple([memory[x] for x in used]))
            for x in released:
                del memory[x]
        return [self._result(view, memory) for view in self._plan.outputs]

    def _result(self, view: View, memory: Memory) -> np.ndarray:
        """Return the output's own array if it can, since a gradient that is a view gets copied."""
        whole = memory[view.base]
        is_same = whole.shape == view.shape and view.is_layout_of(whole)
        return whole if is_same else self._array(view, memory)

    def _cut(self, steps: Sequence[PlanStep]) -> Iterator[_Stretch]:
        runs: list[list[PlanStep]] = []
        for step in steps:
            if not runs or isinstance(step, Call) or isinstance(runs[-1][0], Call):
                runs.append([])
            runs[-1].append(step)
        present = {*self._inputs, *self._constants, *self._hosts}
        for run, released in zip(runs, self._released(runs), strict=True):
            values = (x for step in run for x in step.reads + step.writes)
            buffers = (self._places[x][0] if x in self._places else x for x in values)
            used = list(dict.fromkeys([self._arena, *buffers]))
            if isinstance(run[0], Call):
                yield _Stretch(run[0], 0, [], used, released)
            else:
                words = Encoder(self._code, used, self._locate).encode(run)
                fresh = [x for x in used[1:] if x not in present]
                yield _Stretch(words, words.ctypes.data, fresh, used, released)
            present.update(used)

    def _strided(self, view: View, buffer: Array, start: int, strides: list[int]) -> Array:
        return np.ndarray(view.shape, view.base.dtype, buffer.ravel("K"), start, strides)

    def _run(self, call: Call, operands: list[Array], dtype: np.dtype | None) -> Array:
        return np.asarray(dispatch.run(call.op, operands, call.attrs, dtype))

    def _accumulate(self, target: Array, values: Array, rows: Array) -> None:
        movement.accumulate(target, values, rows)

    def _is_fresh(self, call: Call, operands: list[Array], result: Array) -> bool:
        is_view = call.op.kind is Kind.MOVEMENT and np.may_share_memory(result, operands[0])
        return result.flags.writeable and not is_view


def _runnable(step: PlanStep) -> Iterable[PlanStep]:
    """Turn a product that the core library has no kernel for into a call."""
    if not isinstance(step, Matmul):
        return [step]
    if core.amp_has_matmul() and len(step.out.shape) <= _MOST_RANK and not step.op.tf32:
        return [step]
    attrs = {"rounded": step.rounded} if step.rounded else {}
    call = Call(step.out, step.op, [step.left, step.right, *step.maxima], attrs, None)
    return [call, step.epilogue] if step.epilogue else [call]
