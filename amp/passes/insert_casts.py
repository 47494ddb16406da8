"""Insert the casts that the precision rule asks for, and give each result its dtype.

Before, with a float16 policy in the scope of both nodes:

    %0: float32[4,3] = matmul(%x, %w)
    %1: float32[4,3] = exp(%0)

After:

    %0: float16[4,2] = cast(%x)        # for matmul
    %1: float16[2,3] = cast(%w)        # for matmul
    %2: float16[4,3] = matmul(%0, %1)  # allow
    %3: float32[4,3] = exp(%2)         # deny
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from amp.base.errors import PrecisionWarning, TracingError
from amp.base.files import FilePath
from amp.base.formats import widest
from amp.base.sites import caller
from amp.ir.graph import Graph, Node, Value, literal
from amp.passes.decisions import chooser, describe, variant, weakened
from amp.policy.policy import Policy, entries_at, resolve
from amp.policy.rule import Decision, Operand, Reason, entry_casts
from amp.policy.scope import PLAIN, Scope, under
from amp.primitives import Kind
from amp.primitives.elementwise import cast

G = TypeVar("G", bound=Graph)


def insert_casts(graph: G, policy: Policy | FilePath) -> G:
    """Return the graph that `graph`'s function would give under `amp.autocast(policy=policy)`.

    Args:
        graph: A graph from `amp.make_graph`. It is not changed.
        policy: An `amp.Policy`, or the path of a policy file.

    Raises:
        TracingError: The policy would change an op whose gradient is already in the graph.

    >>> import amp, numpy as np
    >>> x = np.ones((2, 2), np.float32)
    >>> graph = amp.make_graph(lambda x, w: x @ w)(x, x.copy())
    >>> insert_casts(graph, amp.Policy("bfloat16"))(x, 2 * x)
    array([[4, 4],
           [4, 4]], dtype=bfloat16)
    """
    if not isinstance(graph, Graph):
        raise TypeError(f"graph must come from amp.make_graph(fn)(*args), but is {graph!r}")
    if (resolved := resolve(policy)) is None:
        raise TypeError("policy must be a path or an amp.Policy, not None")
    inserter, nodes = CastInserter(), list(graph.leaves())
    uncast = _without_operand_casts(nodes)
    entry = _entry_casts(graph, resolved, inserter.replaced)
    # A gradient has the precision of its forward op, so all up to the last one must stay as it is.
    end = max((i + 1 for i, node in enumerate(nodes) if _is_backward(node)), default=0)
    for node in (uncast[node] for node in nodes[:end] if node in uncast):
        if entry or _is_changed(node, under(resolved, node.scope)):
            problem = f"the policy changes {node.op}, whose gradient is already in the graph"
            remedy = "Insert the casts first: amp.grad(amp.insert_casts(graph_of_loss, policy))."
            raise TracingError(node.site.explain(problem, remedy))
    rest = [uncast[node] for node in nodes[end:] if node in uncast]
    rest = inserter.run([replace(node, scope=under(resolved, node.scope)) for node in rest])
    matched = {e for n in nodes for e in entries_at(resolved, n.op.listed_name, n.site)}
    for site_entry in (e for e in resolved.sites if e not in matched):
        problem = f"the policy's site entry ({site_entry}) matched no op in the graph"
        caller().warn(f"{problem}; has the source changed?", PrecisionWarning)
    outputs = [inserter.replaced.get(value, value) for value in graph.outputs]
    return replace(graph, nodes=[*entry, *nodes[:end], *rest], outputs=outputs)


class CastInserter:
    """This is the pass. It decides each node's precision from the node's own scope.

    It may be run on a part of a graph, and later on a larger part: it leaves alone the nodes that
    it has made, and casts each value to each dtype only once.
    """

    def __init__(self) -> None:
        self.replaced: dict[Value, Value] = {}
        """A result whose dtype changes is a new value. This has it for the old one."""
        self._casts: dict[tuple[Value, np.dtype], Node] = {}
        self._made: set[Node] = set()

    def run(self, nodes: Sequence[Node], seen: set[Node] | None = None) -> list[Node]:
        """Return `nodes` with their casts. `seen` has the nodes that come before a subgraph."""
        seen = set() if seen is None else seen
        result = []
        for node in nodes:
            if node.body is not None:
                result.append(node.enclosing(self.run(node.body.nodes, seen)))
                continue
            for made in (node,) if node in self._made else self._with_casts(node):
                if made not in seen:
                    seen.add(made)
                    self._made.add(made)
                    result.append(made)
        return result

    def _with_casts(self, node: Node) -> list[Node]:
        inputs = [self.replaced.get(value, value) for value in node.inputs]
        op, nodes = node.op, []
        if node.like is not None:
            node = replace(node, like=self.replaced.get(node.like, node.like))
        if node.reason.is_fixed:
            decision = Decision(_fixed_dtype(node, inputs), (), node.reason)
            if op is cast and node.reason is Reason.WRITE and decision.dtype == inputs[0].dtype:
                self.replaced[node.output] = inputs[0]
                return []
        elif op.kind is Kind.MOVEMENT:
            decision = Decision(op.promote(np.empty(0, inputs[0].dtype)), (), node.reason)
        else:
            if node.scope.policy is not None:
                for position in weakened(_operands(node, inputs)):
                    inputs[position] = literal(inputs[position].constant.item())
            decision = _decide(node, inputs)
            op = variant(op, decision, node.scope) if node.scope.tf32 else op
        for position, dtype in decision.casts:
            nodes.append(self._cast(inputs[position], dtype, node))
            inputs[position] = nodes[-1].output
        outputs = tuple(self._as(value, decision.dtype) for value in node.outputs)
        made = replace(node, op=op, inputs=tuple(inputs), outputs=outputs, reason=decision.reason)
        return [*nodes, made]

    def _cast(self, value: Value, dtype: np.dtype, consumer: Node) -> Node:
        if (value, dtype) not in self._casts:
            self._casts[value, dtype] = replace(
                consumer,
                op=cast,
                inputs=(value,),
                attrs={},
                outputs=(Value(value.shape, dtype),),
                reason=Reason.OPERAND,
                consumer=consumer.op,
            )
        return self._casts[value, dtype]

    def _as(self, value: Value, dtype: np.dtype | None) -> Value:
        if dtype is None or dtype == value.dtype:
            return value
        self.replaced[value] = Value(value.shape, dtype)
        return self.replaced[value]


def _decide(node: Node, inputs: Sequence[Value]) -> Decision:
    """Return what the precision rule decides for `node`, if it is given these inputs."""
    policy, at_site_entry = node.scope.policy, node.reason is Reason.SITE_ENTRY
    # A backward node has the site of its forward op, which is not where its own code stands.
    if policy is not None and policy.sites and node.backward_of is None:
        at_site_entry = bool(entries_at(policy, node.op.listed_name, node.site))
    return chooser(node.scope)(node.op, at_site_entry, *_operands(node, inputs))


def _fixed_dtype(node: Node, inputs: Sequence[Value]) -> np.dtype:
    """Return the dtype of a node that the rule has no say in."""
    if node.reason is Reason.WRITE and node.op is not cast:
        return widest(inputs[0].dtype, inputs[1].dtype)
    if node.like is None:
        return node.outputs[0].dtype
    if node.reason is Reason.WRITE:
        return node.scope.after_write(node.like.dtype, inputs[0].dtype)
    return node.scope.reported(node.like.dtype)


def _without_operand_casts(nodes: Sequence[Node]) -> dict[Node, Node]:
    """Return each node but the rule's own casts, as it was before those were inserted."""
    sources: dict[Value, Value] = {}
    uncast = {}
    for node in nodes:
        inputs = tuple(sources.get(value, value) for value in node.inputs)
        if node.reason is Reason.OPERAND:
            sources[node.output] = inputs[0]
        else:
            uncast[node] = replace(node, inputs=inputs)
    return uncast


def _entry_casts(graph: Graph, policy: Policy, replaced: dict[Value, Value]) -> list[Node]:
    """Return the casts that level O2 gives the inputs, and note their results in `replaced`."""
    nodes, scope = [], under(policy, PLAIN)
    for x in graph.inputs.values():
        for dtype in entry_casts(policy, Operand(x.dtype, len(x.shape))):
            source, replaced[x] = replaced.get(x, x), Value(x.shape, dtype)
            nodes.append(
                Node(cast, (source,), {}, (replaced[x],), caller(), scope, Reason.LEVEL_O2)
            )
    return nodes


def _is_backward(node: Node) -> bool:
    return node.backward_of is not None or node.scope.fixed is not None


def _is_changed(node: Node, scope: Scope) -> bool:
    """Return whether `node` would get another dtype or other casts in `scope`."""
    moved = replace(node, scope=scope)
    if node.reason.is_fixed or node.op.kind is Kind.MOVEMENT:
        return _fixed_dtype(moved, node.inputs) != node.output.dtype
    return _decide(moved, node.inputs)[:2] != _decide(node, node.inputs)[:2]


def _operands(node: Node, inputs: Sequence[Value]) -> list[Operand]:
    return [
        describe(x.dtype, len(x.shape), x.constant if x.literal else None)
        for x in node.op.values(inputs)
    ]
