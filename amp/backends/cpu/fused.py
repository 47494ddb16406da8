"""Write the C++ of a fused kernel: for each row, a loop over tiles for each of its sweeps."""

from collections.abc import Iterator
from typing import NamedTuple

from amp.backends.fused_source import (
    KernelWriter,
    Sweep,
    arguments,
    calls_library,
    element_type,
    position,
    rounding,
    row_sweeps,
)
from amp.base.formats import BFLOAT16
from amp.ir.plan import Access, Action, Instruction, Kernel, split
from amp.primitives.elementwise import add, divide, multiply, subtract

TILE = 32
"""A tile has this many floats on every processor. It divides `kEpilogueTile` in task.h."""

_ARITHMETIC = {add, subtract, multiply, divide}

PREAMBLE = """\
#include "cpu/fused.h"
#include "cpu/interval.h"

using namespace amp;
using namespace amp::fused;

"""
EXPORT = 'extern "C" __attribute__((visibility("default")))'


class KernelSource(NamedTuple):
    text: str
    """This is a C++ function from its parameter list on. It serves any number of rows."""
    scratch: int
    """A thread needs this many floats for the values that it keeps between sweeps."""


def kernel_source(kernel: Kernel, *, is_epilogue: bool = False) -> KernelSource:
    writer = _CppWriter(kernel, is_epilogue)
    text = "\n".join(["(char* const* operands, const Task& task) {", *writer.body(), "}\n"])
    return KernelSource(text, len(writer.carried) * _pitch(kernel))


def _pitch(kernel: Kernel) -> int:
    return kernel.columns + -kernel.columns % TILE


class _CppWriter(KernelWriter):
    def __init__(self, kernel: Kernel, is_epilogue: bool) -> None:
        super().__init__(kernel, row_sweeps(kernel))
        self._tile = "kEpilogueTile" if is_epilogue else str(TILE)

    def body(self) -> Iterator[str]:
        in_memory = [(at, i) for at, i in enumerate(self._instructions) if i.access]
        for slot, (at, i) in enumerate(in_memory):
            element = "const " * (i.action is Action.LOAD) + element_type(i.dtype)
            block = f" + task.block * {self._kernel.columns}" * (i.action is Action.TALLY)
            yield f"  auto* const p{at} = reinterpret_cast<{element}*>(operands[{slot}]){block};"
            if block:
                yield f"  for (auto i = task.first_column; i < task.end_column; ++i) p{at}[i] = 0;"
        for slot, at in enumerate(self.carried):
            yield f"  float* const kept{at} = task.scratch + {slot * _pitch(self._kernel)};"
        yield "  for (int64_t row = task.first_row, end = task.end_row; row < end; ++row) {"
        yield from (f"    {line}" for line in self._row())
        yield "  }"

    def _loop(self, sweep: Sweep) -> Iterator[str]:
        columns, tile = self._kernel.columns, self._tile
        for at in sweep.folds:
            identity = f"op_{self._instructions[at].op}::identity()"
            yield f"Lanes<{min(columns, TILE)}> running{at} = {identity};"
        yield (
            f"along_row<{tile}, {columns} % {tile}, ({columns} >= {tile})>"
            "(task, [&](int64_t column, auto width) __attribute__((always_inline)) {"
        )
        yield "  constexpr int W = decltype(width)::value;"
        for at in sweep.inherited:
            yield f"  const Lanes<W> v{at} = load<W>(kept{at} + column);"
        for at in sweep.along:
            yield f"  {self._for_tile(at)}"
            if at in self.carried:
                yield f"  store<W>(kept{at} + column, v{at});"
        yield "});"

    def _total(self, at: int) -> str:
        return f"folded<op_{self._instructions[at].op}>(running{at})"

    def _for_tile(self, at: int) -> str:
        i = self._instructions[at]
        operands = arguments(i)
        if i.action is Action.MAP:
            function = (
                "map_call" if calls_library(i) else "map_exp" if str(i.op) == "exp" else "map"
            )
            value, to = f"{function}<op_{i.op}, W>({operands})", rounding(i)
            if to and self._has_short_nans(i):
                to += ", true"
            return f"const Lanes<W> v{at} = {f'rounded<{to}>({value})' if to else value};"
        if i.action is Action.FOLD:
            return f"fold<op_{i.op}>(running{at}, Lanes<W>({operands}));"
        if i.action is Action.TALLY:
            return f"store<W>(p{at} + column, load<W>(p{at} + column) + {operands});"
        assert i.access is not None
        offset, step = self._address(i.access)
        first = f"p{at} + {offset.format(column='column')}"
        each = f"[&](int i) {{ return p{at} + {offset.format(column='(column + i)')}; }}"
        if i.action is Action.STORE:
            return (
                f"store<W>({first}, {operands});"
                if step == 1
                else f"scatter<W>({each}, {operands});"
            )
        value = {0: f"widen(*({first}))", 1: f"load<W>({first})"}.get(step, f"gather<W>({each})")
        return f"const Lanes<W> v{at} = {value};"

    def _has_short_nans(self, i: Instruction) -> bool:
        """Return whether a map can only give the default NaN, or that of a bfloat16 operand."""
        operands = (self._instructions[x] for x in i.operands if isinstance(x, int))
        return i.op in _ARITHMETIC and all(x.dtype == BFLOAT16 for x in operands)

    def _address(self, access: Access) -> tuple[str, int]:
        """Return an offset's template over `{column}`, and its step in a tile, or -1 if uneven."""
        columns = self._kernel.columns
        if (parts := split(access.axes, columns)) is not None:
            return f"{position(parts[0], 'row')} + {{column}} * {parts[1]}", parts[1]
        run, step = access.axes[-1]
        offset = position(access.axes, f"(row * {columns} + {{column}})")
        return offset, step if run % TILE == columns % TILE == 0 else -1
