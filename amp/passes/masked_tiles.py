"""Let each chain skip the columns that a mask removes from a block of rows.

                                              ranges = Survey(mask)
    Chain(softmax(q @ k.T + mask) @ v)   ->   Chain(softmax(q @ k.T + mask) @ v, ranges)

No op or number is taken to mean a mask. When the program runs, a survey finds the range of each
operand in each tile, and the chain evaluates its kernel on those intervals. It skips a tile only if
that proves that the tile stores zeros and changes no reduction. So `+ -1e9` is skipped until the
scores come near 1e9, or a row is masked whole, and a mask may be an argument.
"""

import dataclasses
import math
from collections.abc import Hashable, Iterable, Iterator

import numpy as np

from amp.base.formats import FLOAT32
from amp.ir.blocks import TILE_COLUMNS, Stack, Survey, Surveyed
from amp.ir.graph import Value
from amp.ir.plan import Access, Action, Chain, Instruction, PlanStep, split
from amp.passes.scores import MOST_DEPTH

_MOST_RANGES = 64  # kMaxRanges
_INTERVAL = 3
"""The number of floats in an `Interval` of kernels/cpu/interval.h."""


def skip_masked_tiles(steps: Iterable[PlanStep]) -> list[PlanStep]:
    surveys: dict[Hashable, Survey] = {}
    return [part for step in steps for part in _with_surveys(step, surveys)]


def _with_surveys(step: PlanStep, surveys: dict[Hashable, Survey]) -> Iterator[PlanStep]:
    """Yield a step, after those of its surveys that an earlier layer has not already made."""
    if not isinstance(step, Chain) or not (stacks := _surveyable(step)):
        yield step
        return
    ranges = {}
    for at, (stack, period) in stacks.items():
        offsets, matrices = np.unique(stack.offsets, return_inverse=True)
        distinct = stack._replace(offsets=tuple(offsets.tolist()))
        columns = step.kernel.columns if stack.strides[1] else 1
        if (key := (distinct, period, step.height, columns, step.block)) not in surveys:
            blocks, tiles = math.ceil(step.height / step.block), math.ceil(columns / TILE_COLUMNS)
            surveys[key] = Survey(*key, Value((len(offsets), blocks, tiles, _INTERVAL), FLOAT32))
            yield surveys[key]
        ranges[at] = Surveyed(surveys[key], matrices.tolist())
    yield dataclasses.replace(step, ranges=ranges)


def _surveyable(chain: Chain) -> dict[int, tuple[Stack, int]] | None:
    """Return the kernel's loads from memory by instruction, or None if it cannot skip anything."""
    local, instructions = chain.local, chain.kernel.instructions
    if any(x.depth > MOST_DEPTH for x in chain.products):
        return None
    if sum(i.action in (Action.LOAD, Action.FOLD) for i in instructions) > _MOST_RANGES:
        return None
    stacks = {}
    for at, i in enumerate(instructions):
        if i.access is None or i.access.base in local:
            continue
        if i.action is Action.STORE and not i.per_row:  # someone wants the whole matrix
            return None
        if i.action is Action.LOAD and (stack := _as_stack(i, i.access, chain)):
            stacks[at] = stack
    return stacks if any(stack.strides[1] for stack, _ in stacks.values()) else None


def _as_stack(load: Instruction, access: Access, chain: Chain) -> tuple[Stack, int] | None:
    """Describe a load as one strided matrix for each item, with the period of its rows."""
    if not (
        by_row := (access.axes, 0) if load.per_row else split(access.axes, chain.kernel.columns)
    ):
        return None
    rows, column_stride = by_row
    period = math.gcd(rows[-1][0], chain.height) if rows else 1
    by_period = split(rows, period)
    by_item = by_period and split(by_period[0], chain.height // period)
    if not (by_period and by_item) or (period < chain.height and by_item[1]):
        return None
    offsets = np.array([access.offset])
    for length, stride in by_item[0]:
        offsets = np.add.outer(offsets, stride * np.arange(length)).ravel()
    return Stack(access.base, tuple(offsets.tolist()), (by_period[1], column_stride)), period
