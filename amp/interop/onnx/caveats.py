"""Write the notes that tell a user what a verdict does not cover and what was not converted."""

from collections import Counter
from collections.abc import Set

import onnx_ir as ir

from amp.base.trees import summary
from amp.interop.onnx import tensors
from amp.interop.onnx.operators import PRODUCTS
from amp.interop.onnx.planner import FIRST_OPSET, MOVES, Planner, keeps_a_total
from amp.policy import Policy

_RECURRENT = ("GRU", "LSTM", "RNN")


def of_model(planner: Planner, policy: Policy) -> list[str]:
    model, dtype = planner.model, policy.dtype
    notes = [f"The policy's site entry ({x}) matched no node." for x in planner.stale(policy)]
    if planner.converted:
        notes.append(
            f"The model is already in {dtype}, and is taken as it stands. Its reference is "
            "its own graph and weights in float32, so harm done to those is not seen."
        )
    barred = Counter(
        node.op_type
        for node, tied in planner.ties.items()
        if node.op_type in PRODUCTS and tensors.type_of(dtype) not in tied.narrow_types
    )
    if (opset := model.opset_imports.get("", FIRST_OPSET)) < FIRST_OPSET:
        notes.append(f"Opset {opset} is older than {FIRST_OPSET}, so no node changes its type.")
    if barred:
        ops = ", ".join(f"{op} ({n})" for op, n in barred.items())
        notes.append(f"Opset {opset} has no {dtype} for {ops}, which stay in float32.")
    if listed := [str(x.name) for x in model.graph.inputs if x.is_initializer()]:
        notes.append(f"Weights that are also inputs keep their types: {summary(listed)}.")
    return notes


def of_runs(planner: Planner, policy: Policy, reached: Set[ir.Graph]) -> list[str]:
    """Return notes on the 16-bit nodes that the runs did not verify.

    `reached` holds the graphs that some batch entered.
    """
    precisions, notes = planner.plan(policy).precisions, []
    low = [node for node, dtype in precisions.items() if tensors.is_narrow(dtype)]
    rounding = (node for node in low if planner.ties[node].outputs and node.op_type not in MOVES)
    if idle := [str(node.name) for node in rounding if node.graph not in reached]:
        notes.append(
            "NOT VERIFIED: no batch enters the branch or loop that holds the 16-bit nodes "
            f"{summary(idle)}. Add a batch that does."
        )
    if stepwise := [str(x.name) for x in low if x.op_type in _RECURRENT or keeps_a_total(x)]:
        notes.append(
            f"NOT VERIFIED: a runtime rounds the 16-bit state of {summary(stepwise)} at every "
            "step, which rounding the result once does not predict. A site entry keeps it wide."
        )
    return notes
