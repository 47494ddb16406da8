"""Differentiate recorded ops in reverse mode.

    y = multiply(x, w)    ->    dy = multiply(dz, z)
    z = exp(y)                  dx = multiply(dy, w);  dw = multiply(dy, x)

The ops were recorded after their casts, so each gradient has its forward op's precision. The
rules are made of primitives, so running them under another tape gives higher derivatives.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from amp.base.formats import Array, cotangent_dtype, is_float, widened, widest
from amp.base.sites import Site
from amp.ir.graph import Value
from amp.passes.cotangents import Cotangents, Patch, Updater
from amp.passes.regions import is_small
from amp.primitives import Kind, Primitive
from amp.primitives.accumulation import UPDATES
from amp.primitives.movement import getitem, setitem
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
"""A watcher is called with a step, an operand's position and value, and its gradient there.

It may not be called for a view, and the gradient may be written to once it has returned.
"""


def backward(
    steps: Iterable[Step | CustomStep],
    seeds: Iterable[tuple[Value, Array]],
    wanted: Sequence[Value],
    emit_in: Emitter,
    update: Updater,
    watch: Watcher | None = None,
) -> list[Array | None]:
    """Return the cotangents of `wanted`, with None for a zero. `steps` are in reverse order."""
    cotangents = Cotangents(emit_in, update)
    patched = cotangents.patched
    for seeded, seed in seeds:
        cotangents.add(seeded, seed, None)
    for step in steps:
        if isinstance(step, CustomStep):
            incoming = [output and cotangents.pop(output) for output in step.outputs]
            if any(g is not None for g in incoming):
                for value, part in zip(step.inputs, step.pullback(incoming), strict=True):
                    if value is not None and part is not None:
                        cotangents.add(value, part, step)
        elif step.op in UPDATES:
            _undo_update(step, cotangents, emit_in, update, watch)
        elif step.output in patched and _passes_patches(step, cotangents):
            continue
        elif (g := cotangents.pop(step.output)) is not None:
            for position, value in enumerate(step.inputs):
                if value is None:
                    continue
                if step.op is getitem and is_small(g.size, math.prod(value.shape)):
                    indices, index = step.saved["indices"], step.saved["index"]
                    cotangents.add_patch(value, Patch(g, indices, index, step))
                    if watch is not None and indices:
                        watch(step, 0, value, _pull_back(step, 0, value, g, emit_in))
                    continue
                part = _pull_back(step, position, value, g, emit_in)
                cotangents.add(value, part, step)
                if watch is not None:
                    watch(step, position, value, part)
    return [cotangents.pop(value) for value in wanted]


def _passes_patches(step: Step, cotangents: Cotangents) -> bool:
    source = step.inputs[0]
    if step.op.kind is not Kind.MOVEMENT or source is None:
        return False
    return cotangents.pass_patches(step.output, source, step.op, step.saved)


def _undo_update(
    step: Step, cotangents: Cotangents, emit_in: Emitter, update: Updater, watch: Watcher | None
) -> None:
    """Pull back through a `setitem` or an `index_add`, in place if the cotangent is private."""
    g = cotangents.pop_private(step.output)
    if not (private := g is not None) and (g := cotangents.pop(step.output)) is None:
        return
    target, value = step.inputs[:2]
    parts: list[tuple[int, Value, Array]] = []
    if value is not None:
        part = _pull_back(step, 1, value, g, emit_in)
        parts.append((1, value, part.copy("K") if private else part))
    if target is not None:
        if step.op is setitem:
            indices, index = step.saved["indices"], step.saved["index"]
            emit_in(step, g.dtype if private else cotangent_dtype(widest(g.dtype, target.dtype)))
            g, private = update(setitem, g, 0, *indices, index=index, donate=private), True
        elif not private:
            emit_in(step, g.dtype)
            g, private = g.copy("K"), True
        parts.insert(0, (0, target, g))
    for position, operand, part in parts:
        cotangents.add(operand, part, step, private and not position)
        if watch is not None:
            watch(step, position, operand, part)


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
