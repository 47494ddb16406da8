"""Find out whether the arrays that a compiled function reaches by itself have changed.

Such arrays, in closures, globals and classes, become constants of the graph, perhaps after NumPy
has computed with them unseen. A change to one therefore calls for a new recording.
"""

import functools
import gc
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import numpy as np

from amp.base.containers import ATOMS, children_of, reachable
from amp.base.devices import is_array, to_host
from amp.compiling.feeds import Live
from amp.compiling.reach import Reach, held_by
from amp.tracing.tracer import Tracer

_RUN = 1 << 14  # this many elements, copied from an array with gaps, stay in cache


class _Snapshot:
    """A snapshot holds a copy of an array's bytes, or the term that a tracer stood for."""

    def __init__(self, x: Any) -> None:
        self._header = _header(x)
        self._bytes = b"" if type(x) is Tracer else b"".join(run.tobytes() for run in _runs(x))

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
    """This holds the state of all that a function reaches, to compare with at each call.

    It is made before the function runs, so the function's own writes count as changes.
    """

    def __init__(self, reach: Reach) -> None:
        self.arrays = {key: x for key, x in reach.found.items() if is_array(x)}
        names = {id(x): link.name for _, link, x in reach.links}
        self._contents: list[tuple[str, Callable[[], Any], _Snapshot]] = [
            (names.get(key, "an array"), functools.partial(self.arrays.get, key), _snapshot(x))
            for key, x in self.arrays.items()
        ]
        to_data = _leading_to_data(reach)
        self._links = [(*link, x, id(x) in to_data) for _, link, x in reach.links]
        self._holders = [
            (names.get(key, type(x).__name__), x, list(held_by(x).values()))
            for key, x in reach.found.items()
            if not (is_array(x) or isinstance(x, type | ModuleType)) and _can_grow(x)
        ]

    def watch(self, borrowed: Iterable[weakref.ref[Any]]) -> None:
        """Also watch the graph's constants that something else, such as a cache, still holds."""
        refs = {id(ref()): ref for ref in borrowed if ref() is not None}
        if unknown := [ref for key, ref in refs.items() if key not in self.arrays]:
            gc.collect()
        alive = [(ref, x) for ref in unknown if (x := ref()) is not None]
        self._contents += [("an array that it uses", ref, _snapshot(x)) for ref, x in alive]

    def changed(self) -> str | None:
        """Return the name of an array that has changed, appeared or gone, or else None."""
        for name, look_up, before, had_data in self._links:
            try:
                now = look_up()
            except (LookupError, AttributeError, ValueError):
                now = None
            if now is not before and (had_data or _holds_data(now)):
                return name
        for name, holder, before in self._holders:
            if _size(holder) != len(before):
                known = set(map(id, before))
                if any(id(x) not in known and _holds_data(x) for x in held_by(holder).values()):
                    return name
        for name, ref, snapshot in self._contents:
            if (x := ref()) is None or not snapshot.matches(x):
                return name
        return None


def _leading_to_data(reach: Reach) -> set[int]:
    """Return the ids of the objects from which an array can be reached."""
    holders = defaultdict(list)
    for holder, _, x in reach.links:
        holders[id(x)].append(id(holder))
    leading = {key for key, x in reach.found.items() if _is_data(x)}
    pending = list(leading)
    while pending:
        pending += (new := set(holders.pop(pending.pop(), ())) - leading)
        leading |= new
    return leading


def _is_data(x: Any) -> bool:
    return is_array(x) or isinstance(x, np.generic | Live)


def _holds_data(x: Any) -> bool:
    """Return whether an array can be reached from `x`, other than a leaked, expired tracer."""
    found = () if type(x) in ATOMS else (part for _, part in reachable(x))
    return any(_is_data(part) and not _is_expired(part) for part in found)


def _is_expired(x: Any) -> bool:
    return type(x) is Tracer and x.region.call.expired


def _can_grow(x: Any) -> bool:
    return children_of(x) is not None or bool(held_by(x))


def _size(x: Any) -> int:
    return len(x) if type(x) in (list, dict) else len(held_by(x))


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
