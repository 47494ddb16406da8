"""Recording a call as a graph, without computing what depends on its arguments.

Such a value is unknown, and an array of zeros stands in for it. That array has the layout that
eager execution would give, so views and writes behave the same, and its pages are never touched.
"""

import math
import mmap
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from amp import backends
from amp.backends import reference
from amp.base.devices import Device, common_device, device_of, on_device, to_host, zeros
from amp.base.formats import Array, widened
from amp.base.sites import caller
from amp.compiling.feeds import Feed
from amp.ir.graph import Node, Value
from amp.primitives import Kind, Primitive, linalg, movement
from amp.primitives.elementwise import cast
from amp.tracing.context import OBSERVERS, REGION, Region, setting
from amp.tracing.escapes import refuse_compiling
from amp.tracing.tape import Tape, owner
from amp.tracing.term import Term
from amp.tracing.tracer import Tracer


class Recording:
    def __init__(self, tapes: Sequence[Tape]) -> None:
        """`tapes` is the call's own list of them."""
        self._tapes = tapes
        self.feeds: list[Feed] = []
        self.nodes: list[Node] = []
        self.stand_ins: dict[int, Any] = {}
        """What a boundary gives for each of the call's arrays and Generators, by its id."""
        self.borrowed: list[weakref.ref[np.ndarray]] = []
        """The plain arrays that were taken for constants."""
        self._values: dict[Value, Value] = {}
        self._unknown: set[Value] = set()

    def unknown(self, like: Array) -> Term:
        """A new input of the graph."""
        steps = _steps(like)
        shape = tuple(n * abs(step) for n, step in zip(like.shape, steps, strict=True))
        roomy = _zeros(like, shape, device_of(like))
        term = Term(roomy[tuple(slice(None, None, s) for s in steps)] if steps else roomy)
        self._values[term.identity()] = term.identity()
        self._unknown.add(term.identity())
        return term

    def is_unknown(self, term: Term) -> bool:
        return term.value in self._unknown

    def value(self, term: Term) -> Value:
        """The graph's value for `term`. One that no node made is a constant."""
        value = term.identity()
        if value not in self._values:
            if any(tape not in self._tapes for tape in term.open_tapes()):
                problem = "a differentiated array comes from a closure here"
                refuse_compiling(problem, "Pass it as an argument.")
            data = term.data
            if isinstance(data, np.ndarray):
                self.borrowed.append(weakref.ref(owner(data)))
                data = data.copy()
            elif on_device(data):
                self.borrowed.append(weakref.ref(data if data.base is None else data.base))
                data = to_host(data)[()]
            self._values[value] = Value(value.shape, value.dtype, data)
        return self._values[value]

    def redefine(self, value: Value, term: Term) -> None:
        """From here on, ops that read `value` read `term`, which is equal to it."""
        self._values[value] = self.value(term)

    def run(
        self,
        op: Primitive,
        terms: Sequence[Term],
        attrs: dict[str, Any],
        dtype: np.dtype | None,
        region: Region,
    ) -> Term:
        inputs = tuple(map(self.value, terms))
        if op.kind is Kind.COMPOSITE and dtype is not None:
            return self.run(cast, [_expand(op, terms, attrs, dtype, region)], {}, dtype, region)
        operands = [term.data for term in terms]
        if any(map(self.is_unknown, terms)):
            if op is movement.getitem and any(map(self._is_unknown_mask, terms[1:])):
                refuse_compiling("a boolean index gives a shape that depends on the data here")
            out = Term(_placeholder(op, operands, attrs, dtype))
            self._unknown.add(out.identity())
        else:  # the code may look at it
            out = Term(_run(op, operands, attrs, dtype))
        output = self._values[out.identity()] = out.identity()
        step = region.backward_of
        site = step.site if step else caller()
        self.nodes.append(Node(op, inputs, attrs, output, site, backward_of=step and step.op))
        return out

    def _is_unknown_mask(self, index: Term) -> bool:
        return index.dtype == np.bool_ and self.is_unknown(index)


def _expand(
    op: Primitive, terms: Sequence[Term], attrs: dict[str, Any], dtype: np.dtype, region: Region
) -> Term:
    """Record the float32 ops that a composite is made of, so that they fuse like any others."""
    inside = Region(region.call, fixed=widened(dtype), backward_of=region.backward_of, tf32=op.tf32)

    def off_tape(term: Term) -> Any:
        if not hasattr(term.data, "dtype"):
            return term.data
        bare = Term(term.data)
        bare.value = term.identity()
        return Tracer(bare, inside)

    with setting(REGION, inside), setting(OBSERVERS, ()):
        return op.reference(*map(off_tape, terms), **attrs).term


def _placeholder(
    op: Primitive, operands: list[Array], attrs: dict[str, Any], dtype: np.dtype | None
) -> Array:
    """Zeros like the op's result. A costly op runs on a corner of its operands for its layout."""
    shapes: list[tuple[int, ...]] = [getattr(x, "shape", ()) for x in operands]
    device = common_device(operands)
    if op.kind is Kind.ELEMENTWISE:
        shape = np.broadcast_shapes(*shapes)
    elif op.kind is Kind.REDUCTION:
        lengths = [None if i in attrs["axis"] else n for i, n in enumerate(shapes[0])]
        shape = tuple(1 if n is None else n for n in lengths if n is not None or attrs["keepdims"])
    elif op.plain_name in ("matmul", "solve") and shapes[0][-1] == shapes[1][-2]:
        batch = np.broadcast_shapes(shapes[0][:-2], shapes[1][:-2])
        op, shape = linalg.matmul, (*batch, shapes[0][-2], shapes[1][-1])
    else:
        result = _run(op, operands, attrs, dtype)
        return result if op.kind is Kind.MOVEMENT else _zeros(result, result.shape, device)
    return _zeros(reference.run(op, list(map(_corner, operands)), attrs, dtype), shape, device)


def _run(op: Primitive, operands: list[Array], attrs: dict[str, Any], dtype: Any) -> Array:
    """On the host, without kernels that the replay might never need built."""
    backend = backends.of(operands) if any(map(on_device, operands)) else reference
    return backend.run(op, operands, attrs, dtype)


def _corner(x: Array) -> Array:
    """At most two elements along each axis, on the host."""
    if on_device(x):
        return _zeros(x, tuple(min(n, 2) for n in x.shape), None)
    return x[(slice(2),) * x.ndim] if np.ndim(x) else x


def _steps(x: Array) -> list[int]:
    """Steps that give an array the gaps and directions of `x`, which decide if a reshape copies."""
    steps, extent = [1] * x.ndim, x.itemsize
    for axis in sorted(range(x.ndim), key=lambda axis: abs(x.strides[axis])):
        if x.shape[axis] > 1:
            stride = x.strides[axis]
            steps[axis] = (1 if abs(stride) == extent else 2) * (-1 if stride < 0 else 1)
            extent = abs(stride) * x.shape[axis]
    return steps


def _zeros(like: Array, shape: tuple[int, ...], device: Device) -> Array:
    """`np.zeros_like`, which would write to every page."""
    order = sorted(range(len(shape)), key=lambda axis: -abs(like.strides[axis]))
    lengths, dtype = tuple(shape[axis] for axis in order), like.dtype.newbyteorder("=")
    if device is None and (size := math.prod(shape) * dtype.itemsize) >= 1 << 18:
        # `np.zeros` would clear memory that malloc has used before.
        made = np.ndarray(lengths, dtype, mmap.mmap(-1, size, access=mmap.ACCESS_COPY))
    else:
        made = zeros(lengths, dtype, device)
    if isinstance(like, np.generic) and device is None:
        return made[()]
    return made if order == sorted(order) else made.transpose(np.argsort(order).tolist())
