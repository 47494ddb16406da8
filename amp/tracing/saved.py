"""Find the arrays that a tape has saved, and protect them from writes."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from amp.base.devices import on_device
from amp.base.formats import Array
from amp.passes.autodiff import CustomStep, Step
from amp.tracing.box import Box
from amp.tracing.tape import Tape
from amp.tracing.term import Dropped, Term


def saved_by(steps: Sequence[Step | CustomStep]) -> Iterator[Box]:
    """Yield the tracer of each array that these steps have saved."""
    for step in steps:
        for item in step.saved.values():
            yield from (x for x in (item if type(item) is tuple else (item,)) if isinstance(x, Box))


def detach(tape: Tape, *arrays: Array) -> None:
    """Copy whatever the tape has saved from these arrays, which may be about to be overwritten."""
    owners = {id(owner(array)) for array in arrays}
    copies: dict[Term, Term] = {}
    for kept in saved_by(tape.steps):
        if not isinstance(term := kept.term, Dropped) and id(owner(term.data)) in owners:
            if term not in copies:
                copies[term] = term.holding(term.data.copy("K"))
            kept._term = copies[term]


def owner(array: Array) -> Any:
    """Return the object that owns the memory of `array`."""
    if on_device(array):
        return array.data.mem
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array
