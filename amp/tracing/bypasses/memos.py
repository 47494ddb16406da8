"""Notice a function that reads something which was computed from the weights before the call."""

import weakref
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from amp.base.code import memos_of
from amp.base.containers import Attribute
from amp.tracing.bypasses.survey import Gradients, Path, Survey, shown, slots_of
from amp.tracing.context import current_region
from amp.tracing.tape import Tape
from amp.tracing.tracer import Tracer

_REMEDY = (
    "Compute it in each call, or clear it before each gradient. If it is meant as a constant, "
    "compute it from amp.stop_gradient of the weights."
)
_MOST_SCALARS = 256


class _Stored(NamedTuple):
    """Describes a value that a call computed from its variables, and left in an argument."""

    tape: Tape
    is_new: bool
    """It took the place of no array. A running statistic replaces its previous value."""
    alive: Any = None
    """A weak reference, whose callback removes the entry."""


_ARRAYS: dict[int, _Stored] = {}
_SCALARS: dict[tuple[Path, bytes], _Stored] = {}
"""Scalars have no weak references and are copied as they enter, so they are known by value."""


class Memos:
    """A value that the call replaces, or whose collection grows, is state and is never suspected.

    One that is read and kept is a memo if an earlier gradient of the same variables stored it, or
    if its class computes it lazily from a variable that now gets no gradient.
    """

    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        self._stored: dict[Path, _Stored] = {}
        self._computed_from: dict[Path, set[str]] = {}
        for path, (owner, held, _) in survey.slots.items():
            if stored := _stored_as(path, held):
                self._stored[path] = stored
            if type(path[-1]) is Attribute and (lazy := memos_of(owner.__class__)):
                self._computed_from[path] = lazy.get(path[-1].name, set())
        self._suspects = [*self._stored, *(p for p, names in self._computed_from.items() if names)]
        survey.mark(self._suspects)

    def close(self) -> None:
        """Clear the suspects that were replaced, and remember what the function stored."""
        tape, before, after = (
            self._survey.tape,
            self._survey.slots,
            slots_of(self._survey.arguments),
        )
        self._suspects = [
            p for p in self._suspects if p in after and after[p].state == before[p].state
        ]
        if current_region().call.recording is not None:
            return
        for path, (_, held, _) in after.items():
            term = held._term if type(held) is Tracer else None
            if term and tape in term.tapes and term.value not in self._survey.sources:
                _remember(path, term.data, _Stored(tape, path not in before))

    def problem(self, gradients: Gradients, met: Collection[Tape]) -> str | None:
        survey = self._survey
        named = {(path, value.shape) for path, value in survey.variables.items()}
        survey.tape.reached = frozenset(x for x in named if gradients[x[0]] is not None)

        def is_same_model(earlier: Tape) -> bool:
            return bool(earlier.reached) and earlier.reached <= named

        def lost_since(earlier: Tape) -> frozenset[Any]:
            return earlier.reached - survey.tape.reached if is_same_model(earlier) else frozenset()

        for path in self._suspects:
            is_traced = path in gradients or path in survey.marks
            is_memo = any(_is_zero(gradients[x]) for x in self._inputs_of(path))
            if (stored := self._stored.get(path)) and is_same_model(stored.tape):
                # No op shows that a plain scalar was read, so it needs both signs.
                signs = (stored.is_new, lost_since(stored.tape))
                is_memo |= any(signs) if is_traced else all(signs)
            if is_memo and self._may_have_read(path, gradients, met):
                return (
                    f"the function reads {shown(path)}, which was computed from the weights "
                    f"before this call, so no gradient reaches them through it. {_REMEDY}"
                )
        for earlier in met:  # a closure or a global keeps the tracer itself, with its tape
            if lost := lost_since(earlier):
                return (
                    f"the gradient of {shown(min(lost, key=str)[0])} is zero, and the function "
                    f"reads an array that it cached in an earlier gradient. {_REMEDY}"
                )
        return None

    def _inputs_of(self, memo: Path) -> list[Path]:
        """Return the variables that the memo's class says it is computed from."""
        depth, names = len(memo) - 1, self._computed_from.get(memo, ())
        return [
            path
            for path in (self._survey.variables if names else ())
            if path[:depth] == memo[:depth] and path != memo and str(path[depth]) in names
        ]

    def _may_have_read(self, path: Path, gradients: Gradients, met: Collection[Tape]) -> bool:
        if path in gradients:
            return not _is_zero(gradients[path])
        return path not in self._survey.marks or self._survey.marks[path] in met


def _is_zero(g: Tracer | None) -> bool:
    """A compiled function gives zeros, and not None, for an array that it does not read."""
    return g is None or (g.region.call.recording is None and not g.term.data.any())


def _stored_as(path: Path, held: Any) -> _Stored | None:
    data = held._term.data if type(held) is Tracer else held
    if isinstance(data, np.generic):
        return _SCALARS.get((path, data.tobytes()))
    return _ARRAYS.get(id(data))


def _remember(path: Path, data: Any, stored: _Stored) -> None:
    if not isinstance(data, np.generic):
        key, forget = id(data), _ARRAYS.pop
        _ARRAYS[key] = stored._replace(alive=weakref.ref(data, lambda _: forget(key, None)))
    elif stored.is_new:
        _SCALARS[path, data.tobytes()] = stored
        for oldest in list(_SCALARS)[:-_MOST_SCALARS]:
            _SCALARS.pop(oldest, None)
