"""Differentiate recorded ops in reverse mode.

    y = multiply(x, w)    ->    dy = multiply(dz, z)
    z = exp(y)                  dx = multiply(dy, w);  dw = multiply(dy, x)

The ops were recorded after their casts, so each gradient has its forward op's precision. The
rules are made of primitives, so running them under another tape gives higher derivatives.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from amp.base.formats import Array, cotangent_dtype, is_float, widened, widest
from amp.base.sites import Site
from amp.ir.graph import Value
from amp.primitives import Kind, Primitive
from amp.primitives.elementwise import add, cast
from amp.primitives.reductions import sum_


@dataclass(slots=True, eq=False)
class Step:
    """A step records a primitive that ran, with what its gradient rules asked to keep."""

    op: Primitive
    inputs: Sequence[Value | None]
    """An operand that needs no gradient is None here."""
    output: Value
    saved: dict[str, Any]
    site: Site


@dataclass(slots=True, eq=False)
class CustomStep:
    """A custom step records a call of a function whose gradient the user wrote."""

    op: str
    inputs: Sequence[Value | None]
    outputs: Sequence[Value | None]
    pullback: Callable[[list[Array | None]], Sequence[Array | None]]
    saved: dict[str, Any]
    site: Site


Emitter = Callable[[Step | CustomStep | None, np.dtype], None]
"""An emitter is told which step's gradient the next ops belong to, and their float dtype."""

Watcher = Callable[[Step, int, Value, Array], None]
"""A watcher is called with a step, an operand's position and value, and its gradient there."""


def backward(
    steps: Iterable[Step | CustomStep],
    seeds: Iterable[tuple[Value, Array]],
    wanted: Sequence[Value],
    emit_in: Emitter,
    watch: Watcher | None = None,
) -> list[Array | None]:
    """Return the cotangents of `wanted`, with None for a zero. `steps` are in reverse order."""
    cotangents = _Cotangents(emit_in)
    for seeded, seed in seeds:
        cotangents.add(seeded, seed, None)
    for step in steps:
        if isinstance(step, CustomStep):
            incoming = [output and cotangents.pop(output) for output in step.outputs]
            if any(g is not None for g in incoming):
                for value, part in zip(step.inputs, step.pullback(incoming), strict=True):
                    if value is not None and part is not None:
                        cotangents.add(value, part, step)
        elif (g := cotangents.pop(step.output)) is not None:
            for position, value in enumerate(step.inputs):
                if value is not None:
                    part = _pull_back(step, position, value, g, emit_in)
                    cotangents.add(value, part, step)
                    if watch is not None:
                        watch(step, position, value, part)
    return [cotangents.pop(value) for value in wanted]


def _pull_back(step: Step, position: int, operand: Value, g: Array, emit_in: Emitter) -> Array:
    rule = step.op.gradient(position)
    assert rule is not None
    # A float32 bias that is added to 16-bit rows gets a float32 gradient, summed in float32.
    dtype = cotangent_dtype(widest(step.output.dtype, operand.dtype))
    summed_later = step.op.kind is Kind.ELEMENTWISE and operand.shape != step.output.shape
    emit_in(step, dtype if rule.single_op and not summed_later else widened(dtype))

    step.saved["shape"], step.saved["position"] = operand.shape, position
    needed = map(step.saved.__getitem__, rule.needs)
    if step.output.dtype.kind == "c":  # PyTorch's convention: the conjugate of the derivative
        part = rule.function(g.conj(), *needed).conj()
    else:
        part = rule.function(g, *needed)
    if step.output.dtype.kind == "c" and is_float(operand.dtype):
        part = part.real
    if part.shape != operand.shape:
        emit_in(step, dtype)
        part = _unbroadcast(part, operand.shape)
    return part


def _unbroadcast(x: Array, shape: tuple[int, ...]) -> Array:
    aligned = ((1,) * x.ndim + shape)[len(shape) :]
    axis = tuple(i for i, n in enumerate(aligned) if n != x.shape[i])
    return (sum_(x, axis=axis, keepdims=True) if axis else x).reshape(shape)


class _Cotangents:
    """This sums each value's cotangents in float32, and rounds the total once.

    The latest part is held back, so that the last addition can write the value's own dtype.
    """

    def __init__(self, emit_in: Emitter) -> None:
        self._emit_in = emit_in
        self._parts: dict[Value, tuple[Array | None, Array, Step | CustomStep | None]] = {}

    def add(self, value: Value, part: Array, step: Step | CustomStep | None) -> None:
        total, latest, _ = self._parts.get(value, (None, None, None))
        if total is not None:
            self._emit_in(step, widened(value.dtype))
            latest = add(total, latest)
        self._parts[value] = (latest, part, step)

    def pop(self, value: Value) -> Array | None:
        if value not in self._parts:
            return None
        total, latest, step = self._parts.pop(value)
        dtype = cotangent_dtype(value.dtype)
        if total is None and latest.dtype == dtype:
            return latest
        self._emit_in(step, dtype)
        return cast(latest) if total is None else add(total, latest)
