"""A tracer escapes when it is turned into a plain array or a number, which amp cannot follow."""

import sys
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from amp.base.devices import on_device
from amp.base.errors import PrecisionWarning, TracingError
from amp.base.formats import Array, is_discrete, is_inexact
from amp.base.sites import Site, caller, is_library
from amp.tracing.box import Box
from amp.tracing.integers import varies
from amp.tracing.saved import detach
from amp.tracing.working_copies import hand_out

_TO_ARRAY = "a traced array becomes a plain one here"
_STAY_TRACED = (
    "If it meets an array from a closure or a global, as in plain.dot(x) or plain[i] = x, pass "
    "that one as an argument. If it is in a list, write np.array(items). If a library's function "
    "has it, give that a gradient with amp.custom_vjp."
)
_NO_OBJECTS = "Leave out dtype=object, and keep arrays of different shapes in a list."
_GATHER = (
    "To index a plain array with it, write amp.ops.gather(plain, index), or pass it as an argument."
    " For np.arange(t, t + n), write t + np.arange(n)."
)
AS_INDEX = (
    "To slice a plain array at it, pass that array as an argument. A length or a count must be a "
    "Python value."
)
_STOP = "If no gradient should flow here, wrap the array in amp.stop_gradient()."

_NO_VALUES = (
    "amp.compile records a function once, without values. Choose with np.where, keep shapes fixed "
    "by masking, pass what decides as a Python value, or do this outside the compiled function."
)

_warned: set[tuple[str, int]] = set()


def loaned(data: np.ndarray, *, is_read_only: bool) -> tuple[np.ndarray, weakref.ref[Any]]:
    """Return a view of `data`, and a reference that lives as long as any view of that view."""
    is_foreign = data.dtype.isbuiltin == 2  # such as bfloat16, which a memoryview cannot hold
    memory = (data.view(f"u{data.itemsize}") if is_foreign else data).data
    view = np.asarray(memory.toreadonly() if is_read_only else memory)
    return view.view(data.dtype), weakref.ref(view)


def is_unknown(tracer: Box) -> bool:
    """Return whether `compile` is recording, and this value depends on the arguments."""
    recording = tracer.current_region.call.recording
    return recording is not None and recording.is_unknown(tracer.term)


def must_stay_traced(tracer: Box) -> bool:
    """Return whether these are floats that would be refused as Python numbers."""
    term, call = tracer.term, tracer.current_region.call
    return is_inexact(term.dtype) and (bool(term.open_tapes()) or varies(term, call))


def look(
    tracer: Box, problem: str = "a traced value becomes a Python number here", remedy: str = ""
) -> Array:
    """Return the value to code that amp cannot follow, which no graph can then stand for."""
    if is_unknown(tracer):
        refuse_compiling(problem, remedy)
    if (notes := tracer.current_region.call.notes) and tracer.term.value in notes.variable:
        notes.forbid_calls(problem)
    return tracer.term.data


def refuse_compiling(problem: str, remedy: str = "", site: Site | None = None) -> NoReturn:
    raise TracingError(
        (site or caller()).explain(f"{problem}, which cannot be compiled", remedy or _NO_VALUES)
    )


def to_array(tracer: Box, dtype: Any, copy: bool | None) -> np.ndarray:
    """Return the array for `np.asarray(tracer)`, and for all that NumPy does through that."""
    look(tracer, _TO_ARRAY, _STAY_TRACED if is_inexact(tracer.dtype) else _GATHER)
    if on_device(tracer.term.data):
        return np.asarray(tracer.term.data)  # CuPy refuses, and says what to write
    if dtype is not None and np.dtype(dtype).kind == "O":
        report(tracer, "a traced array becomes an array of objects here", _NO_OBJECTS)
    elif dtype is None or not is_discrete(np.dtype(dtype)):
        report(tracer, _TO_ARRAY, _STAY_TRACED)
    if copy or (dtype is not None and dtype != tracer.dtype):
        return np.array(tracer.term.data, dtype or tracer.dtype)
    return np.asarray(lend(tracer))


def to_cupy(tracer: Box) -> Array:
    """Return the array that is given to a CuPy function which amp does not follow."""
    look(tracer, _TO_ARRAY, _STAY_TRACED if is_inexact(tracer.dtype) else _GATHER)
    report(tracer, _TO_ARRAY, _STAY_TRACED)
    return sys.modules["cupy"].asarray(lend(tracer))


def to_plain(tracer: Box) -> Array:
    return to_cupy(tracer) if on_device(tracer.term.data) else np.asarray(tracer)


def downloader(tracer: Box) -> Callable[..., np.ndarray]:
    """Return CuPy's method `.get`, which a NumPy array lacks."""
    if not on_device(tracer.term.data):
        raise AttributeError("'numpy.ndarray' object has no attribute 'get'")
    return lambda *args, **kwargs: to_cupy(tracer).get(*args, **kwargs)


def to_python(tracer: Box) -> Array:
    """Return the value behind `float(tracer)`, `.item()` and `.tolist()`."""
    refuse_gradient(
        tracer,
        "a traced value becomes a Python number here",
        "Write x.item() for float(x). Make an array that you assign to inside the traced function.",
    )
    return look(tracer)


def lend(tracer: Box, data: Array = None) -> Array:
    """Return the value as a plain array, in the dtype that the tracer reports, as `data` has it.

    It is read-only, since a write to it could not reach the tracer, and while it lives the
    tracer refuses writes, which could not reach it. CuPy has no read-only arrays, so there the
    tracer's own memory is lent, and nothing that was made from it is relied on any longer.
    """
    if data is None:
        data = tracer.term.data.astype(tracer.dtype, copy=False)
    if isinstance(data, np.generic) or not tracer.region.call.running:
        return data
    if on_device(data):
        tracer.term.derived = tracer.root.term.derived = None
        for tape in tracer.region.call.tapes:
            detach(tape, data)
        hand_out(tracer.term)
        return data
    view, loan = loaned(data, is_read_only=True)
    root = tracer.root
    root.loans = (*(ref for ref in root.loans if ref() is not None), loan)
    return view


def report(tracer: Box, problem: str, remedy: str) -> None:
    """Report that a float leaves the trace: raise under a gradient, and warn under autocast."""
    if _is_asserting():
        return
    refuse_gradient(tracer, problem, remedy)
    policy = tracer.current_region.scope.policy
    if policy is None or policy.dtype == "float32" or not tracer.region.call.running:
        return
    if is_inexact(tracer.dtype) and tracer.term.data.ndim:
        site = caller()
        tracer.region.call.escapes[site] = None
        if (site.file, site.line) not in _warned and not tracer.current_region.scope.imposed:
            _warned.add((site.file, site.line))
            site.warn(
                site.explain(f"{problem}, so it goes on in float32", remedy), PrecisionWarning
            )


def _is_asserting() -> bool:
    """Return whether the user has called one of `np.testing`'s functions, which only look."""
    frame = sys._getframe()
    while frame.f_back is not None and is_library(frame.f_back.f_code.co_filename):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).startswith("numpy.testing")


def refuse_gradient(tracer: Box, problem: str, remedy: str) -> None:
    if tracer.term.open_tapes():
        problem += ", which would lose its gradient"
        raise TracingError(caller().explain(problem, f"{remedy} {_STOP}".lstrip()))


def refuse_new_shape(tracer: Box, shape: object) -> None:
    problem = "the shape of a traced array cannot be assigned to"
    raise TracingError(caller().explain(problem, "Write `x = x.reshape(...)`."))
