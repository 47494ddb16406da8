"""Keep a buffer's memory true to its tracer, or else put it out of reach.

C code reads an array's memory without asking. That is harmless while the memory has the right
values and no gradient is at stake. After that the arrays are emptied, so that such a read raises.
"""

import math
import weakref
from typing import Any, NoReturn

import numpy as np

from amp.base.errors import TracingError
from amp.base.formats import is_inexact
from amp.base.sites import caller
from amp.tracing.box import Box
from amp.tracing.context import Region
from amp.tracing.term import Term

_MOST_TRIPWIRES = 1 << 20
_PRUNE_EVERY = 1024
_OPERATORS = "add sub mul truediv floordiv mod pow matmul"
_READS = "abs bool complex eq float ge gt index int le lt ne neg pos"


class Memory:
    """A buffer and its views share one of these, which is told of each write to their tracer."""

    __slots__ = ("_arrays", "is_cut_off", "is_followed", "loan", "region")

    def __init__(self, region: Region, loan: weakref.ref[Any] | None, is_followed: bool) -> None:
        self.region = region
        self.loan = loan
        """It lives while any array is on the memory. It is None if the tracer owns the memory."""
        self.is_followed = is_followed
        """Its values came from the trace, so ops on them are traced too."""
        self.is_cut_off = False
        """Only the tracer has the values."""
        self._arrays: list[weakref.ref[Any]] = []

    def add(self, array: np.ndarray) -> None:
        if len(self._arrays) % _PRUNE_EVERY == _PRUNE_EVERY - 1:
            self._arrays = list(map(weakref.ref, self.arrays()))
        self._arrays.append(weakref.ref(array))

    def arrays(self) -> list[Any]:
        """Return the buffers that are on this memory."""
        return [x for ref in self._arrays if (x := ref()) is not None and x.memory is self]

    def before_write(self, root: Box, value: Term) -> None:
        """Cut the memory off, unless the write will reach it and brings nothing but numbers."""
        region = root.current_region
        call = region.call
        if self.is_cut_off or not call.running:
            return
        if self.loan is not None and not (call.recording or call.notes or value.open_tapes()):
            self.is_followed |= region.scope.policy is not None
            return
        if (home := root.home if self.loan else None) is not None:
            if root._term.data is home or differs(home, root._term.data):
                root._term = Term(home.copy("K"))
            root.home, root.loans = None, (*root.loans, self.loan)
        self.is_cut_off = self.is_followed = True
        self.region.call.cut_off.append(self)
        for array in self.arrays():
            _empty(array)
        # A pointer that C code has kept must not show the old values. A view refuses the write.
        is_abandoned = self.loan is not None and self.loan() is None
        if is_abandoned and home is not None and is_inexact(home.dtype) and home.flags.writeable:
            home.fill(np.nan)

    def restore(self) -> None:
        """Give the arrays that outlive the call their values, each in memory of its own."""
        for array, value in [(x, x.last_value()) for x in self.arrays()]:
            set_contents(array, value)
        self.is_cut_off = False


def differs(memory: np.ndarray, data: np.ndarray) -> bool:
    """Return whether something other than the trace has written to `memory`, a copy of `data`."""
    with np.errstate(all="ignore"):
        return memory.astype(data.dtype, copy=False).tobytes() != data.tobytes()


def set_contents(array: np.ndarray, contents: np.ndarray) -> None:
    """Turn `array` into a copy of `contents`, with its shape and dtype, as unpickling does."""
    np.ndarray.__setstate__(array, contents.__reduce__()[2])  # type: ignore[arg-type]


def _empty(array: np.ndarray) -> None:
    """Fill `array` with tripwires. A huge one keeps its rank but not its shape, to save time."""
    shape = np.ndarray.view(array, np.ndarray).shape
    if math.prod(shape) > _MOST_TRIPWIRES:
        shape = tuple(min(n, 2) for n in shape)
    tripwires = [_Tripwire()] * math.prod(shape)
    np.ndarray.__setstate__(array, (1, shape, np.dtype(object), False, tripwires))  # type: ignore[arg-type]


def refuse_plain_read(*_: object) -> NoReturn:
    problem = "an array that holds traced values is read as a plain one here"
    remedy = (
        "Write `plain @ x` for `plain.dot(x)`. To write it into another array, make that one in "
        "the traced function, or pass it as an argument. Give a library's function a gradient with "
        "amp.custom_vjp."
    )
    raise TracingError(caller().explain(problem, remedy))


class _Tripwire:
    """This is each element of an emptied array. Any use of it raises, with the user's line."""

    def __getattr__(self, name: str) -> Any:  # `np.exp` of an object calls its method `exp`
        return object.__getattribute__(self, name) if name.startswith("_") else refuse_plain_read


for _name in (*_READS.split(), *(side + op for op in _OPERATORS.split() for side in ("", "r"))):
    setattr(_Tripwire, f"__{_name}__", refuse_plain_read)
