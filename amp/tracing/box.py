"""A box is the state of a tracer: the term that it holds now, and what it is a view of."""

from dataclasses import dataclass
from typing import Any, NoReturn, Self

import numpy as np

from amp.base.errors import TracingError
from amp.base.formats import Array
from amp.base.sites import caller
from amp.primitives import Primitive
from amp.tracing.context import REGION, Region, inherited_region
from amp.tracing.term import Term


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

    __slots__ = ("_term", "home", "loans", "lock", "origin", "region")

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

    @property
    def term(self) -> Term:
        """The current value. A view whose root has been written to is first taken again."""
        if self.region.call.expired:
            refuse_expired("this array")
        origin = self.origin
        if origin is not None and origin.seen is not origin.root._term:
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
        return self.current_region.scope.reported(self.term.data.dtype)


def refuse_expired(what: str) -> NoReturn:
    problem = f"{what} was made while amp.compile recorded a function, and has no value"
    raise TracingError(caller().explain(problem, "Return it, or store it in an argument."))
