"""Put an op on a tape, and save the arrays that its gradient rules need."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from amp.base.sites import Site
from amp.passes.autodiff import Step
from amp.primitives import Primitive
from amp.tracing.context import OUTSIDE
from amp.tracing.tape import Tape
from amp.tracing.term import Term
from amp.tracing.tracer import Tracer


def flows_through(tape: Tape, op: Primitive, terms: Sequence[Term]) -> bool:
    """Return whether the gradient of `tape` flows from one of these operands to the result."""
    return any(_requirements(op, tuple([tape in term.tapes for term in terms]))[0])


def meet(closed: Tape, op: Primitive, terms: Sequence[Term], tapes: Sequence[Tape]) -> None:
    """Tell the open ones among `tapes` that a gradient ends at an operand from a closed tape."""
    for tape in tapes:
        if tape.open and closed not in tapes and flows_through(closed, op, terms):
            tape.met.add(closed)


def add_step(
    tape: Tape,
    op: Primitive,
    terms: Sequence[Term],
    attrs: Mapping[str, Any],
    out: Term,
    site: Site,
) -> bool:
    """Put the op on `tape` if the gradient flows through it, and return whether it does."""
    differentiated, needs = _requirements(op, tuple([tape in term.tapes for term in terms]))
    if not any(differentiated):
        return False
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
    tape.steps.append(Step(op, inputs, output, saved, site))
    return True


def keep(term: Term) -> Any:
    """Return what a gradient rule is given for `term`, which is safe from later writes."""
    if not hasattr(term.data, "dtype"):
        return term.data
    if lender := term.borrowed:
        term = term.holding(term.data.copy("K")) if lender is True else lender.keep(term)
    return Tracer(term, OUTSIDE)


@functools.lru_cache(maxsize=1024)
def _requirements(
    op: Primitive, flowing: tuple[bool, ...]
) -> tuple[list[bool], list[tuple[str, int | None]]]:
    """Return which operands get a gradient, and the name and position of all their rules need."""
    rules = [op.gradient(position) if flows else None for position, flows in enumerate(flowing)]
    names = {name for rule in rules if rule for name in rule.needs}
    needs = [(name, op.operands.index(name) if name in op.operands else None) for name in names]
    return [rule is not None for rule in rules], needs
