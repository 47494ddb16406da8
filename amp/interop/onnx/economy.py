"""Move the borders between the two precisions to where they need fewer casts.

y: f16 = Relu(a: f16)                ->    y: f32 = Relu(a32)
z: f32 = Pow(Cast(a), Cast(y))             z: f32 = Pow(a32, y)    with a32 = Cast(a)
"""

from collections.abc import Iterable

import onnx_ir as ir

from amp.interop.onnx import tensors
from amp.interop.onnx.plan import TypePlan
from amp.interop.onnx.tensors import FLOAT, SMALL


def widen(plan: TypePlan, followers: Iterable[ir.Node]) -> None:
    """Run in float32 the nodes whose operands are cast up anyway, and whose results would be."""
    _absorb(plan, followers, FLOAT)


def narrow(plan: TypePlan, exact: Iterable[ir.Node], low: ir.DataType) -> None:
    """Move casts from after the `exact` nodes to before them, and store weights narrowed."""
    _absorb(plan, exact, low)
    for weight in {x for node in plan.ties for x in node.inputs if x and tensors.weight(x)}:
        if weight.dtype == FLOAT and {dtype for _, dtype in plan.demands(weight)} == {low}:
            plan.types[weight] = low


def _absorb(plan: TypePlan, candidates: Iterable[ir.Node], dtype: ir.DataType) -> None:
    """Give `dtype` to the largest set of the candidates for which that takes no new cast."""
    chosen = dict.fromkeys(candidates)

    def only_wanted_so(value: ir.Value) -> bool:
        return all(user in chosen or wanted == dtype for user, wanted in plan.demands(value))

    def at_hand(value: ir.Value) -> bool:
        weight = tensors.weight(value)
        if weight and (weight.size <= SMALL or (dtype != FLOAT and only_wanted_so(value))):
            return True
        return (
            value.producer() in chosen
            or (plan.type_of(value) == dtype and not weight)
            or any(user not in chosen and wanted == dtype for user, wanted in plan.demands(value))
        )

    def is_free(node: ir.Node) -> bool:
        tied = plan.ties[node]
        return all(at_hand(x) for i in tied.inputs if (x := node.inputs[i])) and all(
            only_wanted_so(node.outputs[i]) for i in tied.outputs
        )

    doubtful = list(chosen)
    while doubtful:
        node = doubtful.pop()
        if node in chosen and not is_free(node):
            del chosen[node]
            siblings = (user for x in node.inputs if x for user in x.consumers())
            doubtful += [*node.predecessors(), *node.successors(), *siblings]
    for node in chosen:
        plan.assign(node, dtype)
