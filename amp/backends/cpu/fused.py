"""Writes the C++ of a fused kernel: for each row, a loop over tiles for each of its passes."""

from collections.abc import Iterator
from typing import NamedTuple

from amp.backends.fused_source import (
    Sweep,
    calls_library,
    carried,
    element_type,
    position,
    rounded,
    rounding,
    row_passes,
    scalar_map,
    spelt,
)
from amp.ir.plan import Access, Action, Kernel, split

TILE = 32
"""The same for every instruction set. It divides `kColumnStep` in kernels/cpu/gemm.h."""

PREAMBLE = '#include "cpu/fused.h"\n\nusing namespace amp;\nusing namespace amp::fused;\n\n'
EXPORT = 'extern "C" __attribute__((visibility("default"))) void'


class KernelSource(NamedTuple):
    text: str
    """A function from its parameter list on. It does not depend on the number of rows."""
    operands: list[Access]
    scratch: int
    """The floats that a thread needs."""


def kernel_source(kernel: Kernel) -> KernelSource:
    writer = _CppWriter(kernel)
    text = "\n".join(["(char* const* operands, const Task& task) {", *writer.body(), "}\n"])
    return KernelSource(text, kernel.accesses(*Action), len(writer.carried) * writer.pitch)


class _CppWriter:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel, self._instructions = kernel, kernel.instructions
        self._passes = row_passes(kernel)
        self.carried = carried(self._passes)
        self.pitch = kernel.columns + -kernel.columns % TILE

    def body(self) -> Iterator[str]:
        in_memory = [(at, i) for at, i in enumerate(self._instructions) if i.access]
        for slot, (at, i) in enumerate(in_memory):
            element = "const " * (i.action is Action.LOAD) + element_type(i.dtype)
            block = f" + task.block * {self._kernel.columns}" * (i.action is Action.TALLY)
            yield f"  auto* const p{at} = reinterpret_cast<{element}*>(operands[{slot}]){block};"
            if block:
                yield f"  for (auto i = task.first_column; i < task.end_column; ++i) p{at}[i] = 0;"
        for slot, at in enumerate(self.carried):
            yield f"  float* const kept{at} = task.scratch + {slot * self.pitch};"
        yield "  for (int64_t row = task.first_row, end = task.end_row; row < end; ++row) {"
        for each in self._passes:
            yield from (f"    {line}" for line in self._pass(each))
        yield "  }"

    def _pass(self, each: Sweep) -> Iterator[str]:
        yield from map(self._for_row, each.before)
        if not each.along:
            return
        columns = self._kernel.columns
        for at, i in each.folds:
            yield f"Lanes<{min(columns, TILE)}> running{at} = op_{i.op.name}::identity();"
        yield (
            f"along_row<{TILE}, {columns % TILE}, {str(columns >= TILE).lower()}>"
            "(task, [&](int64_t column, auto width) __attribute__((always_inline)) {"
        )
        yield "  constexpr int W = decltype(width)::value;"
        for at in each.inherited:
            yield f"  const Lanes<W> v{at} = load<W>(kept{at} + column);"
        for at in each.along:
            yield f"  {self._for_tile(at)}"
            if at in self.carried:
                yield f"  store<W>(kept{at} + column, v{at});"
        yield "});"
        for at, i in each.folds:
            yield f"const float v{at} = {rounded(i, f'folded<op_{i.op.name}>(running{at})')};"

    def _for_row(self, at: int) -> str:
        i = self._instructions[at]
        operands = ", ".join(map(spelt, i.operands))
        if i.access is None:
            return f"const float v{at} = {scalar_map(i)};"
        element = f"p{at}[{position(i.access.axes, 'row')}]"
        if i.action is Action.LOAD:
            return f"const float v{at} = widen({element});"
        return f"{element} = narrow<{element_type(i.dtype)}>({operands});"

    def _for_tile(self, at: int) -> str:
        i = self._instructions[at]
        operands = ", ".join(map(spelt, i.operands))
        if i.action is Action.MAP:
            function = "map_call" if calls_library(i) else "map"
            value, to = f"{function}<op_{i.op.name}, W>({operands})", rounding(i)
            return f"const Lanes<W> v{at} = {f'rounded<{to}>({value})' if to else value};"
        if i.action is Action.FOLD:
            return f"fold<op_{i.op.name}>(running{at}, Lanes<W>({operands}));"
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

    def _address(self, access: Access) -> tuple[str, int]:
        """An element's offset, with a gap for its column, and the step within a tile (else -1)."""
        columns = self._kernel.columns
        if (parts := split(access.axes, columns)) is not None:
            return f"{position(parts[0], 'row')} + {{column}} * {parts[1]}", parts[1]
        run, step = access.axes[-1]
        offset = position(access.axes, f"(row * {columns} + {{column}})")
        return offset, step if run % TILE == columns % TILE == 0 else -1
