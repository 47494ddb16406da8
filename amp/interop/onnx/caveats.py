"""Write the notes that tell a user what a verdict does not cover and what was not converted."""

from collections import Counter
from collections.abc import Iterable, Set

import onnx_ir as ir

from amp.base.formats import is_extension
from amp.base.trees import summary
from amp.interop.onnx import branches, schemas, tensors
from amp.interop.onnx.constants import MOVES
from amp.interop.onnx.operators import PRODUCTS
from amp.interop.onnx.plan import TypePlan
from amp.interop.onnx.planner import FIRST_OPSET, Planner, keeps_a_total
from amp.interop.onnx.tensors import FLOAT, is_narrow
from amp.policy.policy import Policy, listing

_RECURRENT = frozenset({"GRU", "LSTM", "RNN"})
_STEPWISE = _RECURRENT | {"CumSum", "ReduceLogSum", "ReduceLogSumExp", "ReduceSumSquare"}
"""The ops whose CUDA kernels hold a state or a partial result in 16 bits, which is not emulated."""
_CONTRIB_PRODUCTS = frozenset({"FusedConv", "FusedGemm", "FusedMatMul", "MultiHeadAttention"})


def of_model(planner: Planner, policy: Policy) -> list[str]:
    model, dtype, low = planner.model, policy.dtype, tensors.type_of(policy.dtype)
    notes = [f"The policy's site entry ({x}) matched no node." for x in planner.stale(policy)]
    if low == FLOAT:
        return notes
    if planner.converted:
        notes.append(
            f"The model is already in {dtype}, and is taken as it stands. Its reference is "
            "its own graph and weights in float32, so harm done to those is not seen."
        )
    if (opset := model.opset_imports.get("", FIRST_OPSET)) < FIRST_OPSET:
        notes.append(f"Opset {opset} is older than {FIRST_OPSET}, so no node changes its type.")
    products = (node for node in planner.ties if node.op_type in PRODUCTS)
    if barred := _counted(x for x in products if low not in planner.ties[x].narrow_types):
        notes.append(f"Opset {opset} has no {dtype} for {barred}, which stay in float32.")
    if lacking := _counted(_held_back_for_cuda(planner, policy)):
        notes.append(
            f"onnxruntime's CUDA provider has no {dtype} kernel at opset {opset} for {lacking}, "
            "which stay in float32."
        )
    if planner.quantised:
        notes.append(
            "Quantised groups are left whole, so that their integer kernels still run: "
            f"{_counted(node for node in model.graph.all_nodes() if node in planner.quantised)}. "
            "Their quantisers can magnify any rounding that comes before them."
        )
    if listed := [str(x.name) for x in model.graph.inputs if x.is_initializer()]:
        notes.append(f"Weights that are also inputs keep their types: {summary(listed)}.")
    return notes


def of_runs(planner: Planner, policy: Policy, reached: Set[ir.Graph]) -> list[str]:
    """Return notes on the 16-bit nodes and the branches that the runs did not verify.

    `reached` holds the graphs that some batch entered.
    """
    plan, notes = planner.plan(policy), []
    low = [node for node, dtype in plan.precisions.items() if is_narrow(dtype)]
    rounding = (node for node in low if planner.ties[node].outputs and node.op_type not in MOVES)
    if idle := [node for node in rounding if node.graph not in reached]:
        notes.append(
            "NOT VERIFIED: no batch enters the branch or loop that holds the 16-bit nodes "
            f"{_named(idle)}. Add a batch that does."
        )
    if rounded := [node for node in plan.recipes if node.graph not in reached]:
        notes.append(
            "NOT VERIFIED: no batch enters the branch or loop that holds the nodes "
            f"{_named(rounded)}, which have a recipe. Add a batch that does."
        )
    if others := [
        f"{node.name}.{name}"
        for node, name, graph in branches.unverified(planner.model, plan, reached)
        if set(idle).isdisjoint(graph.all_nodes())
    ]:
        notes.append(
            f"NOT VERIFIED: no batch enters {summary(others)}, where values are rounded to 16 bits "
            "on their way in or out. Add a batch that does."
        )
    if stepwise := _named(x for x in low if x.op_type in _STEPWISE or keeps_a_total(x)):
        notes.append(
            f"NOT VERIFIED: a runtime rounds the 16-bit state of {stepwise} at every "
            "step, which rounding the result once does not predict. A site entry keeps it wide."
        )
    foreign = (node for node in planner.model.graph.all_nodes() if node.domain)
    if opaque := _counted(
        x for x in foreign if any(is_narrow(plan.declared(y)) for y in x.outputs)
    ):
        notes.append(
            f"NOT VERIFIED: the 16-bit ops {opaque} are not standard ONNX. Their results were "
            "rounded, but not what their kernels hold inside."
        )
    return notes


def of_kernels(planner: Planner) -> list[str]:
    """Return a note if a model that is already in 16 bits has nodes that CUDA cannot run so."""
    if not (nodes := unfit_for_cuda(planner)):
        return []
    return [
        f"NOT VERIFIED: onnxruntime's CUDA provider has no 16-bit kernel for {_counted(nodes)}. It "
        "refuses such a file, or spells the op out in others. `amp convert` widens those nodes."
    ]


def unfit_for_cuda(planner: Planner) -> list[ir.Node]:
    """Return the nodes of a 16-bit model that lack a CUDA kernel and a sound fallback.

    The CPU provider takes over a float16 node, in float32, unless ONNX defines the op by others.
    """
    if (low := planner.converted) is None:
        return []
    opsets, has_fallback = planner.model.opset_imports, not is_extension(low.numpy())
    lacking = (node for node in planner.ties if not planner.runs_on_cuda(node, low))
    return [node for node in lacking if not has_fallback or schemas.is_function(node, opsets)]


def of_float32_products(planner: Planner, plan: TypePlan) -> list[str]:
    """Return a note on TF32, if the plan leaves a matmul or a convolution in float32."""
    ops = PRODUCTS | _RECURRENT | _CONTRIB_PRODUCTS
    products = (node for node in planner.model.graph.all_nodes() if node.op_type in ops)
    if not any(
        x and plan.read_as(node, 0, x) == FLOAT for node in products for x in node.inputs[:1]
    ):
        return []
    return [
        "onnxruntime's CUDA provider runs float32 matmuls and convolutions in TF32, which has "
        "float32's range but only float16's precision. Give it use_tf32=0 for true float32."
    ]


def _held_back_for_cuda(planner: Planner, policy: Policy) -> Iterable[ir.Node]:
    """Yield the nodes that would be 16-bit if the CUDA provider had kernels for them."""
    plan, low = planner.plan(policy), tensors.type_of(policy.dtype)
    for node, tied in planner.ties.items():
        if planner.converted or low not in tied.narrow_types or planner.runs_on_cuda(node, low):
            continue
        listed = listing(policy, node.op_type).list
        meets_16_bits = any(x is not None and plan.type_of(x) == low for x in node.inputs)
        if listed == "allow" or (listed == "follow" and meets_16_bits):
            yield node


def _counted(nodes: Iterable[ir.Node]) -> str:
    return ", ".join(f"{op} ({n})" for op, n in Counter(x.op_type for x in nodes).items())


def _named(nodes: Iterable[ir.Node]) -> str:
    names = [str(node.name) for node in nodes]
    return summary(names) if names else ""
