"""Find where the arguments of a differentiated call hold arrays, and which of them it reads."""

from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from amp.base.containers import ATOMS, parts
from amp.ir.graph import Value
from amp.tracing.tape import Tape
from amp.tracing.term import Term
from amp.tracing.tracer import Tracer

Path = tuple[Any, ...]
"""An argument's position or keyword, or None for the function itself, and then keys."""

Gradients = Mapping[Path, Tracer | None]


class Slot(NamedTuple):
    """A slot is a place among the arguments that holds a tracer or a NumPy float."""

    owner: Any
    held: Any
    state: tuple[Any, ...]
    """It changes if the value is replaced or written to, or if its collection grows."""


class Survey:
    """Describes the arguments as they were before the function ran."""

    def __init__(self, tape: Tape, sources: Mapping[Value, Any], arguments: dict[Any, Any]) -> None:
        self.tape, self.sources, self.arguments = tape, sources, arguments
        self.slots = slots_of(arguments)
        self.variables: dict[Path, Any] = {
            path: slot.held._term.value
            for path, slot in self.slots.items()
            if type(slot.held) is Tracer and slot.held._term.value in sources
        }
        self.marks: dict[Path, Tape] = {}
        """A mark is a closed tape on a term, which the open tape meets if an op reads that term."""
        self._marked: list[tuple[Term, Tape]] = []

    def mark(self, paths: Iterable[Path]) -> None:
        """Mark the tracers at these paths. A variable needs no mark, since it has a gradient."""
        for path in paths:
            held = self.slots[path].held
            if type(held) is Tracer and path not in self.variables and path not in self.marks:
                self.marks[path] = mark = Tape()
                mark.open = False
                self._marked.append((held._term, mark))
                held._term.tapes += (mark,)

    def close(self) -> None:
        for term, mark in self._marked:
            term.tapes = tuple(tape for tape in term.tapes if tape is not mark)
        del self.sources, self.arguments, self.slots, self._marked


def slots_of(arguments: dict[Any, Any]) -> dict[Path, Slot]:
    slots: dict[Path, Slot] = {}
    pending: deque[tuple[Path, Any]] = deque([((), arguments)])
    seen = set()
    while pending:
        path, owner = pending.popleft()
        size = len(owner) if isinstance(owner, (dict, list, deque)) else 0
        for key, x in parts(owner):
            if type(x) is Tracer:
                slots[*path, key] = Slot(owner, x, (id(owner), size, x._term))
            elif isinstance(x, np.inexact):
                slots[*path, key] = Slot(owner, x, (id(owner), size, id(x)))
            elif type(x) not in ATOMS and id(x) not in seen:
                seen.add(id(x))
                pending.append(((*path, key), x))
    return slots


def shown(path: Path) -> str:
    """Spell a path as `args[0].w`, `state.w` for a keyword argument, or `self.w`."""
    first = [] if path[0] is None else [f"args[{path[0]}]" if type(path[0]) is int else path[0]]
    return ".".join(map(str, [*first, *path[1:]]))
