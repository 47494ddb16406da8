"""Find out whether the values that a compiled function reads by itself have changed.

Such numbers and arrays, in closures, globals and classes, become constants of the graph or decide
its shape, perhaps after Python has computed with them unseen. A change calls for a new recording.
"""

import functools
import gc
import itertools
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import MethodType
from typing import Any

import numpy as np

from amp.base.containers import ATOMS, children_of, parts
from amp.base.devices import is_array, to_host
from amp.compiling.links import Link
from amp.compiling.reach import Reach
from amp.tracing.idioms import Buffer
from amp.tracing.idioms.interception import original_of
from amp.tracing.tracer import Tracer

_RUN = 1 << 14  # this many elements, copied from an array with gaps, stay in cache


class _Snapshot:
    """A snapshot holds a copy of an array's bytes, or the term that a tracer stood for."""

    def __init__(self, x: Any) -> None:
        self._header = _header(x)
        self._bytes = b"" if type(x) is Tracer else b"".join(run.tobytes() for run in _runs(x))
        self.size = len(self._bytes)

    def matches(self, x: Any) -> bool:
        """Return whether `x` is still the same, bit for bit. A dense host array is not copied."""
        if _header(x) != self._header:
            return False
        start = 0
        for run in () if type(x) is Tracer else _runs(x):
            if not self._bytes.startswith(run, start):  # this is a `memcmp`
                return False
            start += run.nbytes
        return True


_SNAPSHOTS: weakref.WeakValueDictionary[int, _Snapshot] = weakref.WeakValueDictionary()
"""Maps an array's id to its snapshot, so that recordings share one copy."""


class Captures:
    """This holds the state of all that a function reads by itself, to compare with at each call.

    It is made before the function runs, so the function's own writes count as changes.
    """

    def __init__(self, reach: Reach) -> None:
        found = [(name, x) for name, x in reach.found.values() if is_array(x) and not _expired(x)]
        self.arrays = {id(x): x for _, x in found}
        self._contents: list[tuple[str, Callable[[], Any], _Snapshot]] = [
            (name, functools.partial(self.arrays.get, id(x)), _snapshot(x)) for name, x in found
        ]
        self._links, self._summaries = reach.links, reach.summaries
        self._look_ups = [link.look_up for link in reach.links]
        self._values = [link.value for link in reach.links]

    def watch(self, borrowed: Iterable[weakref.ref[Any]]) -> None:
        """Also watch the graph's constants that something else, such as a cache, still holds."""
        refs = {id(ref()): ref for ref in borrowed if ref() is not None}
        if unknown := [ref for key, ref in refs.items() if key not in self.arrays]:
            gc.collect()
        alive = [(ref, x) for ref in unknown if (x := ref()) is not None]
        self._contents += [("an array that it uses", ref, _snapshot(x)) for ref, x in alive]

    def changed(self) -> str | None:
        """Return the name of a value that has changed, appeared or gone, or else None."""
        if (name := self._changed_summary()) is not None:
            return name
        if (link := next(self._moved(), None)) is not None:
            return link.name
        for name, ref, snapshot in self._contents:
            if (x := ref()) is None or not snapshot.matches(x):
                return name
        return None

    def is_only_overwritten(self) -> bool:
        """Return whether each change put a traced array in place of an array.

        Code that does so stores a new one at each call, where lazy initialisation stores one once.
        """
        if self._changed_summary():
            return False
        return next(self._moved(overwrites=True), None) is None

    def undo(self) -> bool:
        """Bind each name as it was, and return whether that leaves nothing changed."""
        for link in list(self._moved()):
            if link.put is not None:
                link.put(link.value)
        return self.changed() is None

    def bytes_apart_from(self, other: "Captures") -> int:
        """Return the size of the copies that this holds and `other` does not."""
        apart = {x for *_, x in self._contents} - {x for *_, x in other._contents}
        return sum(snapshot.size for snapshot in apart)

    def _changed_summary(self) -> str | None:
        for name, look_up, before, _ in self._summaries:
            try:
                if look_up() != before:
                    return name
            except (TypeError, ValueError):  # an array has come, and does not compare as a number
                return name
        return None

    def _moved(self, overwrites: bool = False) -> Iterator[Link]:
        """Yield the links whose values differ. The usual case, of none, runs no Python loop."""
        now = map(operator.call, self._look_ups)
        try:
            others = list(itertools.compress(self._links, map(operator.is_not, now, self._values)))
        except IndexError:  # a list has shrunk
            others = self._links
        for link in others:
            try:
                if not _same(link.value, link.look_up(), overwrites):
                    yield link
            except IndexError:
                yield link._replace(put=None)


def _same(old: Any, new: Any, overwrites: bool, depth: int = 6) -> bool:
    """Return whether `new` reads as `old` does. Other links check that `old` is as it was.

    With `overwrites`, any traced array passes for an array that is not empty.
    """
    cls = type(old)
    if (
        overwrites
        and type(new) in (Buffer, Tracer)
        and (is_array(old) or isinstance(old, np.generic))
    ):
        return _expired(old) or old.size > 0
    if _expired(old):  # a recording that succeeded read neither
        return _expired(new)
    if (is_same := original_of(old) is original_of(new)) or cls is not type(new):
        return is_same
    if cls in ATOMS:  # compare a number's text, since 0.0 equals -0.0 and NaN equals nothing
        return repr(old) == repr(new) if cls in (complex, float) else old == new
    if isinstance(old, np.generic):
        return old.dtype == new.dtype and old.tobytes() == new.tobytes()
    if cls in (frozenset, range, set) or isinstance(old, np.dtype):
        return old == new
    if not depth or not (isinstance(old, tuple) or children_of(old) is not None):
        return cls is MethodType and old.__func__ is new.__func__ and old.__self__ is new.__self__
    before, after = dict(parts(old)), dict(parts(new))
    is_alike = list(before) == list(after) and (bool(before) or cls in (dict, list, tuple))
    return is_alike and all(
        _same(x, after[key], overwrites, depth - 1) for key, x in before.items()
    )


def _expired(x: Any) -> bool:
    """Return whether `x` leaked from a recording, and so has no value."""
    if type(x) is Buffer and x.memory is not None:
        return x.memory.is_cut_off and x.memory.region.call.expired
    return type(x) is Tracer and x.region.call.expired


def _snapshot(x: Any) -> _Snapshot:
    shared = _SNAPSHOTS.get(id(x))
    if shared is None or not shared.matches(x):
        shared = _SNAPSHOTS[id(x)] = _Snapshot(x)
    return shared


def _header(x: Any) -> Any:
    return x._term if type(x) is Tracer else (x.shape, x.strides, x.dtype)


def _runs(x: Any) -> Iterable[Any]:
    """Return the elements in memory order, as contiguous host arrays that may share a buffer."""
    x = to_host(x)
    if type(x) is not np.ndarray or x.dtype.hasobject:  # a masked array's bytes show its mask
        return [np.frombuffer(x.tobytes(), np.uint8)]
    if x.flags.c_contiguous:
        return [x]
    access: Any = ["readonly", "contig"]  # NumPy's stubs misspell the second
    return np.nditer(x, ["external_loop", "buffered", "grow_inner"], access, buffersize=_RUN)
