"""Write a plan's steps as the 64-bit words that kernels/cpu/steps.cpp reads and documents."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from amp.backends.cpu import fused, scaled
from amp.backends.cpu.code import Compiled
from amp.backends.cpu.proofs import ranged
from amp.base.formats import KERNEL_CODES, MATMUL_CODES
from amp.ir.blocks import Stack, Survey
from amp.ir.graph import Value
from amp.ir.plan import Access, Action, Chain, Kernel, Matmul, PlanStep, View
from amp.primitives.scaled import maxima_by_operand

_MOST_OPERANDS = 512  # kMaxOperands
_TASK_INSTRUCTIONS = 1 << 17
"""A task's elements times its instructions come to this, a few microseconds of work."""

Words = list[int]


class Encoder:
    """An encoder writes steps that are run with `buffers`, in that order.

    `locate` gives the buffer that holds an operand, and the byte in it at which that starts.
    """

    def __init__(
        self,
        code: Mapping[PlanStep, Compiled],
        buffers: Sequence[Value],
        locate: Callable[[View | Access], tuple[Value, int]],
    ) -> None:
        self._code, self._locate = code, locate
        self._slots = {x: i for i, x in enumerate(buffers)}

    def encode(self, steps: Sequence[PlanStep]) -> np.ndarray:
        words: Words = []
        work = 0
        for step in steps:
            if isinstance(step, Kernel):
                words += [0, *self._launch(step)]
                work += step.rows * step.columns
            elif isinstance(step, Matmul):
                words += [1, *self._matmul(step)]
                work += step.out.size * step.left.shape[-1] // 8
            elif isinstance(step, Chain):
                words += [2, *self._chain(step)]
                work += step.kernel.rows * step.kernel.columns * 8
            elif isinstance(step, Survey):
                sizes = (step.period, step.height, step.columns, step.block)
                words += [3, *self._stack(step.operand), *sizes, *self._start(step.table)]
        return np.array([work, len(steps), *words], np.int64)

    def _address(self, x: View | Access) -> Words:
        buffer, start = self._locate(x)
        return [self._slots[buffer], start]

    def _start(self, value: Value, offset: int = 0) -> Words:
        return self._address(Access(value, offset, ()))

    def _stack(self, x: Stack) -> Words:
        code = KERNEL_CODES[x.base.dtype]
        return [*self._start(x.base), code, *x.strides, len(x.offsets), *x.offsets]

    def _launch(self, step: PlanStep, local: Sequence[Value] = ()) -> Words:
        kernel, scratch, function, _ = self._code[step]
        task = (step.block, kernel.columns) if isinstance(step, Chain) else _task(kernel)
        operands = [
            [0, 0] if x.base in local else self._address(x) for x in kernel.accesses(*Action)
        ]
        assert len(operands) <= _MOST_OPERANDS
        return [function, kernel.rows, kernel.columns, *task, scratch, *_listed(operands)]

    def _matmul(self, step: Matmul) -> Words:
        words = [rank := len(step.out.shape)]
        for x in (step.out, step.left, step.right):
            added = rank - len(x.shape)
            words += [*self._address(x), MATMUL_CODES[x.base.dtype]]
            words += [*[1] * added, *x.shape, *[0] * added, *x.strides]
        words += [step.rounds_right, *self._roundings(step)]
        if not step.epilogue:
            return [*words, 0]
        streams = (
            [*self._address(x), KERNEL_CODES[x.base.dtype]]
            for x in step.epilogue.accesses(*Action)
            if x.axes == ((step.out.size, 1),) and x.base is not step.out.base
        )
        return [*words, 1, *self._launch(step), *_listed(streams)]

    def _roundings(self, step: Matmul) -> Words:
        if not (pair := step.rounded and step.rounded.operands):
            return [0]
        given = [[*self._address(x), sum(x.strides)] for x in step.maxima]
        (m, k), n = step.left.shape, step.right.shape[1]
        return scaled.operand_words(pair, (m, k, n), maxima_by_operand(pair, given))

    def _chain(self, chain: Chain) -> Words:
        kernel, _, _, proof = self._code[chain]
        accesses = kernel.accesses(*Action)
        added = kernel.instructions[len(chain.kernel.instructions) :]
        folds = {i.operands[0]: i.access.base for i in added if i.access}
        local = [*chain.local, *folds.values()]
        places = {x.base: i for i, x in enumerate(accesses)}
        products = {x.local: i for i, x in enumerate(chain.products)}

        def source(at: int) -> Words:
            access = kernel.instructions[at].access
            if access is None:
                return [2, local.index(folds[at])]
            if chain.ranges and at in chain.ranges:
                survey, matrices = chain.ranges[at]
                return [3, *self._start(survey.table), survey.table.shape[2], *matrices]
            return [1, products[access.base]] if access.base in products else [0]

        return [
            *self._launch(chain, local),
            chain.height,
            *_listed(
                [places[x], KERNEL_CODES[x.dtype], accesses[places[x]].axes[0][1]] for x in local
            ),
            *_listed(
                [
                    x.role,
                    local.index(x.local),
                    x.depth,
                    *self._stack(x.by_row),
                    *self._stack(x.by_column),
                ]
                for x in chain.products
            ),
            *_listed(
                [local.index(x.local), *self._start(x.key.base, *x.key.offsets), x.threshold]
                for x in chain.draws
            ),
            proof,
            *_listed(map(source, ranged(kernel) if proof else ())),
        ]


def _listed(entries: Iterable[Words]) -> Words:
    """Return the number of entries, followed by their words."""
    entries = list(entries)
    return [len(entries), *itertools.chain(*entries)]


def _task(kernel: Kernel) -> tuple[int, int]:
    """Return the rows and columns that a thread takes at a time."""
    elements = _TASK_INSTRUCTIONS // len(kernel.instructions)
    columns = kernel.columns
    if not any(i.per_row for i in kernel.instructions):
        most = max(elements // (kernel.block or 1), 512)
        columns = min(columns, most - most % fused.TILE)
    return kernel.block if kernel.has(Action.TALLY) else -(-elements // columns), columns
