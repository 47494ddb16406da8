"""Let the audit run ONNX models, by turning the emulator's runs into events."""

import dataclasses
import functools
import math
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any

import numpy as np
import onnx_ir as ir

from amp.auditor.subject import Event, Matmul, Observer, Output, Place, Terms
from amp.interop.onnx import products, tensors
from amp.interop.onnx.constants import MOVES, is_lookup
from amp.interop.onnx.control import Item
from amp.interop.onnx.emulation import Emulator, Held, NodeResults, Run
from amp.interop.onnx.operators import PRODUCTS
from amp.interop.onnx.plan import TypePlan
from amp.interop.onnx.planner import Planner
from amp.interop.onnx.tensors import FLOATS, is_narrow
from amp.policy.policy import Policy, listing, mentions_recipes
from amp.policy.site_entry import SiteEntry

Feeds = Mapping[str, Any]
_Facts = Mapping[ir.Node, "_NodeFacts"]

_SUMS = ("CumSum", "Gemm", "MatMul", "Mean", "ReduceMean", "ReduceSum", "Sum")
_ADDS: dict[str, Terms] = {"Add": "two", "Sub": "two", **dict.fromkeys(_SUMS, "many")}


class OnnxSubject:
    recipes: Set[str] = frozenset()

    def __init__(
        self, name: str, planner: Planner, batches: Sequence[Feeds], given: Policy
    ) -> None:
        self.name, self.batches = name, len(batches)
        self.notes: list[str] = []
        self.expected: dict[int, list[Output]] = {}
        """Each batch's outputs in float32."""
        self.reached: set[ir.Graph] = set()
        """The graph, and the branches and loop bodies that a batch enters in float32."""
        self._planner, self.feeds = planner, batches
        self._emulator = Emulator(planner.model)
        self._facts = {x: _NodeFacts(x, planner, given) for x in planner.model.graph.all_nodes()}
        self._plan_for = functools.lru_cache(maxsize=1)(planner.plan)
        self._limits: dict[int, float] = {}

    def run(self, policy: Policy, batch: int, observer: Observer) -> list[Output]:
        plan, limit = self._plan_for(policy), self._limits.get(batch, math.inf)
        run = _ObservedRun(self._emulator, plan, limit, self._facts, observer)
        outputs = comparable(self._planner.model.graph, run(self.feeds[batch]))
        if not outputs:
            raise ValueError(f"{self.name} gives no tensor to compare")
        if policy.dtype == "float32" and not mentions_recipes(policy):
            self.expected[batch], self._limits[batch] = outputs, 10 * run.nodes + 1000
            self.reached |= run.graphs
        return outputs


def comparable(graph: ir.Graph, items: Sequence[Item]) -> list[Output]:
    """Return a run's outputs as numeric arrays, also where they are sequences, maps or strings."""

    def arrays(name: str, data: Any) -> Iterator[tuple[str, np.ndarray]]:
        if isinstance(data, list):
            for i, element in enumerate(data):
                yield from arrays(f"{name}.{i}", element)
            yield f"{name}.length", np.array(len(data))
        elif isinstance(data, dict):
            yield name, np.array(list(data.values()))
        elif isinstance(data, np.ndarray) and data.dtype == object:
            yield name, np.reshape([zlib.crc32(text.encode()) for text in data.flat], data.shape)
        elif isinstance(data, np.ndarray):
            yield name, data
        elif data is not None:
            raise ValueError(f"the output {name} has a type that cannot be compared")

    return [
        Output(name, values, item.sources)
        for value, item in zip(graph.outputs, items, strict=True)
        for name, values in arrays(str(value.name), item.data)
    ]


class _NodeFacts:
    """Holds the parts of a node's events that are the same under every policy."""

    def __init__(self, node: ir.Node, planner: Planner, given: Policy) -> None:
        tied, op = planner.ties.get(node), node.op_type
        place = Place(name=str(node.name), path=_module(node))
        entries = (SiteEntry(node=node.name),) if tied and tied.outputs else ()
        self.event = Event(node.name, op, place, entries, _ADDS.get(op))
        narrows = op in PRODUCTS or listing(given, op).list == "allow"
        self.narrows = tied.inputs if tied and narrows else ()
        floats = sum(x is not None and x.dtype in FLOATS for x in node.inputs)
        self.only_moves = op in MOVES and floats < 2 and not is_lookup(node) and not self.narrows
        self.fill = _fill(node)


class _ObservedRun(Run):
    """Reports a run's values as events, but not those of nodes that only move data or shapes."""

    _wants_intermediates = True

    def __init__(
        self, emulator: Emulator, plan: TypePlan, limit: float, facts: _Facts, observer: Observer
    ) -> None:
        super().__init__(emulator, plan, limit)
        self._facts, self._observer = facts, observer

    def __call__(self, feeds: Feeds) -> list[Item]:
        return list(map(self._left, self._emulator.model.graph.outputs, super().__call__(feeds)))

    def _entered(self, value: ir.Value, data: Any) -> Item:
        return self._at_edge("input", value, Item(data), value.dtype, self._plan.type_of(value))

    def _simulated(self, node: ir.Node, operands: Sequence[np.ndarray]) -> np.ndarray:
        if see := self._observer.products:
            matmul = Matmul(SiteEntry(node=node.name), node.op_type, self._facts[node].event.place)
            see(matmul, self._plan.recipes[node], *products.factors(node, operands))
        return super()._simulated(node, operands)

    def _left(self, value: ir.Value, item: Item) -> Item:
        plan = self._plan
        return self._at_edge("output", value, item, plan.type_of(value), plan.at_edge(value))

    def _at_edge(self, side: str, value: ir.Value, item: Item, before: Any, after: Any) -> Item:
        """Report a model input or output, whose type changes from `before` to `after`."""
        if not _is_float(item.data):
            return item
        key, place = (side, value.name), Place(name=str(value.name))
        low = _narrow_dtype(after) if after != before else None
        event = Event(key, f"the {side}", place, rounded_to=low, sources=item.sources)
        self._observer.see(event, item.data)
        return Item(item.data, (key,))

    def _ran(
        self, node: ir.Node, operands: dict[int, Item], inner: Held, results: NodeResults
    ) -> list[Item]:
        facts, plan, op = self._facts[node], self._plan, node.op_type
        occurrence = self._occurrences[node]
        if op in ("Shape", "Size"):
            return super()._ran(node, operands, inner, results)
        upstream = {i: item.sources for i, item in operands.items()}
        for i in facts.narrows:
            value = node.inputs[i]
            assert value is not None
            dtype, key = plan.read_as(node, i, value), (node.name, occurrence, "operand", i)
            low = _narrow_dtype(dtype) if dtype != plan.type_of(value) else None
            event = facts.event.sibling(key, "operand", low, upstream[i])
            self._observer.see(event, operands[i].data)
            upstream[i] = (key,)

        sources = tuple(dict.fromkeys(key for keys in upstream.values() for key in keys))
        for label, data in inner.items():  # Each is an operand of the node's next step.
            step, low = (node.name, occurrence, label), _narrow_dtype(plan.type_of(node.outputs[0]))
            event = facts.event.sibling(step, "operand", low, sources)
            event.place = dataclasses.replace(
                event.place, path=(*(event.place.path or [op]), label)
            )
            self._observer.see(event, data)
            sources = (*sources, step)
        made = []
        for value, data in results.items():
            is_discrete = sources and isinstance(data, np.ndarray) and data.dtype.kind in "biu"
            if facts.only_moves or not (is_discrete or _is_float(data)):
                made.append(Item(data, sources))
                continue
            name, low = (value.name, occurrence), _narrow_dtype(plan.type_of(value))
            event = facts.event.sibling(name, "result", low, sources)
            event.fill = facts.fill
            if op in PRODUCTS and not node.domain and not made:
                event.flops = _flops(node, [item.data for item in operands.values()], data)
                event.low_flops = low is not None
            self._observer.see(event, data)
            made.append(Item(data, (name,)))
        return made


def _narrow_dtype(dtype: Any) -> np.dtype | None:
    return dtype.numpy() if is_narrow(dtype) else None


def _is_float(data: Any) -> bool:
    return isinstance(data, np.ndarray) and data.dtype.kind == "f"


def _module(node: ir.Node) -> tuple[str, ...]:
    """Return the module and the op that PyTorch's exporter recorded as a node's origin."""
    scopes = re.findall(r"'([^']*)'", node.metadata_props.get("pkg.torch.onnx.name_scopes", ""))
    return tuple(filter(None, scopes[-2:]))


def _fill(node: ir.Node) -> float:
    weights = (tensors.weight(x) for x in node.inputs if x is not None and x.dtype in FLOATS)
    scalars = (x for x in weights if x and x.size == 1 and node.op_type in ("Max", "Mul", "Where"))
    return min((tensors.read(x).item() for x in scalars), default=0.0)


def _flops(node: ir.Node, operands: Sequence[np.ndarray], result: np.ndarray) -> float:
    first, second = operands[0], operands[min(1, len(operands) - 1)]
    match node.op_type:
        case "MatMul":
            return 2 * result.size * first.shape[-1]
        case "Gemm":
            return 2 * first.size * result.shape[1]
        case "Conv":
            return 2 * result.size * math.prod(second.shape[1:])
        case "ConvTranspose":
            return 2 * first.size * math.prod(second.shape[1:])
        case "Attention":
            return 4 * first.size * second.shape[-2]
    terms, arrow, kept = node.attributes["equation"].as_string().replace(" ", "").partition("->")
    sizes: dict[str, int] = {}
    for term, operand in zip(terms.split(","), operands, strict=True):
        head, _, tail = term.partition("...")
        sizes |= zip(head, operand.shape, strict=False)
        sizes |= zip(tail[::-1], operand.shape[::-1], strict=False)
    summed = (x for x in sizes if (x not in kept if arrow else terms.count(x) > 1))
    return 2 * result.size * math.prod(map(sizes.__getitem__, summed))
