"""Run If, Loop, Scan and SequenceMap in Python, so that values inside are rounded and observed."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from amp.interop.onnx.tensors import FLOAT, FLOATS


class Item(NamedTuple):
    """Holds a value of a run, and the keys of the observed values that it came from."""

    data: Any
    sources: tuple[Hashable, ...] = ()


RunGraph = Callable[[ir.Graph, Sequence[Item]], list[Item]]
Control = Callable[[ir.Node, Sequence[Item], RunGraph], list[Item]]
"""Runs one control-flow node. An omitted input is an item whose data is None."""


def control_flow(node: ir.Node, opset: int) -> Control | None:
    if node.domain or (node.op_type == "Scan" and opset < 9):  # The old Scan had a batch axis.
        return None
    return {"If": _if, "Loop": _loop, "Scan": _scan, "SequenceMap": _map}.get(node.op_type)


def _if(node: ir.Node, inputs: Sequence[Item], call: RunGraph) -> list[Item]:
    (condition,) = inputs
    branch = node.attributes["then_branch" if condition.data.item() else "else_branch"]
    return [Item(x.data, x.sources + condition.sources) for x in call(branch.as_graph(), ())]


def _loop(node: ir.Node, inputs: Sequence[Item], call: RunGraph) -> list[Item]:
    body = node.attributes["body"].as_graph()
    limit, going, *state = [*inputs, Item(None), Item(None)][: max(len(inputs), 2)]
    going, steps = Item(np.array(True)) if going.data is None else going, []
    for step in itertools.count() if limit.data is None else range(limit.data.item()):
        if not going.data.item():
            break
        count = np.full([1] * len(body.inputs[0].shape or ()), step, np.int64)
        going, *results = call(body, [Item(count), going, *state])
        state = results[: len(state)]
        steps.append(results[len(state) :])
    scanned = enumerate(body.outputs[1 + len(state) :])
    results = [*state, *(_stacked([step[i] for step in steps], value, 0) for i, value in scanned)]
    return [Item(x.data, x.sources + going.sources) for x in results]


def _scan(node: ir.Node, inputs: Sequence[Item], call: RunGraph) -> list[Item]:
    body = node.attributes["body"].as_graph()
    carried = len(inputs) - node.attributes["num_scan_inputs"].as_int()

    def layout(side: str) -> Any:
        axes, backwards = (
            node.attributes.get_ints(f"scan_{side}_{name}") or itertools.repeat(0)
            for name in ("axes", "directions")
        )
        return zip(axes, (-1 if flag else 1 for flag in backwards), strict=False)

    columns = [
        [Item(np.array(row), x.sources) for row in np.moveaxis(x.data, axis, 0)[::order]]
        for x, (axis, order) in zip(inputs[carried:], layout("input"), strict=False)
    ]
    state, steps = list(inputs[:carried]), []
    for slices in zip(*columns, strict=True):
        results = call(body, [*state, *slices])
        state = results[:carried]
        steps.append(results[carried:])
    scanned = enumerate(zip(body.outputs[carried:], layout("output"), strict=False))
    return state + [
        _stacked([step[i] for step in steps[::order]], value, axis)
        for i, (value, (axis, order)) in scanned
    ]


def _map(node: ir.Node, inputs: Sequence[Item], call: RunGraph) -> list[Item]:
    body = node.attributes["body"].as_graph()
    steps = [
        call(body, [Item(x.data[i], x.sources) if type(x.data) is list else x for x in inputs])
        for i in range(len(inputs[0].data))
    ]
    columns = ([step[i] for step in steps] for i in range(len(body.outputs)))
    return [Item([x.data for x in column], _sources(column)) for column in columns]


def _stacked(rows: Sequence[Item], value: ir.Value, axis: int) -> Item:
    if rows:
        return Item(np.stack([row.data for row in rows], axis), _sources(rows))
    shape = [size if isinstance(size, int) else 0 for size in value.shape or ()]
    dtype = FLOAT if value.dtype is None or value.dtype in FLOATS else value.dtype
    return Item(np.moveaxis(np.empty([0, *shape], dtype.numpy()), 0, axis))


def _sources(items: Sequence[Item]) -> tuple[Hashable, ...]:
    return tuple(dict.fromkeys(source for item in items for source in item.sources))
