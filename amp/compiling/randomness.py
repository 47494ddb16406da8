"""Find the sources of values that differ from call to call, which a graph would freeze."""

import contextlib
import inspect
import io
import random
import sys
import threading
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, NoReturn

import numpy as np

from amp.base.errors import TracingError
from amp.base.sites import Site, caller, is_library, is_standard_library
from amp.compiling.reach import Reach
from amp.tracing.context import GraphNotes

_GLOBAL = (("np.random", "numpy.random.mtrand", "_rand"), ("random", "random", "_inst"))
_DRAWN = "random numbers are drawn here"
_ENTROPY = random.SystemRandom.getrandbits.__code__
"""This is what seeds a generator that is given no seed."""


@contextlib.contextmanager
def refusing_frozen_draws(reach: Reach) -> Iterator[None]:
    """Raise if the block uses a generator or an iterator that the function reaches."""
    named = _named(reach)
    for name in _iterators(reach):
        problem = f"with {name}, each call of a compiled function would repeat its first item"
        raise TracingError(caller().explain(problem, "Call next() outside, and pass the item."))

    states = [(name, x, _state(x)) for name, x in (*named, *_global_generators(reach))]
    # The state of `cupy.random` cannot be read. But with none there, a draw would make one.
    on_gpus = getattr(sys.modules.get("cupy.random._generator"), "_random_states", {})
    set_aside = on_gpus.copy()
    on_gpus.clear()
    try:
        yield
        if on_gpus:
            _refuse("cupy.random")
    finally:
        on_gpus.update(set_aside)
    for name, x, state in states:
        if state is not None and _state(x) != state:
            _refuse(name)


@contextlib.contextmanager
def noting_draws(reach: Reach, notes: GraphNotes) -> Iterator[None]:
    """Note the first line of the block that draws random numbers.

    NumPy's generators have no hook, so their states are compared after each line of the user's
    code. Under a debugger, which needs Python's trace function, only the call can be named.
    """
    for name in _iterators(reach):
        notes.forbid_calls(f"the function takes items from {name}")
    reached = [x for _, x in _named(reach) if _state(x) is not None]
    generators = [*reached, *(x for _, x in _global_generators(reach))]
    states, latest = list(map(_state, generators)), caller()

    def check(site: Site) -> None:
        if not notes.why_not_callable and list(map(_state, generators)) != states:
            notes.forbid_calls(_DRAWN, site)

    def on_line(frame: FrameType, event: str, _: object) -> Any:
        nonlocal latest
        check(latest)
        at = frame.f_back or frame if event == "return" else frame
        latest = Site(at.f_code, at.f_lasti) if _is_users(at.f_code) else latest
        return None if notes.why_not_callable else on_line

    def on_call(frame: FrameType, event: str, _: object) -> Any:
        if _is_users(frame.f_code):
            return on_line
        is_seeding = frame.f_code is _ENTROPY and _is_users((frame.f_back or frame).f_code)
        if is_seeding or frame.f_globals.get("__name__", "").startswith("cupy.random"):
            notes.forbid_calls(_DRAWN, latest)  # neither has a state to compare
        return None

    if sys.gettrace() is None and (reached or reach.names & {"random", "default_rng"}):
        sys.settrace(on_call)
    try:
        yield
    finally:
        if sys.gettrace() is on_call:
            sys.settrace(None)
    check(latest)


def _is_users(code: CodeType) -> bool:
    file = code.co_filename
    is_generated = file == "<string>" and code.co_name.startswith("__")  # as a dataclass's methods
    return not (is_library(file) or is_generated or is_standard_library(file) or "<frozen" in file)


def _iterators(reach: Reach) -> Iterator[str]:
    """Yield the name of each iterator that the function may call `next` on."""
    for name, x in _named(reach) if "next" in reach.names else ():
        if hasattr(type(x), "__next__") and not isinstance(x, io.IOBase):
            yield name


def _named(reach: Reach) -> list[tuple[str, Any]]:
    names = {id(x): link.name for _, link, x in reach.links}
    return [(names.get(key, type(x).__name__), x) for key, x in reach.found.items()]


def _global_generators(reach: Reach) -> Iterator[tuple[str, Any]]:
    """Yield the global generators, unless another thread may draw and the code names none."""
    owners = {
        id(getattr(x, "__self__", None)) for x in reach.found.values() if inspect.isroutine(x)
    }
    for name, module, attribute in _GLOBAL:
        generator = getattr(sys.modules.get(module), attribute, None)
        is_named = "random" in reach.names or id(generator) in owners
        if generator is not None and (is_named or threading.active_count() == 1):
            yield name, generator


def _state(x: Any) -> object:
    """Return the state of a generator, or None for any other object."""
    package = str(type(x).__module__)
    if package.startswith("cupy.random"):
        return object()  # it cannot be read, so it is taken to have changed
    if package == "random":
        with contextlib.suppress(AttributeError, NotImplementedError):
            return x.getstate()
    if package.startswith("numpy.random") and hasattr(x, "standard_normal"):
        if not hasattr(x, "bit_generator"):
            return _comparable(x.get_state(legacy=False))
        spawned = getattr(x.bit_generator.seed_seq, "n_children_spawned", 0)
        return _comparable(x.bit_generator.state), spawned
    return None


def _comparable(state: Any) -> object:
    if isinstance(state, dict):
        return list(map(_comparable, state.values()))
    return state.tobytes() if isinstance(state, np.ndarray) else state


def _refuse(name: str) -> NoReturn:
    problem = f"with {name}, each call of a compiled function would repeat its first random draws"
    remedy = "Pass a np.random.Generator as an argument, and draw from that."
    raise TracingError(caller().explain(problem, remedy))
