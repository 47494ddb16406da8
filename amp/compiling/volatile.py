"""Notice when a function that is being recorded reads the clock, a file or the system's entropy."""

import contextlib
import datetime
import gc
import os
import random
import sys
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from amp.base.sites import Site
from amp.compiling.opaque import is_users_code
from amp.compiling.randomness import is_unseeded
from amp.compiling.reach import Reach

_CLOCKS = {
    f"{clock}{unit}"
    for clock in ("clock_gettime", "monotonic", "perf_counter", "process_time", "time")
    for unit in ("", "_ns")
} | {"ctime", "gmtime", "localtime", "now", "strftime", "today", "utcnow"}
_CALLS = {*_CLOCKS, "fromfile", "input", "listdir", "open", "urandom"}
_SUSPECTS = {"default_rng", "now", "open", "perf_counter", "time", "urandom"}
_SEED = random.Random.seed.__code__
_ENTROPY = random.SystemRandom.getrandbits.__code__
_UNSEEDED = "it makes a random generator with no seed"


@contextlib.contextmanager
def noting_volatile_reads(reach: Reach, note: Callable[[str], None]) -> Iterator[None]:
    """Call `note` with a clause for each such read in the block.

    This needs Python's profile function. Under a profiler, it goes by the names in the code.
    """
    if sys.getprofile() is not None:
        for name in sorted(reach.names & _SUSPECTS):
            note(f"it may call {name}")
        yield
        return

    def on_event(frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call":
            what = getattr(function, "__name__", "") in _CALLS and _read_by(function, frame)
        elif event == "call" and (frame.f_code is _ENTROPY or frame.f_code is _SEED):
            is_seed = frame.f_code is _SEED
            what = (frame.f_locals["a"] is None if is_seed else is_unseeded(frame)) and _UNSEEDED
        else:
            return
        if what and not collecting and (site := _asking(frame)):
            note(f"{what} at {site}")

    with _watching_collections() as collecting:
        sys.setprofile(on_event)
        try:
            yield
        finally:
            sys.setprofile(None)


@contextlib.contextmanager
def _watching_collections() -> Iterator[set[str]]:
    """Yield a set that is not empty while the garbage collector runs.

    Its callbacks and the finalizers may read the clock on any line, and are not that line's doing.
    """
    phases: set[str] = set()

    def first(phase: str, _: object) -> None:
        phases.add(phase)

    def last(phase: str, _: object) -> None:
        if phase == "stop":
            phases.clear()

    gc.callbacks[:] = [first, *gc.callbacks, last]
    try:
        yield phases
    finally:
        gc.callbacks.remove(first)
        gc.callbacks.remove(last)


def _read_by(function: Any, frame: FrameType) -> str | None:
    name, owner = function.__name__, function.__self__
    if name in _CLOCKS:  # libraries read it for their logs and timeouts
        is_clock = any(owner is x for x in (time, datetime.date, datetime.datetime))
        return "it reads the clock" if is_clock and is_users_code(frame) else None
    if function is os.urandom:
        is_judged = frame.f_code is _ENTROPY and is_users_code(frame.f_back or frame)
        return None if is_judged else "it reads the system's entropy"
    return f"it calls {name}"


def _asking(frame: FrameType | None) -> Site | None:
    """Return the user's line for which a frame runs, or None if it runs for amp or an import."""
    while frame is not None and not is_users_code(frame):
        if frame.f_globals.get("__name__", "").startswith(("amp.", "importlib", "linecache")):
            return None
        frame = frame.f_back
    return frame and Site(frame.f_code, frame.f_lasti)
