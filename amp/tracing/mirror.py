"""Give a function other values in its arguments, without touching the caller's containers.

Another thread may be using those. So one that holds a value to convert gets a stand-in, and what
the function stores in the stand-in is copied back afterwards.
"""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from amp.base.code import is_cached_property
from amp.base.containers import (
    ATOMS,
    IMMUTABLE,
    Attribute,
    Shell,
    changed,
    children_of,
    reachable,
    rebuilt,
    removed,
    store,
)
from amp.base.errors import TracingError
from amp.tracing.term import Proxy
from amp.tracing.tracer import Tracer


class _StandIn(NamedTuple):
    stand_in: Any
    original: Any
    theirs: dict[Any, Any]
    """The original's children at the start."""
    ours: dict[Any, Any]
    """The stand-in's children at the start."""


class Mirror:
    """A mirror applies `convert` to what `wanted` accepts going in, and `revert` to tracers out.

    With `by_position`, as for a gradient, a value or a plain list or dict that appears twice is
    converted twice. Objects keep their identity either way.
    """

    def __init__(
        self,
        wanted: Callable[[Any], bool],
        convert: Callable[[Any], Any],
        revert: Callable[[Tracer], Any],
        *,
        by_position: bool = False,
    ) -> None:
        self._wanted, self._convert, self._revert = wanted, convert, revert
        self._by_position = by_position
        self._entered: list[Any] = []
        self._inner: dict[int, Any] = {}
        self._sources: dict[int, tuple[Any, Any, Any]] = {}
        self._stand_ins: dict[int, _StandIn] = {}
        self._released: dict[int, tuple[Any, Any]] = {}

    def enter(self, x: Any) -> Any:
        self._entered.append(inner := self._enter(x))
        return inner

    def release(self, x: Any) -> Any:
        """Return `x` with its tracers reverted, and the caller's containers for stand-ins."""
        if type(x) in ATOMS:
            return x
        if type(x) is Tracer or issubclass(type(x), Proxy):
            return self._revert(x)
        if id(x) in self._released:
            return self._released[id(x)][1]
        if isinstance(x, IMMUTABLE):
            return rebuilt(x, self.release)
        children = children_of(x)
        if children is None:
            return x
        record = self._stand_ins.get(id(x))
        self._released[id(x)] = (x, record.original if record else x)
        if record:
            self._copy_back(record, children)
            return record.original
        after = {self.release(key): self.release(child) for key, child in children.items()}
        store(x, changed(children, after), removed(children, after))
        return x

    def source_of(self, inner: Any) -> Any:
        """Return what `inner` was converted from, or `inner` itself if it was not."""
        return self._sources.get(id(inner), (inner, None, inner))[2]

    def close(self) -> None:
        """Copy back all that was stored, and leave no tracer in what was entered."""
        for x in (*self._entered, *(record.stand_in for record in self._stand_ins.values())):
            self.release(x)

    def _enter(self, x: Any) -> Any:
        if id(x) in self._inner:
            return self._inner[id(x)]
        if self._wanted(x):
            inner = self._convert(x)
            self._sources[id(inner)] = (inner, getattr(inner, "_term", None), x)
            if not self._by_position:
                self._inner[id(x)] = inner
            return inner
        if type(x) in ATOMS:
            return x
        if isinstance(x, IMMUTABLE):
            return rebuilt(x, self._enter)
        theirs = children_of(x)
        if theirs is None or not (self._by_position or self._needs_stand_in(x, theirs)):
            return x
        stand_in = Shell.of(x).build()
        if not (self._by_position and type(x) in (dict, list)):
            self._inner[id(x)] = stand_in
        ours = {self._key(key): self._child(key, child) for key, child in theirs.items()}
        store(stand_in, ours)
        self._stand_ins[id(stand_in)] = _StandIn(stand_in, x, theirs, ours)
        return stand_in

    def _needs_stand_in(self, x: Any, children: dict[Any, Any]) -> bool:
        if any(map(self._wanted, children.values())):  # the usual case needs no walk
            return True
        objects = [key for key in children if _is_object(key)]
        return any(self._wanted(part) for _, part in reachable((x, *objects)))

    def _key(self, key: Any) -> Any:
        """Return the key to use, since a dict keyed by layers must be keyed by their stand-ins."""
        return self._enter(key) if _is_object(key) else key

    def _child(self, key: Any, child: Any) -> Any:
        # A Python number in an attribute is a setting, such as an epsilon, and not a parameter.
        return child if type(key) is Attribute and type(child) in ATOMS else self._enter(child)

    def _copy_back(self, record: _StandIn, now: dict[Any, Any]) -> None:
        new = changed(record.ours, now)
        uncached = _caches_on_a_tape(record.original, new) if new else ()
        stored = {key: self._stored(child) for key, child in now.items()}
        to_store = {self.release(key): stored[key] for key in new if key not in uncached}
        to_remove = [self.release(key) for key in removed(record.ours, now)]
        if not (to_store or to_remove):
            return
        current = children_of(record.original) or {}
        disturbed = changed(record.theirs, current) or removed(record.theirs, current)
        if disturbed and isinstance(record.original, list | deque):
            raise TracingError(
                "a list that holds arrays was changed both as an argument and under another name, "
                "and the two cannot be merged. Use only the argument."
            )
        store(record.original, to_store, [key for key in to_remove if key in current])

    def _stored(self, x: Any) -> Any:
        """Return what to copy back. An array that was only moved goes back unconverted."""
        inner, term, source = self._sources.get(id(x), (None, None, None))
        if inner is x and type(x) is Tracer and x._term is term:
            return self._revert(source) if type(source) is Tracer else source
        return self.release(x)


def copy_with(x: Any, wanted: Callable[[Any], bool], convert: Callable[[Any], Any]) -> Any:
    """Return a copy of the containers in `x`, with the wanted values converted."""
    return Mirror(wanted, convert, lambda tracer: tracer, by_position=True).enter(x)


def _caches_on_a_tape(owner: Any, children: dict[Any, Any]) -> list[Any]:
    """Return the cached properties that carry a gradient. Kept, they would hide the next one."""
    return [
        key
        for key, child in children.items()
        if type(key) is Attribute and is_cached_property(type(owner), key.name)
        if any(type(x) is Tracer and x._term.tapes for _, x in reachable(child))
    ]


def _is_object(key: Any) -> bool:
    return type(key) not in ATOMS and type(key) is not Attribute
