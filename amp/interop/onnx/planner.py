"""Turn a policy into a type plan, by asking the precision rule once for each node."""

import functools
from collections import Counter

import numpy as np
import onnx_ir as ir

from amp.base.formats import FLOAT32
from amp.base.recipes import Rounded, rounded_by
from amp.interop.onnx import cuda_kernels, economy, products, quantised, schemas, tensors
from amp.interop.onnx.constants import MOVES, Constants, is_lookup
from amp.interop.onnx.control import control_flow
from amp.interop.onnx.operators import PRODUCTS
from amp.interop.onnx.plan import TypePlan, is_cast
from amp.interop.onnx.schemas import Ties
from amp.interop.onnx.tensors import FLOAT, SMALL, is_narrow
from amp.policy.lists import listed_ops
from amp.policy.policy import Policy, kept_entries, listing, mentions_recipes, recipes_at
from amp.policy.rule import Operand, decide, entry_casts
from amp.policy.site_entry import MATMULS, SiteEntry, matches

FIRST_OPSET = 7
"""The oldest opset to convert. Cast had another signature before it."""


class Planner:
    """Makes plans for one model, and caches what no policy changes: tied types and constants."""

    def __init__(self, model: ir.Model, *, keep_io_types: bool = True) -> None:
        self.model, self._keep_io_types = model, keep_io_types
        opsets = model.opset_imports if model.opset_imports.get("", 0) >= FIRST_OPSET else {}
        found = {
            node: tied
            for node in _reachable(model.graph, opsets.get("", 0))
            if (tied := schemas.ties(node, opsets))
        }
        self.converted = _format_of(found)
        """The 16-bit format of a model that is in one already. It is then judged as it stands."""
        self.ties = {
            n: tied for n, tied in found.items() if tied.dtype == (self.converted or FLOAT)
        }
        self.quantised = frozenset() if self.converted else quantised.grouped(self.ties)
        """The nodes that a runtime fuses into integer kernels."""
        self._constants = Constants(self.ties)
        self._by_name = {node.name: node for node in model.graph.all_nodes()}
        self._matches = functools.cache(self._nodes_of)

    def plan(self, policy: Policy) -> TypePlan:
        low = tensors.type_of(policy.dtype)
        plan = TypePlan(self.ties, swapped={self.converted: low} if self.converted else {})
        plan.recipes = self.recipes(policy)
        if low == FLOAT:
            return plan
        if not self.converted:
            self._plan_edges(plan, policy, low)
        pinned = self.pinned(policy)
        for node, tied in self.ties.items():
            if not self._may_narrow(node, low) or node in pinned:
                plan.assign(node, FLOAT)
            elif not tied.outputs:
                plan.assign(node, low if self._loses_nothing(plan, node, low) else FLOAT)
            else:
                plan.assign(node, self._decide(plan, policy, node, low))
        followers = (n for n in self.ties if listing(policy, n.op_type).list == "follow")
        if not self.converted:
            economy.widen(plan, [n for n in followers if plan.precisions[n] == low])
        return plan

    def plan_to_write(self, policy: Policy) -> TypePlan:
        """Return a plan that computes what `plan` does, with fewer casts and narrower weights."""
        plan, low, pinned = self.plan(policy), tensors.type_of(policy.dtype), self.pinned(policy)
        exact = [
            node
            for node in self.ties
            if node.op_type in schemas.TYPED_BY_ATTRIBUTE
            or (node.op_type in MOVES and listing(policy, node.op_type).list == "follow")
            if plan.precisions[node] == FLOAT and self._may_narrow(node, low) and node not in pinned
        ]
        economy.narrow(plan, exact, low)
        return plan

    def recipes(self, policy: Policy) -> dict[ir.Node, Rounded]:
        """Return how each product rounds its operands, if the policy gives it a recipe."""
        found, spared = {}, self.pinned(policy) | self.quantised
        for node in self.ties if mentions_recipes(policy) else ():
            op = node.op_type
            is_matmul = op in MATMULS["node"] and not node.domain
            if is_matmul and node not in spared and listing(policy, op).list == "allow":
                stored = products.stored_weight(node)
                shape = stored and tuple(stored[0].shape.numpy())
                recipes = recipes_at(policy, op, None, str(node.name), shape, set())
                if (rounded := rounded_by(recipes, stored and 1)) and rounded.operands:
                    found[node] = rounded
        return found

    def pinned(self, policy: Policy) -> frozenset[ir.Node]:
        return frozenset().union(*map(self._matches, kept_entries(policy)))

    def stale(self, policy: Policy) -> list[SiteEntry]:
        def nodes(entry: SiteEntry) -> list[ir.Node]:
            found = self._matches(entry)
            return [x for x in found if not entry.matmul or x.op_type in MATMULS["node"]]

        return [entry for entry in policy.sites if not nodes(entry)]

    def runs_on_cuda(self, node: ir.Node, low: ir.DataType) -> bool:
        return cuda_kernels.has_kernel(node, self.model.opset_imports[""], low)

    def _may_narrow(self, node: ir.Node, low: ir.DataType) -> bool:
        """Return whether a runtime would take the node in `low`, whatever the policy says."""
        if low not in self.ties[node].narrow_types or node in self.quantised:
            return False
        return bool(self.converted) or self.runs_on_cuda(node, low)

    def _nodes_of(self, entry: SiteEntry) -> frozenset[ir.Node]:
        by_name = self._by_name
        named = by_name.values() if "*" in str(entry.node) else [by_name.get(entry.node)]
        found = (node for node in named if node is not None)
        return frozenset(node for node in found if matches(entry, node.op_type, None, node.name))

    def _plan_edges(self, plan: TypePlan, policy: Policy, low: ir.DataType) -> None:
        graph = self.model.graph
        if not any(low in tied.narrow_types for tied in self.ties.values()):
            return
        for value in (*graph.inputs, *graph.outputs):
            if value.type != ir.TensorType(FLOAT) or value.is_initializer():
                continue
            if not self._keep_io_types:
                plan.edges[value] = low
            if value.is_graph_input():
                rank = 2 if value.shape is None else len(value.shape)
                enters = entry_casts(policy, Operand(FLOAT32, rank)) and not value.is_graph_output()
                if enters or not self._keep_io_types:
                    plan.types[value] = low

    def _decide(
        self, plan: TypePlan, policy: Policy, node: ir.Node, low: ir.DataType
    ) -> ir.DataType:
        in_16_bits, op = Operand(low.numpy(), 2), node.op_type
        values = (node.inputs[position] for position in self.ties[node].inputs)
        # ONNX gives tied operands one type, so even a computed scalar counts as a matrix.
        computed = [
            Operand((plan.type_of(x) or FLOAT).numpy(), 2)
            for x in values
            if x is not None and x not in self._constants
        ]
        if self.converted:  # Its lists were applied, so only a float32 operand widens a node.
            follows = decide(_following(policy.dtype), "Add", [in_16_bits, *computed], FLOAT32)
            return low if op in PRODUCTS or follows.dtype != FLOAT32 else FLOAT
        if op in schemas.TYPED_BY_ATTRIBUTE or self._constants.keep_wide(node, low):
            return FLOAT
        if is_lookup(node):  # a table is stored as any other matrix of weights is
            computed = [in_16_bits]
        elif op == "Mul" and node.inputs[0] is node.inputs[1]:
            op = "Pow"
        elif keeps_a_total(node):
            op = "CumSum"
        return tensors.type_of(decide(policy, op, computed, FLOAT32).dtype)

    def _loses_nothing(self, plan: TypePlan, node: ir.Node, low: ir.DataType) -> bool:
        """Return whether an op with no float result, such as Less, can read 16 bits exactly."""

        def fits(x: ir.Value | None) -> bool:
            if x is None or plan.type_of(x) == low:
                return True
            if not (weight := tensors.weight(x)) or weight.size > SMALL:
                return False
            return np.array_equal(tensors.read(weight), tensors.read(weight, low))

        operands = [node.inputs[i] for i in self.ties[node].inputs]
        return (
            bool(self.converted or node.op_type in listed_ops("onnx"))
            and any(x is not None and plan.type_of(x) == low for x in operands)
            and all(map(fits, operands))
        )


def keeps_a_total(node: ir.Node) -> bool:
    """Return whether a node is a scatter that accumulates, and so rounds at each update."""
    is_scatter = node.op_type in ("ScatterElements", "ScatterND")
    return is_scatter and node.attributes.get_string("reduction") in ("add", "mul")


@functools.cache
def _following(dtype: str) -> Policy:
    return Policy(dtype, framework="onnx")


def _reachable(graph: ir.Graph, opset: int) -> list[ir.Node]:
    """Return the nodes in order, with those of the subgraphs that the emulator runs itself."""
    nodes = []
    for node in graph:
        nodes.append(node)
        if control_flow(node, opset):
            for body in schemas.subgraphs(node):
                nodes += _reachable(body, opset)
    return nodes


def _format_of(ties: dict[ir.Node, Ties]) -> ir.DataType | None:
    """Return the 16-bit format that a model is already in, or None.

    Its matmuls and convolutions decide, since a float32 model may well have a cast or a 16-bit
    table.
    """
    dtypes = [tied.dtype for node, tied in ties.items() if node.op_type in PRODUCTS]
    telling = dtypes or [tied.dtype for node, tied in ties.items() if not is_cast(node)]
    formats = Counter(dtype for dtype in telling if is_narrow(dtype))
    return max(formats, key=formats.__getitem__, default=None)
