"""`compile` keeps a recording for each signature of a function, and replays it."""

import inspect
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from amp import backends
from amp.base.devices import common_device
from amp.base.sites import caller
from amp.compiling.signature import Path, Signature, difference
from amp.tracing.boundary import Boundary, check_traceable, entered, entering
from amp.tracing.context import OBSERVERS, REGION, Region
from amp.tracing.tracer import Tracer

P = ParamSpec("P")
R = TypeVar("R")

MOST_RECORDS = 32
"""One function keeps this many recordings, and drops the least recently used."""
WARN_AT = 10
"""The number of recordings at which a function is said to be recorded too often."""


def compile(fn: Callable[P, R]) -> Callable[P, R]:
    """Record `fn` once for each signature, fuse its ops, and replay them.

    The function that is returned rounds wherever `fn` does, and can be differentiated. Arrays and
    Generators, among the arguments or on `self`, are read at each call.

    Raises:
        TracingError: At the call, `fn` reads an array's value, or draws from a captured generator.
        TypeError: At the call, an argument is neither made of arrays nor hashable.

    >>> import amp, numpy as np
    >>> @compile
    ... @amp.autocast("float16")
    ... def layer(x, w):
    ...     return np.maximum(x @ w, 0).sum(-1)
    >>> layer(np.ones((2, 3)), np.ones((3, 4)))
    array([12., 12.], dtype=float32)
    """
    if isinstance(fn, staticmethod | classmethod):
        return type(fn)(compile(fn.__func__))
    check_traceable(fn, "compile")
    recordings = Recordings(fn)

    @entering(fn)
    def compiled(*args: P.args, **kwargs: P.kwargs) -> R:
        return recordings.call(args, kwargs)

    return compiled


def is_watched(region: Region | None) -> bool:
    """Return whether something needs to see each op, so that a compiled function runs eagerly."""
    return bool(OBSERVERS.get() or (region and (region.scope.imposed or region.call.recording)))


class Recordings:
    """These are one function's latest recordings, by signature."""

    def __init__(self, function: Callable[..., Any], warn_at: int = WARN_AT) -> None:
        self._function, self._inside = function, entered(function)
        self._names = _positional_names(function)
        self._replays: dict[Any, Any] = {}
        """Each key has a replay and its guard. The latest to be used comes last."""
        self._stored: frozenset[Path] = frozenset()
        self._recordings, self._warn_at = 0, warn_at
        self._lock = threading.RLock()

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        named = dict(zip((*self._names, *range(len(self._names), len(args))), args, strict=False))
        keywords = {f"{name}=": x for name, x in kwargs.items()}
        signature = Signature({"(function)": self._inside, **named, **keywords}, self._stored)
        tracers = [x for x in signature.arrays if type(x) is Tracer]
        running = (x.current_region for x in tracers if x.region.call.running)
        region = REGION.get() or next(running, None)
        tapes = {tape for x in tracers for tape in x.term.open_tapes()}
        if region and region.scope.imposed:
            return _run_for_audit(self._function, args, kwargs)
        if is_watched(region) or len(tapes) > 1:  # a gradient of a gradient needs the ops too
            return self._function(*args, **kwargs)

        arrays = signature.data()
        backend, device = backends.of(arrays), common_device(arrays)
        key = (signature.key, region and region.scope, backend, device and device.id)
        with self._lock:
            # Most calls are like the last, and a long key is slow to hash.
            latest, found = next(reversed(self._replays.items()), ([()], None))
            if key != latest and (found := self._replays.pop(key, None)):
                self._replays[key] = found
            replay, guard = found or (None, None)
            reason = guard and guard.objection(signature)
            if replay is None or guard is None or reason:
                from amp.compiling.record import record
                from amp.compiling.replay import Replay

                made, guard = record((self._function, args, kwargs), signature, region)
                replay = Replay(made, (backend, device))
                self._count(reason or difference(latest[0], signature.key))
                self._replays[key] = replay, guard
                self._stored |= made.stored
            if len(self._replays) > MOST_RECORDS:
                del self._replays[next(iter(self._replays))]
        if guard.would_miss_a_write(replay.record.effects, signature):
            return self._function(*args, **kwargs)
        return replay(signature, region, next(iter(tapes), None))

    def _count(self, reason: str | None) -> None:
        self._recordings += 1
        if self._recordings == self._warn_at:
            name = getattr(self._function, "__qualname__", type(self._function).__name__)
            caller().warn(
                f"amp.compile has recorded {name} {WARN_AT} times, this time because "
                f"{reason or 'the autocast around it changed'}. Pad to a few shapes, and pass what "
                "varies as an array.",
                RuntimeWarning,
            )


def _run_for_audit(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Run a function eagerly for an audit, with its plain arguments traced as a recording has them.

    Otherwise the precision rule would read them as constants, which it cannot do in compiled code.
    """
    with Boundary() as boundary:
        function, args, kwargs = boundary.enter((function, args, kwargs))
        return boundary.release(function(*args, **kwargs))


def _positional_names(function: Callable[..., Any]) -> tuple[str, ...]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return ()
    return tuple(p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD)
