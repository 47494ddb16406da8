"""The edge of traced code: arrays go in as tracers, and come out as arrays.

The caller's containers and objects are never given tracers, since another thread may be using
them. One that holds arrays gets a stand-in, and what the call stores there is copied back.
"""

import dataclasses
from collections.abc import Callable
from types import TracebackType
from typing import Any

import numpy as np

from amp.ir.errors import TracingError
from amp.tracing.containers import (
    ATOMS,
    IMMUTABLE,
    children_of,
    reachable,
    rebuilt,
    shallow_copy,
    update,
)
from amp.tracing.context import REGION, Call, Region, move_to
from amp.tracing.term import Term, is_plain_array
from amp.tracing.tracer import Tracer


class Boundary:
    """One traced call. `changes` are made to the enclosing region for as long as it runs.

    `adapt` is applied to the tracer of each array that enters.
    """

    def __init__(self, adapt: Callable[[Tracer], Tracer] | None = None, **changes: Any) -> None:
        self._adapt = adapt
        self.outer = REGION.get()
        self.region = dataclasses.replace(self.outer or Region(Call()), **changes)
        self._inner: dict[int, Any] = {}
        self._originals: dict[int, tuple[Any, Any, dict[Any, Any]]] = {}
        self._entered: list[Any] = []
        self._released: dict[int, tuple[Any, Any]] = {}

    def __enter__(self) -> "Boundary":
        self._arguments_before = len(self.region.call.arguments)
        move_to(self.region)
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        try:
            for x in self._entered:
                self.release(x)
            for stand_in, _, _ in self._originals.values():
                self.release(stand_in)
        finally:
            move_to(self.outer)
            call = self.region.call
            del call.arguments[self._arguments_before :]
            if self.outer is None:
                call.tapes.clear()
        if isinstance(error, ValueError) and isinstance(error.__cause__, TracingError):
            # NumPy hides our error from `plain[i] = tracer` behind one about sequences.
            raise error.__cause__.with_traceback(trace) from None

    def enter(self, x: Any) -> Any:
        """`x` with a tracer for each array that can be reached from it."""
        inner = self._enter(x)
        self._entered.append(inner)
        return inner

    def release(self, x: Any) -> Any:
        """`x` as the caller is to see it."""
        if type(x) in ATOMS:
            return x
        if type(x) is Tracer:
            return self._release_tracer(x)
        if id(x) in self._released:
            return self._released[id(x)][1]
        if isinstance(x, IMMUTABLE):
            return rebuilt(x, self.release)
        children = children_of(x)
        if children is None:
            return x
        _, original, before = self._originals.get(id(x), (x, x, None))
        self._released[id(x)] = (x, original)
        after = {key: self.release(child) for key, child in children.items()}
        if before is None:
            update(x, children, after)
        else:
            # An entry that the call left alone stays as the original has it now.
            kept = {key for key in children.keys() & before.keys() if children[key] is before[key]}
            current = children_of(original) or {}
            after |= {key: current[key] for key in kept & current.keys()}
            update(original, {key: current[key] for key in before.keys() & current.keys()}, after)
        return original

    def _enter(self, x: Any) -> Any:
        if type(x) in ATOMS:
            return x
        if id(x) in self._inner:
            return self._inner[id(x)]
        if type(x) is Tracer or is_plain_array(x):
            tracer = x if type(x) is Tracer else self._trace(x)
            self._inner[id(x)] = tracer = self._adapt(tracer) if self._adapt else tracer
            return tracer
        if isinstance(x, IMMUTABLE):
            return rebuilt(x, self._enter)
        children = children_of(x)
        if children is None:
            return x
        if not any(self._needs_stand_in(part) for _, part in reachable(x)):
            return x
        stand_in = self._inner[id(x)] = shallow_copy(x)
        entered = {key: self._enter(child) for key, child in children.items()}
        update(stand_in, children, entered)
        self._originals[id(stand_in)] = (stand_in, x, entered)
        return stand_in

    def _needs_stand_in(self, x: Any) -> bool:
        return is_plain_array(x) or (self._adapt is not None and type(x) is Tracer)

    def _trace(self, array: np.ndarray) -> Tracer:
        home = np.asarray(array)
        data = home if home.dtype.isnative else home.astype(home.dtype.newbyteorder())
        tracer = Tracer(Term(data, borrowed=self.outer is not None), self.region)
        tracer.home = home
        self.region.call.arguments.append(home)
        return tracer

    def _release_tracer(self, tracer: Tracer) -> Any:
        term, root = tracer.term, tracer.root
        ours = root.home is not None and root.region is self.region
        if term.open_tapes() or not (self.outer is None or ours):
            return tracer
        if tracer.home is not None and tracer.home.dtype == term.dtype:
            return tracer.home
        return term.data
