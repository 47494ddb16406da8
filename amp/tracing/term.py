"""A term is an array at one moment, with the tapes and the graph value that go with it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from amp.base.devices import on_device
from amp.base.formats import MINIFLOATS, Array, is_inexact, is_numeric
from amp.ir.graph import Value
from amp.passes.decisions import describe
from amp.passes.recipes import Grid
from amp.tracing.tape import Tape

_NUMBER_DTYPES = {kind: np.dtype(kind) for kind in (bool, int, float, complex)}


class Term:
    """A term never changes. A write to a tracer gives that tracer a new term."""

    __slots__ = ("borrowed", "data", "derived", "grid", "operand", "tapes", "value")

    def __init__(self, data: Array, borrowed: Any = False, operand: Any = None) -> None:
        self.data = data
        self.borrowed = borrowed
        """The user can write to `data` behind our back, so it is copied if it has to be kept.

        In place of True it may be an object of `working_copies.py`, whose `keep` saves that copy.
        """
        self.operand: tuple[Any, ...] = operand or (data.dtype, data.ndim)
        """The fields of the `Operand` that the precision rule is given."""
        self.value: Value | None = None
        self.tapes: tuple[Tape, ...] = ()
        self.derived: dict[Any, Term] | None = None
        """Its casts and transposes, so that a weight that is used in a loop is cast once."""
        self.grid: Grid | None = None

    @property
    def dtype(self) -> np.dtype:
        return self.operand[0]

    def identity(self) -> Value:
        """Return the value that stands for this term in tapes and graphs."""
        if self.value is None:
            self.value = Value(getattr(self.data, "shape", ()), self.dtype)
        return self.value

    def open_tapes(self) -> list[Tape]:
        """Return the tapes of the gradients that flow through this term, outermost first."""
        return [tape for tape in self.tapes if tape.open]

    def holding(self, data: Array) -> "Term":
        """Return a term for the same value, held in another array."""
        term = Term(data)
        term.value, term.tapes, term.grid = self.value, self.tapes, self.grid
        return term


class Literal(Term):
    """A literal is an untraced operand on the host, whose values the precision rule may read."""

    __slots__ = ()


class Scalar(Literal):
    """A scalar is a literal of rank 0."""

    __slots__ = ()


class Vector(Literal):
    """A vector is a literal of rank 1. Higher ranks choose their op's dtype, so are not read."""

    __slots__ = ()


class Dropped(Term):
    """`recompute` has freed the array of this term. `restore` brings it back when it is read."""

    __slots__ = ("restore",)

    def __init__(self, term: Term, restore: Callable[[], None]) -> None:
        super().__init__(None, False, term.operand)
        del self.data
        self.value, self.tapes, self.restore = term.identity(), term.tapes, restore

    def __getattr__(self, name: str) -> Array:
        if name != "data":
            raise AttributeError(name)
        self.restore()
        return self.data


class Deferring:
    """A tracer leaves an op to an operand of this class."""

    __slots__ = ()


class Proxy(np.ndarray, Deferring):
    """A proxy is a real array that may stand for a tracer. `idioms/buffer.py` has the one kind."""

    is_followed: Any
    """Whether it stands for a tracer now."""

    def resolved(self) -> Array:
        """Return its tracer if it is followed, and else a plain array on its memory."""
        raise NotImplementedError

    def writable(self) -> Array:
        """Do as `resolved`, but make it a tracer if traced values could be written to it."""
        raise NotImplementedError

    def released(self) -> Array:
        """Return what it is outside the call that made it."""
        raise NotImplementedError


def resolved(x: Any) -> Any:
    return x.resolved() if isinstance(x, Proxy) else x


def constant(x: Any) -> Term:
    """Return the term for an operand that is not a tracer."""
    dtype = _NUMBER_DTYPES.get(type(x))
    if dtype is not None:
        return Scalar(x, False, (dtype, 0, x, True))
    if on_device(x):  # even at rank 0 its value is not read, since that would wait for it
        return Term(x, borrowed=True)
    if getattr(x, "dtype", None) in MINIFLOATS:
        return Term(x, borrowed=True)
    if not isinstance(x, np.generic):
        if type(x) is not np.ndarray and isinstance(x, np.ndarray) and not is_plain_array(x):
            if isinstance(x, Proxy) and x.is_followed:
                return x.resolved().term
            raise TypeError(f"amp cannot trace a {type(x).__name__} of dtype {x.dtype}")
        x = np.asarray(x)
    if not is_numeric(x.dtype):
        raise TypeError(f"expected numbers, got an operand of dtype {x.dtype}")
    if not x.dtype.isnative:
        x = x.astype(x.dtype.newbyteorder())
    if x.ndim == 1 and x.dtype.kind != "b":
        return Vector(x, borrowed=True)
    if x.ndim:
        return Term(x, borrowed=True)
    return Scalar(x[()], False, describe(x.dtype, 0, x))


def is_host_float(x: Array) -> bool:
    """Return whether `x` is a NumPy array of floats, and more than a scalar."""
    return isinstance(x, np.ndarray) and x.ndim > 0 and is_inexact(x.dtype)


def is_plain_array(x: object) -> bool:
    """Return whether `x` is a numeric array, and no subclass that redefines the operators."""
    is_plain = type(x) is np.ndarray or type(x) is np.memmap or on_device(x)
    is_plain = is_plain or (issubclass(type(x), Proxy) and not x.is_followed)  # type: ignore[attr-defined]
    return is_plain and is_numeric(x.dtype)  # type: ignore[attr-defined]
