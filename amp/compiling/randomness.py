"""Find the random generators that code uses, and read, compare and restore their states."""

import contextlib
import pickle
import random
import sys
import threading
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

import numpy as np

from amp.base.errors import TracingError
from amp.base.sites import Site, caller
from amp.compiling.opaque import is_iterator, is_users_code
from amp.compiling.reach import Reach
from amp.compiling.reads import passes_nothing
from amp.tracing.context import GraphNotes

_DRAWN = "random numbers are drawn here"
ENTROPY = random.SystemRandom.getrandbits.__code__
"""This is what seeds a generator that is given no seed."""


@contextlib.contextmanager
def refusing_gpu_draws() -> Iterator[None]:
    """Raise if the block draws from `cupy.random`."""
    # The state of `cupy.random` cannot be read. But with none there, a draw would make one.
    on_gpus = getattr(sys.modules.get("cupy.random._generator"), "_random_states", {})
    set_aside = on_gpus.copy()
    on_gpus.clear()
    try:
        yield
        if on_gpus:
            problem = "with cupy.random, each call of a compiled function would repeat its draws"
            remedy = "Pass a np.random.Generator as an argument, and draw from that."
            raise TracingError(caller().explain(problem, remedy))
    finally:
        on_gpus.update(set_aside)


def torch_state(reach: Reach) -> bytes:
    """Return the state of PyTorch's CPU generator, unless a change may be another thread's."""
    generator = getattr(sys.modules.get("torch"), "default_generator", None)
    is_likely = reach.names & {"rand", "randn", "torch"} or threading.active_count() == 1
    return generator.get_state().numpy().tobytes() if generator and is_likely else b""


@contextlib.contextmanager
def rewinding(generators: Sequence[Any]) -> Iterator[None]:
    """Leave `generators` as the block found them."""
    states = list(map(state_of, generators))
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            set_state(generator, state)


@contextlib.contextmanager
def noting_draws(reach: Reach, notes: GraphNotes) -> Iterator[None]:
    """Note the first line of the block that draws random numbers.

    NumPy's generators have no hook, so their states are compared after each line of the user's
    code. Under a debugger, which needs Python's trace function, only the call can be named.
    """
    for name in (name for name, x in reach.opaque if is_iterator(x)):
        notes.forbid_calls(f"the function takes items from {name}")
    if any(type(x).__module__.startswith("cupy.random") for _, x in reach.opaque):
        notes.forbid_calls(_DRAWN)
    generators = [x for _, x in generators_of(reach)]
    states, latest = list(map(fingerprint, generators)), caller()

    def check(site: Site) -> None:
        if not notes.why_not_callable and list(map(fingerprint, generators)) != states:
            notes.forbid_calls(_DRAWN, site)

    def on_line(frame: FrameType, event: str, _: object) -> Any:
        nonlocal latest
        check(latest)
        at = frame.f_back or frame if event == "return" else frame
        latest = Site(at.f_code, at.f_lasti) if is_users_code(at) else latest
        return None if notes.why_not_callable else on_line

    def on_call(frame: FrameType, event: str, _: object) -> Any:
        if is_users_code(frame):
            return on_line
        if is_unseeded(frame) or frame.f_globals.get("__name__", "").startswith("cupy.random"):
            notes.forbid_calls(_DRAWN, latest)  # neither has a state to compare
        return None

    reached = any(is_generator(x) for _, x in reach.found.values())
    if sys.gettrace() is None and (reached or reach.names & {"random", "default_rng"}):
        sys.settrace(on_call)
    try:
        yield
    finally:
        if sys.gettrace() is on_call:
            sys.settrace(None)
    check(latest)


def is_unseeded(frame: FrameType) -> bool:
    """Return whether `frame` seeds a generator from the system's entropy, for the user's code."""
    user = frame.f_back
    if frame.f_code is not ENTROPY or user is None or not is_users_code(user):
        return False
    # RandomState(seed) first seeds itself from entropy, and then discards that.
    return "RandomState" not in user.f_code.co_names or passes_nothing(user)


def all_generators(reach: Reach) -> list[Any]:
    """Return the global generators, and those that the code reaches."""
    return [
        *_global_generators().values(),
        *(x for _, x in reach.found.values() if is_generator(x)),
    ]


def generators_of(reach: Reach) -> list[tuple[str, Any]]:
    """Return the generators that the code may draw from, each with a name.

    A global one is left out if another thread may draw from it, and the code does not name it.
    """
    found = {key: named for key, named in reach.found.items() if is_generator(named[1])}
    is_likely = reach.names & {"random", "rvs"} or threading.active_count() == 1
    for name, x in _global_generators().items():
        if is_likely or id(x) in found:
            found[id(x)] = name, x
    return list(found.values())


def _global_generators() -> dict[str, Any]:
    return {"np.random": np.random.mtrand._rand, "random": vars(random)["_inst"]}


def is_generator(x: Any) -> bool:
    """Return whether `x` makes random numbers from a state that can be read and set."""
    kinds = (np.random.BitGenerator, np.random.Generator, np.random.RandomState, random.Random)
    return issubclass(type(x), kinds) and not isinstance(x, random.SystemRandom)


def state_of(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    bits = getattr(generator, "bit_generator", generator)
    return bits.state, getattr(bits.seed_seq, "n_children_spawned", 0)


def set_state(generator: Any, state: Any) -> None:
    """Give a generator a state from `state_of`. NumPy cannot take back a `spawn`."""
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        getattr(generator, "bit_generator", generator).state = state[0]


def fingerprint(generator: Any) -> bytes:
    """Return a generator's state in a form that can be compared."""
    return pickle.dumps(state_of(generator))
