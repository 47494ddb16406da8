"""Follow the arithmetic on traced integers, to find the length of a slice such as `t : t + 4`.

Each integer of rank 0 is written as a sum of unknowns with whole coefficients, plus a constant. An
unknown is an argument, or the result of any other op, so `t % 8 + 4` is also 4 more than `t % 8`.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

from amp.primitives import Primitive
from amp.primitives.elementwise import add, multiply, negative, subtract
from amp.tracing.context import TracedCall
from amp.tracing.term import Term

Sum = dict[Hashable, int]
"""A sum maps each unknown to its coefficient, which is not 0, and None to the constant."""


def is_integer(term: Term) -> bool:
    return term.dtype.kind in "iu" and not getattr(term.data, "ndim", 0)


def varies(term: Term, call: TracedCall) -> bool:
    """Return whether a graph is being made, in which `term` depends on the arguments."""
    if call.recording is not None:
        return call.recording.is_unknown(term)
    return call.notes is not None and term.value in call.notes.variable


def note(
    op: Primitive, terms: Sequence[Term], attrs: dict[str, Any], out: Term, call: TracedCall
) -> None:
    """Note the sum that `out`, an integer of rank 0, stands for."""
    sums = [_sum_of(term, call) for term in terms]
    factors = [x.get(None, 0) for x in sums if x.keys() <= {None}]
    if op is add:
        total = _combined((1, sums[0]), (1, sums[1]))
    elif op is subtract:
        total = _combined((1, sums[0]), (-1, sums[1]))
    elif op is negative:
        total = _combined((-1, sums[0]))
    elif op is multiply and factors:
        total = _combined((factors[0], sums[sums[0].keys() <= {None}]))
    else:
        total = {(op, repr(attrs), *(frozenset(x.items()) for x in sums)): 1}
    call.sums[out.identity()] = total


def difference(start: Term, stop: Term, call: TracedCall) -> int | None:
    """Return `stop - start` if that is the same at every call, barring overflow, and else None."""
    total = _combined((1, _sum_of(stop, call)), (-1, _sum_of(start, call)))
    return total.get(None, 0) if total.keys() <= {None} else None


def _sum_of(term: Term, call: TracedCall) -> Sum:
    if is_integer(term) and not varies(term, call):
        return _combined((int(term.data), {None: 1}))
    return call.sums.get(term.identity(), {term.identity(): 1})


def _combined(*multiples: tuple[int, Sum]) -> Sum:
    total: Counter[Hashable] = Counter()
    for factor, parts in multiples:
        total.update({key: factor * n for key, n in parts.items()})
    return {key: n for key, n in total.items() if n}
