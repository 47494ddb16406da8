"""Run a NumPy function that has no lowering, on plain float32 arrays, with no gradient."""

from collections.abc import Callable
from typing import Any

import numpy as np

from amp.base.containers import rebuilt
from amp.base.devices import on_device
from amp.base.errors import TracingError
from amp.base.formats import is_inexact, is_numeric
from amp.base.sites import caller
from amp.tracing import escapes
from amp.tracing.context import OUTSIDE
from amp.tracing.term import Term, is_plain_array
from amp.tracing.tracer import Tracer

# A function that returns None is taken to write to an array. These write only to a file.
_WRITERS_OF_FILES = {np.save, np.savetxt, np.savez, np.savez_compressed}
# These read only dtypes and shapes, so they can run while `compile` records.
_BLIND_TO_VALUES = {
    *(np.can_cast, np.common_type, np.iscomplexobj, np.isrealobj, np.result_type),
    *(np.diag_indices_from, np.tril_indices_from, np.triu_indices_from),
}


def run_untraced(
    function: Callable[..., Any], args: Any, kwargs: Any, *, partly_covered: bool = False
) -> Any:
    """Call `function` on the tracers' values, and trace the arrays that it returns.

    A result that holds no float, such as `np.allclose`'s, loses neither precision nor gradient.
    """
    tracers: list[Tracer] = []

    def unwrap(x: Any) -> Any:
        if type(x) is not Tracer:
            return x
        tracers.append(x)
        if function not in _BLIND_TO_VALUES:
            escapes.look(x, problem)
        return escapes.lend(x)

    name = getattr(function, "__name__", function)
    problem = f"amp has no rule for {name}" + " with these arguments" * partly_covered
    cannot_write = f"{problem}, so it cannot write to a traced array"
    try:
        result = function(*_map(unwrap, args), **{k: _map(unwrap, v) for k, v in kwargs.items()})
    except ValueError as error:
        if "read-only" not in str(error):
            raise
        raise TracingError(caller().explain(cannot_write, "Assign by index instead.")) from None
    if not tracers:
        return result
    region = tracers[0].current_region
    lossy = result is None and function not in _WRITERS_OF_FILES
    if lossy and any(on_device(x.term.data) and x.dtype != x.term.dtype for x in tracers):
        raise TracingError(caller().explain(cannot_write, "Assign by index instead."))

    def wrap(x: Any) -> Any:
        nonlocal lossy
        lossy |= isinstance(x, float | complex) or getattr(x, "dtype", None) == np.dtype(object)
        if not (is_plain_array(x) or (isinstance(x, np.generic) and is_numeric(x.dtype))):
            return x
        lossy |= is_inexact(x.dtype)
        return x if region is OUTSIDE else Tracer(Term(x, borrowed=True), region)

    result = _map(wrap, result)
    if lossy:
        remedy = "Write it with other NumPy functions, or give it a gradient with amp.custom_vjp."
        # np.linalg has no 16-bit code at all, so float32 is what its user expects.
        expected = getattr(function, "__module__", "") == "numpy.linalg"
        for tracer in tracers:
            (escapes.refuse_gradient if expected else escapes.report)(tracer, problem, remedy)
    return result


def _map(visit: Callable[[Any], Any], x: Any) -> Any:
    if type(x) is list:
        return [_map(visit, item) for item in x]
    return rebuilt(x, lambda item: _map(visit, item)) if isinstance(x, tuple) else visit(x)
