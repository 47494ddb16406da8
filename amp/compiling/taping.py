"""Put recorded nodes on a tape, just as running them under a gradient would have."""

import dataclasses
from collections.abc import Mapping, Sequence

from amp.ir.graph import Node, Value
from amp.primitives import subgraphs
from amp.tracing.recompute import Segment
from amp.tracing.steps import add_step
from amp.tracing.tape import Tape
from amp.tracing.term import Term


def put_on_tape(
    nodes: Sequence[Node],
    tape: Tape,
    terms: Mapping[Value, Term],
    segments: tuple[Segment, ...] = (),
) -> None:
    """Add a step for each node that the gradient flows through.

    `terms` has each value's term, which says what flows through it. `segments` has one item for
    each `recompute` that encloses the nodes.
    """
    for node in nodes:
        if node.body is None:
            _put_op(node, tape, terms, segments)
        elif node.op is subgraphs.recompute:
            segment = Segment([tape], node.site)
            put_on_tape(node.body.nodes, tape, terms, (*segments, segment))
            segment.drop()
        else:
            put_on_tape(node.body.nodes, tape, terms, segments)
            if node.attrs["tape"] is tape:
                tape.steps.append(node.attrs["step"])


def _put_op(
    node: Node, tape: Tape, terms: Mapping[Value, Term], segments: Sequence[Segment]
) -> None:
    operands, out = [terms[value] for value in node.inputs], terms[node.output]
    if out.value is not node.output:  # an inner gradient recomputed a value that has a step already
        return
    if tape in out.tapes:
        add_step(tape, node.op, operands, node.attrs, out, node.site)
    for segment in segments:
        inputs = tuple(term.identity() for term in operands)
        segment(dataclasses.replace(node, inputs=inputs), operands, out)
