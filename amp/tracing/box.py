"""A box is the state of a tracer: the term that it holds now, and what it is a view of."""

import sys
from dataclasses import dataclass
from typing import Any, NoReturn, Self

import numpy as np

from amp.base.errors import TracingError
from amp.base.formats import COMPLEX64, FLOAT32, Array
from amp.base.sites import caller
from amp.ir.graph import Assumption
from amp.policy.scope import PLAIN, Scope
from amp.primitives import Primitive
from amp.primitives.movement import identity
from amp.tracing.context import REGION, Region, TracedCall, inherited_region
from amp.tracing.term import Term

_SINGLE = {np.dtype(np.float64): FLOAT32, np.dtype(np.complex128): COMPLEX64}


@dataclass(slots=True)
class Origin:
    """An origin says how a view was taken, so that it can be taken again, or written through."""

    op: Primitive
    parent: Any
    """The tracer that `op` was applied to."""
    indices: tuple[Array, ...]
    attrs: dict[str, Any]
    root: Any
    """The tracer at the end of the chain of parents."""
    seen: Term
    """The root's term when the view was taken."""


class Box:
    """A write puts a new term in the box. `Tracer` adds NumPy's interface to it."""

    __slots__ = ("_term", "home", "loans", "lock", "origin", "region", "watchers")

    def __init__(self, term: Term, region: Region) -> None:
        self._term = term
        self.region = region
        self.origin: Origin | None = None
        self.home: np.ndarray | None = None
        """The caller's array, which writes must reach."""
        self.lock = ""
        """Why it cannot be written to, if it cannot."""
        self.loans: tuple[Any, ...] = ()
        """Weak references to the plain arrays that were made of it."""
        self.watchers: tuple[Any, ...] = ()
        """The memory of each buffer that stands for it, which is told before each write."""

    @property
    def term(self) -> Term:
        """The current value. A view whose root has been written to is first taken again."""
        call = self.region.call
        if call.expired:
            refuse_expired("this array")
        if call.recording or call.notes:
            _check_thread(call)
        origin = self.origin
        if origin is not None and origin.seen is not origin.root._term:
            if origin.op is identity:  # it is a cast that did nothing, and now shows a write
                origin.parent.assume_dtype()
            view = origin.op(origin.parent, *origin.indices, **origin.attrs)
            self._term = view._term if isinstance(view, Box) else Term(view)
            origin.seen = origin.root._term
        return self._term

    @property
    def root(self) -> Self:
        """The tracer that this is a view of, or else itself."""
        return self if self.origin is None else self.origin.root

    @property
    def current_region(self) -> Region:
        return REGION.get() or inherited_region(self.region.call)

    @property
    def dtype(self) -> np.dtype:
        """Under autocast every float reports float32, so no code can depend on the choice."""
        region, dtype = self.current_region, self.term.data.dtype
        if region.scope.policy is not None:
            return region.scope.reported(dtype)
        if region.call.notes and not sys._getframe(1).f_globals.get("__name__", "").startswith(
            "amp."
        ):
            self.assume_dtype(region.scope, double_as_single=True)
        return dtype

    def assume_dtype(self, scope: Scope | None = None, *, double_as_single: bool = False) -> None:
        """Note for `make_graph` that the code relies on the dtype, or on what `scope` reports."""
        if notes := self.region.call.notes:
            dtype = (scope or PLAIN).reported(self._term.dtype)
            single = _SINGLE.get(dtype, dtype) if double_as_single else dtype
            notes.assumptions.append(
                Assumption(self._term.identity(), (dtype, single), scope, caller())
            )


def _check_thread(call: TracedCall) -> None:
    """Object to a tracer's use in another thread, where the graph would miss its ops."""
    region = REGION.get()
    if call.notes and (region is None or region.call is not call):
        call.notes.forbid_calls("a traced array is used in another thread here")
    if call.recording and region and region.call is not call:
        problem = "another thread begins a traced call on this array, which cannot be compiled"
        raise TracingError(
            caller().explain(problem, "Make the call in the compiled function's thread.")
        )


def refuse_expired(what: str) -> NoReturn:
    problem = f"{what} was made while amp.compile recorded a function, and has no value"
    raise TracingError(caller().explain(problem, "Return it, or store it in an argument."))
