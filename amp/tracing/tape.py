"""`Tape`: the ops that one gradient flows through, and what their rules need."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from amp.base.devices import on_device
from amp.base.formats import Array
from amp.base.sites import Site
from amp.passes.autodiff import CustomStep, Step
from amp.primitives import Primitive
from amp.tracing.context import OUTSIDE
from amp.tracing.term import Dropped, Term
from amp.tracing.tracer import Tracer

_serial = itertools.count()


class Tape:
    """Terms carry their tapes, so a gradient follows the data into any thread or closure."""

    __slots__ = ("open", "serial", "steps")

    def __init__(self) -> None:
        self.open = True
        self.serial = next(_serial)
        """Of two open tapes, the later one is nested in the earlier."""
        self.steps: list[Step | CustomStep] = []

    def record(
        self, op: Primitive, terms: Sequence[Term], attrs: dict[str, Any], out: Term, site: Site
    ) -> None:
        flowing = tuple([self in term.tapes for term in terms])
        differentiated, needs = _requirements(op, flowing)
        if not any(differentiated):
            return
        out.tapes += (self,)
        output = out.identity()
        saved = dict(attrs)
        for name, position in needs:
            if position is not None:
                saved[name] = keep(terms[position])
            elif name == "out":
                saved[name] = keep(out)
            elif name in ("indices", "values"):
                saved[name] = tuple(map(keep, terms[len(op.operands) :]))
            elif name == "shapes":
                saved[name] = [np.shape(term.data) for term in terms]
        inputs = [t.value if wanted else None for t, wanted in zip(terms, differentiated)]  # noqa: B905
        self.steps.append(Step(op, inputs, output, saved, site))

    def detach(self, *arrays: np.ndarray) -> None:
        """Copy whatever was saved from these arrays, which may be overwritten."""
        owners = {id(owner(array)) for array in arrays}
        copies: dict[Term, Term] = {}
        for step in self.steps:
            for item in step.saved.values():
                for kept in item if type(item) is tuple else (item,):
                    if type(kept) is not Tracer or isinstance(term := kept.term, Dropped):
                        continue
                    if id(owner(term.data)) in owners:
                        if term not in copies:
                            copies[term] = term.holding(term.data.copy("K"))
                        kept._term = copies[term]


def owner(array: Array) -> Any:
    if on_device(array):
        return array.data.mem
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


@functools.lru_cache(maxsize=1024)
def _requirements(
    op: Primitive, flowing: tuple[bool, ...]
) -> tuple[list[bool], list[tuple[str, int | None]]]:
    """Which operands get a gradient, and what those rules name, with each operand's position."""
    rules = [op.gradient(position) if flows else None for position, flows in enumerate(flowing)]
    names = {name for rule in rules if rule for name in rule.needs}
    needs = [(name, op.operands.index(name) if name in op.operands else None) for name in names]
    return [rule is not None for rule in rules], needs


def keep(term: Term) -> Any:
    """What a gradient rule is given for `term`, safe from later writes."""
    if not hasattr(term.data, "dtype"):
        return term.data
    return Tracer(term.holding(term.data.copy("K")) if term.borrowed else term, OUTSIDE)
