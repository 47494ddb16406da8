"""Recording a call as a graph, without computing what depends on its arguments.

Such a value is unknown, and an array of zeros stands in for it. That array has the layout that
eager execution would give, so views and writes behave the same, and its pages are never touched.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from amp.base.devices import on_device, to_host
from amp.base.formats import Array, widened
from amp.compiling import placeholders
from amp.compiling.feeds import Feed
from amp.ir.graph import Node, Value
from amp.policy.scope import fixed_to
from amp.primitives import Kind, Primitive, movement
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
        term = Term(placeholders.like_argument(like))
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
        if op.kind is Kind.FUSED and dtype is not None:
            return self.run(cast, [_expand(op, terms, attrs, dtype, region)], {}, dtype, region)
        operands = [term.data for term in terms]
        if any(map(self.is_unknown, terms)):
            if op is movement.getitem and any(map(self._is_unknown_mask, terms[1:])):
                refuse_compiling("a boolean index gives a shape that depends on the data here")
            out = Term(placeholders.like_result(op, operands, attrs, dtype))
            self._unknown.add(out.identity())
        else:  # the code may look at it
            out = Term(placeholders.compute(op, operands, attrs, dtype))
        output = self._values[out.identity()] = out.identity()
        self.nodes.append(region.node(op, inputs, attrs, (output,)))
        return out

    def _is_unknown_mask(self, index: Term) -> bool:
        return index.dtype == np.bool_ and self.is_unknown(index)


def _expand(
    op: Primitive, terms: Sequence[Term], attrs: dict[str, Any], dtype: np.dtype, region: Region
) -> Term:
    """Record the float32 ops that a composite is made of, so that they fuse like any others."""
    inside = region.within(fixed_to(widened(dtype), op.tf32))

    def off_tape(term: Term) -> Any:
        if not hasattr(term.data, "dtype"):
            return term.data
        bare = Term(term.data)
        bare.value = term.identity()
        return Tracer(bare, inside)

    with setting(REGION, inside), setting(OBSERVERS, ()):
        return op.reference(*map(off_tape, terms), **attrs).term
