"""Record a call of a function that needs values, so that each replay makes the call.

The function may raise on placeholders, as a factorisation does on zeros. So to learn the types of
its results, it is given its real operands, which are computed from the nodes recorded so far.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from amp import backends
from amp.base import trees
from amp.base.containers import ATOMS
from amp.base.devices import array_module, common_device, to_device, to_host
from amp.base.errors import TracingError
from amp.base.formats import Array, is_numeric
from amp.base.sites import caller
from amp.ir.graph import Value
from amp.primitives.callbacks import BYTE, callback, unpack
from amp.primitives.elementwise import cast
from amp.primitives.shapes import Shape
from amp.tracing.bind import bind_as
from amp.tracing.boundary import Boundary
from amp.tracing.context import OBSERVERS, REGION, current_region, setting
from amp.tracing.custom_vjp import flatten_resolved
from amp.tracing.term import Term, is_plain_array
from amp.tracing.tracer import Tracer, term_of


class _Slot(NamedTuple):
    """A slot is the type of a result that is an array or a float."""

    shape: Shape
    dtype: np.dtype

    def __repr__(self) -> str:
        return Value(self.shape, self.dtype).type


class _Form(NamedTuple):
    """A form is what must be the same in all the results of one call."""

    structure: trees.Structure
    leaves: list[Any]
    """A slot, or else the leaf itself."""

    def __repr__(self) -> str:
        return repr(self.structure.unflatten(self.leaves))


class Callback:
    """A callback runs a function as eager execution would, on the arrays that a program has."""

    def __init__(self, name: str, function: Callable[..., Any], args: Sequence[Any]) -> None:
        self._name, self._function, self._site = name, function, caller()
        self._scope = current_region().scope
        leaves, self._structure = flatten_resolved(tuple(args))
        self._constants = [None if _is_operand(x) else x for x in leaves]
        self._slots = {
            i: (term_of(x).dtype, type(x) is Tracer, isinstance(term_of(x).data, np.generic))
            for i, x in enumerate(leaves)
            if _is_operand(x)
        }
        """For each operand: its dtype, whether it is traced, and whether it is a scalar."""
        self._lock = "it is an argument of a function with a custom_vjp"
        self._trial: tuple[Sequence[Array], list[Array]] | None = None

    def __repr__(self) -> str:
        return self._name

    def learn(self, examples: Sequence[Array], refusal: Exception) -> None:
        """Take the form of the results from a call on `examples`, or else raise `refusal`."""
        try:
            self.form, arrays = self._run(examples)
        except TracingError:
            refusal.add_note(
                f"Compiled code can call {self._name} on values only if it takes every traced "
                "array that it reads as an argument, and writes to none."
            )
            raise refusal from None
        self._trial = examples, arrays
        for leaf in self.form.leaves:
            if type(leaf) is not _Slot and type(leaf) not in ATOMS:
                self.refuse(f"returns a {type(leaf).__name__}", "Return arrays and numbers only.")

    def expect(self, like: Sequence[Value | None]) -> None:
        """Declare that the function returns a list of arrays of these types, or of None.

        It is a `bwd`, which may write to its cotangent.
        """
        self._lock = ""
        slots = [x and _Slot(x.shape, x.dtype) for x in like]
        self.form = _Form(trees.flatten([None] * len(like))[1], slots)

    def __call__(self, operands: Sequence[Array]) -> Array:
        form, arrays = self._run(operands)
        if form != self.form:
            remedy = "Keep shapes fixed, and return a number that varies as a NumPy scalar."
            self.refuse(f"was recorded to return {self.form}, and now returns {form}", remedy)
        device = common_device(operands)
        parts = [to_device(x, device) if device else np.asarray(x) for x in arrays]
        module = array_module(parts[0])
        return module.concatenate([module.ascontiguousarray(x).ravel().view(BYTE) for x in parts])

    def check_repeatable(self) -> None:
        """Raise if the results of `learn` have changed, as they do if it reads a loop variable."""
        if self._trial is not None:
            (examples, expected), self._trial = self._trial, None
            form, found = self._run(examples)
            if form != self.form or not all(map(_is_close, found, expected)):
                remedy = "Pass it all that it reads, such as a loop variable or random numbers."
                self.refuse("gives other results when it is called again", remedy)

    def _run(self, operands: Sequence[Array]) -> tuple[_Form, list[Array]]:
        leaves: list[Any] = list(self._constants)
        with setting(REGION, None), setting(OBSERVERS, ()), Boundary(scope=self._scope) as boundary:
            for (i, (dtype, is_traced, is_scalar)), x in zip(
                self._slots.items(), operands, strict=True
            ):
                # A backend widens 16-bit operands, and a program reuses their memory.
                x = backends.of([x]).run(cast, [x], {}, dtype)
                leaves[i] = x = x[()] if is_scalar else array_module(x).asarray(x)
                if is_traced:
                    leaves[i] = Tracer(Term(x), boundary.region)
                    leaves[i].lock = self._lock
            results, structure = flatten_resolved(
                self._function(*self._structure.unflatten(leaves))
            )
            arrays = {i: _data(x) for i, x in enumerate(results) if _is_result(x)}
        current_region().call.low_ops += boundary.region.call.low_ops
        for i, x in arrays.items():
            results[i] = _Slot(x.shape, x.dtype)
        return _Form(structure, results), list(arrays.values())

    def refuse(self, problem: str, remedy: str) -> NoReturn:
        problem = f"{self._name} needs values, so compiled code calls it, but it {problem}"
        raise TracingError(self._site.explain(problem, remedy))


def operands_of(args: Sequence[Any]) -> list[Array]:
    """Return the arrays among the arguments, or none if those are not a tree."""
    try:
        return list(filter(_is_operand, flatten_resolved(tuple(args))[0]))
    except ValueError:
        return []


def bind_callback(function: Callback, terms: Sequence[Term]) -> Any:
    """Record the call, and return tracers for its results."""
    slots = [x for x in function.form.leaves if type(x) is _Slot]
    sizes = (math.prod(x.shape) * x.dtype.itemsize for x in slots)
    *starts, size = itertools.accumulate(sizes, initial=0)
    if not slots:
        function.refuse("returns no array", "Return a number as a NumPy scalar.")
    operands = [Tracer(term, current_region()) for term in terms]
    packed = bind_as(None, callback, *operands, function=function, size=size)
    results = (
        bind_as(None, unpack, packed, start=start, to=slot.shape, held=slot.dtype)
        for start, slot in zip(starts, slots, strict=True)
    )
    leaves = [next(results) if type(x) is _Slot else x for x in function.form.leaves]
    return function.form.structure.unflatten(leaves)


def _is_operand(x: Any) -> bool:
    return type(x) is Tracer or is_plain_array(x)


def _is_result(x: Any) -> bool:
    is_scalar = isinstance(x, np.generic) and is_numeric(x.dtype)
    return is_scalar or _is_operand(x) or isinstance(x, float | complex)


def _data(x: Any) -> Array:
    data = term_of(x).data
    return data if hasattr(data, "dtype") else np.asarray(data)


def _is_close(x: Array, y: Array) -> bool:
    """A library that sums in threads need not repeat its last bits."""
    x, y = (np.asarray(to_host(z), complex) for z in (x, y))
    scale = np.abs(y[np.isfinite(y)]).max(initial=0)
    return np.allclose(x, y, rtol=0, atol=1e-5 * scale, equal_nan=True)
