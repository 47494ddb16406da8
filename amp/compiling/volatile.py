"""Notice the reads that show only as a function runs, as of the clock, a file or entropy."""

import contextlib
import datetime
import gc
import os
import random
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from amp.base.sites import Site
from amp.compiling.caches import is_table
from amp.compiling.captures import Captures
from amp.compiling.opaque import is_users_code
from amp.compiling.randomness import ENTROPY, is_unseeded, torch_state
from amp.compiling.reach import Reach

_CLOCKS = {
    f"{clock}{unit}"
    for clock in ("clock_gettime", "monotonic", "perf_counter", "process_time", "time")
    for unit in ("", "_ns")
} | {"ctime", "gmtime", "localtime", "now", "strftime", "today", "utcnow"}
_FILES = {"access", "fromfile", "listdir", "lstat", "open", "scandir", "stat"}
_CALLS = {*_CLOCKS, *_FILES, "input", "urandom"}
_GENERATED = {"__eq__", "__ge__", "__gt__", "__hash__", "__le__", "__lt__"}
"""A dataclass has these methods, which read its fields where no code of the user's names them."""
_NOT_ASKING = ("amp.", "importlib", "linecache", "logging")
_SUSPECTS = {"default_rng", "now", "open", "perf_counter", "time", "urandom"}
_SEED = random.Random.seed.__code__
_UNSEEDED = "it makes a random generator with no seed"


@dataclass
class Noticed:
    volatile: list[str] = field(default_factory=list)
    """Each clause tells of a read that differs at each call."""
    fields: set[str] = field(default_factory=set)
    """These fields of dataclasses were compared or hashed."""
    cached: list[Captures] = field(default_factory=list)
    """Each holds the state of an object as it went into a cache."""


@contextlib.contextmanager
def noticing_reads(reach: Reach, noticed: Noticed) -> Iterator[None]:
    """Fill `noticed` as the block runs."""
    before = torch_state(reach)
    with _profiling(reach, noticed):
        yield
    if before and torch_state(reach) not in (before, b""):
        noticed.volatile.append("it draws from PyTorch's generator")


@contextlib.contextmanager
def _profiling(reach: Reach, noticed: Noticed) -> Iterator[None]:
    """This needs Python's profile function. Under a profiler, it goes by the names in the code."""
    note = noticed.volatile.append
    if sys.getprofile() is not None:
        for name in sorted(reach.names & _SUSPECTS):
            note(f"it may call {name}")
        yield
        return
    caches = {id(cache.code): cache for cache in reach.caches}

    def on_event(frame: FrameType, event: str, arg: Any) -> None:
        if event == "c_call":
            what = getattr(arg, "__name__", "") in _CALLS and _read_by(arg, frame)
        elif event == "call" and (frame.f_code is ENTROPY or frame.f_code is _SEED):
            is_seed = frame.f_code is _SEED
            what = (frame.f_locals["a"] is None if is_seed else is_unseeded(frame)) and _UNSEEDED
        else:
            code = frame.f_code
            if event == "call" and code.co_name in _GENERATED:
                if not is_users_code(frame) and code.co_filename == "<string>" and _asking(frame):
                    noticed.fields.update(code.co_names)
            elif event == "return" and id(code) in caches and not is_table(arg):
                result = reach.of_result(caches[id(code)].name, arg)
                result.found.clear()  # its arrays may be traced, and so have no bytes to copy
                noticed.cached.append(Captures(result))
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
        is_judged = frame.f_code is ENTROPY and is_users_code(frame.f_back or frame)
        return None if is_judged else "it reads the system's entropy"
    return f"it calls {name}"


def _asking(frame: FrameType | None) -> Site | None:
    """Return the user's line that a frame serves, or None if it serves amp, an import or a log."""
    while frame is not None and not is_users_code(frame):
        if frame.f_globals.get("__name__", "").startswith(_NOT_ASKING):
            return None
        frame = frame.f_back
    return frame and Site(frame.f_code, frame.f_lasti)
