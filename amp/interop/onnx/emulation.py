"""Run a model with true rounding: compute each node in float32, and round each 16-bit value.

onnxruntime's CPU provider runs most float16 nodes in float32 and drops the casts between them, so
its own run of a converted model hides overflow.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from amp.interop.onnx import compound, products, schemas, tensors
from amp.interop.onnx.control import Control, Item, control_flow
from amp.interop.onnx.operators import Operator, captured
from amp.interop.onnx.plan import TypePlan
from amp.interop.onnx.tensors import FLOAT, FLOATS, is_narrow, rounded

NodeResults = Mapping[ir.Value, Any]
Held = Mapping[str, np.ndarray]
"""The values that a compound node holds inside, by name."""

_KEPT_WEIGHTS = 1 << 30
"""The bytes of weights to cache. The rest are read from the file again in each run."""


class _ScheduledNode(NamedTuple):
    node: ir.Node
    action: Operator | Control
    inside: compound.Steps | None
    outputs: list[ir.Value]
    dead: list[ir.Value]
    """The values that can be freed after this node."""


class Emulator:
    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self._sessions: dict[Any, Any] = {}
        self._steps: dict[ir.Graph, list[_ScheduledNode]] = {}
        self._weights: dict[tuple[ir.Value, ir.DataType | None], np.ndarray] = {}
        self._room = _KEPT_WEIGHTS

    def steps(self, graph: ir.Graph) -> list[_ScheduledNode]:
        if graph not in self._steps:
            steps, needed = [], set(graph.outputs)
            for node in reversed(graph):
                outputs = [value for value in node.outputs if value.name]
                touched = dict.fromkeys([*filter(None, node.inputs), *captured(node), *outputs])
                dead = [x for x in touched if x.graph is graph and x not in needed]
                needed.update(touched)
                inside = compound.steps_of(node, self._operator)
                steps.append(_ScheduledNode(node, self._action(node), inside, outputs, dead))
            self._steps[graph] = steps[::-1]
        return self._steps[graph]

    def weight(self, value: ir.Value, rounding: ir.DataType | None) -> np.ndarray:
        if (found := self._weights.get((value, rounding))) is None:
            assert value.const_value is not None
            found = tensors.read(value.const_value, rounding)
            if found.nbytes <= self._room:
                self._room -= found.nbytes
                self._weights[value, rounding] = found
        return found

    def _action(self, node: ir.Node) -> Operator | Control:
        if control := control_flow(node, self.model.opset_imports.get("", 0)):
            return control
        inside = [inner for graph in schemas.subgraphs(node) for inner in graph.all_nodes()]
        if function := self.model.functions.get(node.op_identifier()):
            inside += function.all_nodes()
        if any(is_narrow(x.dtype) for inner in inside for x in inner.outputs):
            raise ValueError(f"the 16-bit values inside the node {node.name} cannot be emulated")
        return self._operator(node)

    def _operator(self, node: ir.Node) -> Operator:
        return Operator(node, self.model, self._sessions)


class Run:
    """Runs a model once under a type plan. It holds both 16-bit and 32-bit floats as float32."""

    _wants_intermediates = False
    """Whether to compute what a float32 node would hold inside, were it 16-bit."""

    def __init__(self, emulator: Emulator, plan: TypePlan, limit: float = math.inf) -> None:
        """Set up a run that raises after `limit` nodes, since a 16-bit loop counter can stall."""
        self._emulator, self._plan, self._limit = emulator, plan, limit
        self._items: dict[ir.Value, Item] = {}
        self._occurrences: Counter[ir.Node] = Counter()
        self.nodes = 0
        self.graphs: set[ir.Graph] = set()
        """The graphs that this run has entered."""

    def __call__(self, feeds: Mapping[str, Any]) -> list[Item]:
        graph = self._emulator.model.graph
        for value in graph.inputs:
            if value.name in feeds:
                data = rounded(feeds[str(value.name)], self._plan.type_of(value))
                self._items[value] = self._entered(value, data)
        return self._call(graph, ())

    def _entered(self, value: ir.Value, data: Any) -> Item:
        """Wrap an input of the model. The audit overrides this to observe it."""
        return Item(data)

    def _ran(
        self, node: ir.Node, operands: dict[int, Item], inner: Held, results: NodeResults
    ) -> list[Item]:
        """Wrap a node's results. The audit overrides this to observe all the node's values."""
        return list(map(Item, results.values()))

    def _simulated(self, node: ir.Node, operands: Sequence[np.ndarray]) -> np.ndarray:
        """Compute a product that has a recipe. The audit overrides this to observe it."""
        return products.simulate(node, operands, self._plan.recipes[node])

    def _call(self, graph: ir.Graph, arguments: Sequence[Item]) -> list[Item]:
        self.nodes += 1
        self.graphs.add(graph)
        if self.nodes > self._limit:
            raise RuntimeError(f"the loop in {graph.name} does not end")
        self._items.update(zip(graph.inputs, arguments, strict=False))
        for step in self._emulator.steps(graph):
            self._items.update(zip(step.outputs, self._execute(step), strict=True))
            for value in step.dead:
                self._items.pop(value, None)
        return [self._read(value, self._plan.at_edge(value)) for value in graph.outputs]

    def _execute(self, step: _ScheduledNode) -> list[Item]:
        node, action, plan = step.node, step.action, self._plan
        if not isinstance(action, Operator):
            given = [self._read(x, plan.declared(x)) if x else Item(None) for x in node.inputs]
            items = action(node, given, self._call)
            return [item for value, item in zip(node.outputs, items, strict=False) if value.name]

        self.nodes += 1
        operands = {i: self._read(x, plan.read_as(node, i, x)) for i, x in action.inputs.items()}
        results: Sequence[Any]
        inner: Held
        arrays = [item.data for item in operands.values()]
        if node in plan.recipes:
            results, inner = [self._simulated(node, arrays)], {}
        else:
            computed = action(arrays, self._occurrences[node])
            results, inner = self._rounded_inside(step, operands, computed)
        made = {
            value: rounded(data, plan.type_of(value))
            for value, data in zip(step.outputs, results, strict=True)
        }
        self._occurrences[node] += 1
        return self._ran(node, operands, inner, made)

    def _rounded_inside(
        self, step: _ScheduledNode, operands: dict[int, Item], computed: Sequence[Any]
    ) -> tuple[Sequence[Any], Held]:
        """Redo a 16-bit compound node step by step. A float32 one keeps onnxruntime's results."""
        dtype = step.inside and self._plan.type_of(step.outputs[0])
        if not step.inside or dtype not in FLOATS or not computed[0].size:
            return computed, {}
        if dtype == FLOAT and not self._wants_intermediates:
            return computed, {}
        inner = compound.Intermediates(dtype)
        with np.errstate(all="ignore"):
            redone = step.inside({i: item.data for i, item in operands.items()}, computed, inner)
        return computed if dtype == FLOAT else redone, inner.held

    def _read(self, value: ir.Value, dtype: ir.DataType | None) -> Item:
        rounding = dtype if is_narrow(dtype) and dtype != self._plan.type_of(value) else None
        if (item := self._items.get(value)) is None:
            return Item(self._emulator.weight(value, rounding))
        return Item(rounded(item.data, rounding), item.sources) if rounding else item
