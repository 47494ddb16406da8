"""A buffer is a real array that can take traced values. `np.zeros` returns one in traced code.

It begins as a constant. Once it holds values from the trace it is *followed*, and its ops go to a
tracer. Writes still reach its memory, until `memory.py` cuts that off. `forwarding.py` gives it
the interface of an array.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from amp.base.formats import Array, is_inexact, is_numeric
from amp.tracing import escapes, integers
from amp.tracing.context import REGION, Region
from amp.tracing.idioms.memory import Memory, differs, set_contents
from amp.tracing.term import Proxy, Term
from amp.tracing.tracer import Tracer


class _EqualToNdarray(type):
    """Code that tests `type(x) == np.ndarray` must take the branch that it takes without amp."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is np.ndarray

    __hash__ = type.__hash__  # so that tables which are keyed by type still tell the two apart


class Buffer(Proxy, metaclass=_EqualToNdarray):
    """One that NumPy makes by itself, as `np.array(x, subok=True)` does, stays a plain array."""

    memory: Memory | None = None
    _data: Any = None
    """The array that owns the memory. C code may still point into it after it is cut off."""
    _source: "tuple[Buffer, Callable[[Array], Array]] | None" = None
    """A view has the buffer that it was taken of, and the function that took it."""
    _tracer: Any = None

    __class__ = property(lambda self: np.ndarray)

    @property
    def is_followed(self) -> bool:
        memory = self.memory
        if memory is None or not memory.is_followed:
            return False
        return memory.is_cut_off or memory.region.call.running

    @property
    def is_cut_off(self) -> bool:
        return self.memory is not None and self.memory.is_cut_off

    @property
    def is_open(self) -> bool:
        """Whether the current call made it. To any other call it is a plain array."""
        region, memory = REGION.get(), self.memory
        return region is not None and memory is not None and memory.region.call is region.call

    def resolved(self) -> Array:
        return self.traced() if self.is_followed else self.plain()

    def writable(self) -> Array:
        return self.traced() if self.is_followed or self.is_open else self.plain()

    def released(self) -> Array:
        if self.memory is None or not self.is_open:
            return self
        return self._data if self._source is None and self.memory.loan else self.plain()

    def plain(self) -> np.ndarray:
        return np.ndarray.view(self, np.ndarray)

    def readable(self) -> Array:
        """Return the plain array, unless only the tracer has the values."""
        return self.tracer() if self.is_cut_off else self.plain()

    def tracer(self) -> Tracer:
        """Return the tracer. It may lack what was written straight to the memory."""
        if self._tracer is None and self._source is not None:
            self._tracer = self._source[1](self._source[0].tracer())
        elif self._tracer is None:
            self._hold(Term(self._data, borrowed=True))
        return self._tracer

    def traced(self) -> Tracer:
        """Return the tracer, once it has caught up with what was written straight to the memory."""
        tracer = self.tracer()
        if self.memory is not None and self.memory.loan and not self.memory.is_cut_off:
            root = tracer.root
            if root._term.data is root.home or differs(self.plain(), tracer.term.data):
                root._term = Term(root.home, borrowed=True)
        return tracer

    def element(self, index: Any, plain: Array) -> Tracer:
        """Return the tracer of a copy, `plain`, that an index picks. Only that part is compared."""
        tracer = self.tracer()
        if tracer.root._term.data is not tracer.root.home:
            picked = tracer[index]
            if not differs(np.asarray(plain), np.asarray(picked.term.data)):
                return picked
        return self.traced()[index]

    def described(self, name: str) -> Any:
        """Return the dtype, the item size or the strides that it had before it was cut off."""
        tracer, dtype = self.tracer(), self._data.dtype
        if name == "strides":
            return tuple(stride // tracer.itemsize * dtype.itemsize for stride in tracer.strides)
        return dtype if name == "dtype" else dtype.itemsize

    def last_value(self) -> np.ndarray:
        """Return the values in the dtype of the memory, without running an op of the trace."""
        if self._source is not None:
            return np.asarray(self._source[1](self._source[0].last_value()))
        return np.asarray(self.tracer().term.data, self._data.dtype)

    def viewed(self, view: np.ndarray, take: Callable[[Array], Array]) -> Array:
        """Return the buffer for a plain view of this one, which `take` made and can make again."""
        if self.memory is None or not self.memory.region.call.running:
            return view
        taken = _on(self.memory, view, self._data)
        taken._source = (self, take)
        return taken

    def set_shape(self, shape: Any) -> None:
        if self.is_cut_off:
            escapes.refuse_new_shape(self.tracer(), shape)
        before = self.viewed(self.plain(), lambda x: x)
        vars(np.ndarray)["shape"].__set__(self, shape)
        if (
            self.memory is not None and type(before) is Buffer
        ):  # It takes our place among the views.
            before._source, before._tracer = self._source, self._tracer
            for view in self.memory.arrays():
                if view._source is not None and view._source[0] is self:
                    view._source = (before, view._source[1])
            self._source, self._tracer = (before, operator.methodcaller("reshape", shape)), None

    def resize(self, *shape: Any, refcheck: bool = True) -> None:
        """Resize it as NumPy does. It is then a plain array, in memory of its own."""
        resized = np.array(self.readable())
        resized.resize(*shape, refcheck=False)
        set_contents(self, resized)
        self.memory = None

    def _hold(self, term: Term) -> None:
        assert self.memory is not None
        self._tracer = Tracer(term, self.memory.region)
        self._tracer.home, self._tracer.watchers = self._data, (self.memory,)


def adopted(x: Any, is_followed: bool = False) -> Any:
    """Return a new array as a buffer, if it is one that traced values might be written to."""
    region = REGION.get()
    if type(x) is not np.ndarray or region is None or not is_numeric(x.dtype):
        return x
    if not (is_inexact(x.dtype) or region.call.recording or region.call.notes):
        return x
    return _around(x, region, is_followed)


def copied(result: Tracer, dtype: np.dtype, *, is_asked: bool) -> Buffer:
    """Return a buffer of `dtype` for a new result that carries no gradient.

    If the user asked for float64 it is a constant, so that ops on it stay in float64. An audit
    follows a matrix all the same, as a gradient or `compile` would.
    """
    region = result.current_region
    if is_asked and dtype == np.float64 and not (region.scope.imposed and result.ndim > 1):
        return _around(np.array(result.term.data, dtype), region, is_followed=False)
    buffer = _around(np.array(result.term.data, dtype), region, _is_autocast(result))
    buffer._hold(result.term)
    return buffer


def lent(tracer: Tracer) -> Buffer:
    """Return a buffer that stands for a tracer with no gradient. C code cannot write to it."""
    memory, root = Memory(tracer.current_region, None, _is_autocast(tracer)), tracer.root
    data = tracer.term.data.astype(tracer.dtype, copy=False)
    buffer = _on(memory, escapes.lend(tracer, data), data)
    buffer._tracer = tracer
    root.watchers = (*(x for x in root.watchers if x.loan or x.arrays()), memory)
    return buffer


def needs_tracer(x: Any) -> bool:
    """Return whether a plain array of these values would lose a gradient, or an edge of a graph."""
    if type(x) is not Tracer:
        return type(x) is Buffer and x.is_cut_off
    term = x.term
    return bool(term.open_tapes()) or integers.varies(term, x.current_region.call)


def _is_autocast(x: Tracer) -> bool:
    return x.current_region.scope.policy is not None and is_inexact(x.term.dtype)


def _around(data: np.ndarray, region: Region, is_followed: bool) -> Buffer:
    view, loan = escapes.loaned(data, is_read_only=False)
    return _on(Memory(region, loan, is_followed), view, data)


def _on(memory: Memory, array: np.ndarray, data: np.ndarray) -> Buffer:
    buffer = array.view(Buffer)
    buffer.memory, buffer._data = memory, data
    memory.add(buffer)
    return buffer
