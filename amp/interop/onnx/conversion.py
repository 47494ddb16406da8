"""Convert a model: search for a policy, rewrite, write a draft, verify it, and then publish it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from amp.auditor import matmul_text
from amp.auditor.matmul_plan import RecipeRequest
from amp.auditor.metrics import L2
from amp.auditor.report import Report
from amp.auditor.trials import PROGRESS, Trial
from amp.base.errors import printable
from amp.base.recipes import NO_RECIPE
from amp.base.trees import summary
from amp.interop.onnx import caveats, integers, verification, writing
from amp.interop.onnx.emulation import Emulator, Run
from amp.interop.onnx.job import Job, LabelledBatches
from amp.interop.onnx.loading import LoadedModel, load
from amp.interop.onnx.operators import PRODUCTS
from amp.interop.onnx.plan import TypePlan, is_cast
from amp.interop.onnx.planner import Planner
from amp.interop.onnx.rewriting import rewrite
from amp.interop.onnx.subject import comparable
from amp.interop.onnx.tensors import is_narrow
from amp.interop.onnx.verification import Reference
from amp.policy.policy import Policy, mentions_recipes

_MOST_FINDINGS = 3
_NOTHING_RUN = "NOT VERIFIED: without inputs, nothing was run, and it may overflow."


class ConversionError(ArithmeticError):
    """Nothing was written: no conversion passes and loads, or `strict` found a gap.

    `report` is the audit, or None without inputs. `unverified` is as in `Conversion`.
    """

    def __init__(self, message: str, report: Report | None, unverified: Sequence[str]) -> None:
        super().__init__(message)
        self.report, self.unverified = report, tuple(unverified)


@dataclass(frozen=True, repr=False)
class Conversion:
    """Describes what `convert` wrote. Print it to read it."""

    path: Path
    policy: Policy
    """The policy that was applied, with the entries that the search added."""
    error: float | None
    """The written file's error under true rounding. It and `report` are None without inputs."""
    report: Report | None
    low_products: int
    """How many of the matmuls and convolutions, `products`, are in 16 bits, or in int8."""
    products: int
    casts: int
    size: int
    """The written model's bytes, with its external data. `source_size` is counted likewise."""
    source_size: int
    notes: tuple[str, ...]
    unverified: tuple[str, ...]
    """The notes that name something which was not verified."""

    @property
    def is_int8(self) -> bool:
        """Whether its narrow products are on integers, and not in 16 bits."""
        return mentions_recipes(self.policy)

    def __repr__(self) -> str:
        is_int8, plan = self.is_int8, self.report and self.report.plan
        name = "int8" if is_int8 else self.policy.dtype
        narrow = "int8" if is_int8 else f"16-bit, with {self.casts} casts"
        lines = [
            f"Wrote {self.path} in {name}: {self.size / 1e6:.1f} MB, "
            f"{self.size / self.source_size:.0%} of the source.",
            f"{self.low_products} of {self.products} matmuls and convolutions are {narrow}.",
        ]
        if plan and self.report:
            lines.append(f"The FLOPs of those with a weight are {matmul_text.shares(plan)}.")
            lines += map(str, self.report.findings[:_MOST_FINDINGS])
        if kept := [str(x.node) for x in self.policy.sites if x.matmul in (None, NO_RECIPE)]:
            lines.append(f"Kept in float32: {summary(kept)}.")
        if self.report is not None:
            metric, rtol = self.report.given.criterion.metric, self.report.given.rtol
            named = f"{metric.name} " * (metric is not L2)
            lines.append(
                f"{'Measured' if self.unverified else 'Verified'}: the written file, under true "
                f"rounding, has {named}error {self.error:.2g}, tolerance {rtol:g}."
            )
        return printable("\n".join([*lines, *self.notes]))


def convert(
    job: Job,
    destination: Path,
    inputs: LabelledBatches,
    *,
    metric: Any,
    rtol: float | None,
    headroom: float,
    strict: bool,
) -> Conversion:
    source, planner = job.source, job.planner
    writing.check_destination(destination, source)
    if request := job.request:
        _check_expressible(request, planner)
    if stale := planner.stale(job.given):
        raise ValueError(f"the policy's site entry ({stale[0]}) matches no node of {source.path}")
    if (rtol is not None or metric is not None) and not inputs:
        raise ValueError(
            "a tolerance or a metric can be checked only on inputs, and none are given"
        )
    job.widen_what_cuda_lacks()
    policy, report, reference, error = job.given, None, None, None
    unverified = [_NOTHING_RUN]

    def refusal(*lines: str) -> ConversionError:
        message = printable("\n".join([*lines, f"Did not write {destination}."]))
        return ConversionError(message, report, unverified)

    if inputs:
        report, reference, unverified = job.search(inputs, {}, rtol, headroom, metric)
        if report.policy is None:
            raise refusal(str(report), "")
        if reference.is_empty:
            raise ValueError("every output is empty on these inputs, so they can verify nothing")
        policy = report.policy

    PROGRESS.get()("writing", report.runs if report else 0)
    notes = caveats.of_model(planner, policy)
    if request:
        if not (nodes := planner.recipes(policy)):
            none = f"FAIL: no matmul of {source.path.name} can be in int8."
            raise refusal(*[str(report), ""] * bool(report), none)
        counts = (len(nodes), *census(source.model)[1:])
        notes.append(integers.rewrite(source.model, nodes))
    else:
        plan = planner.plan_to_write(policy)
        notes += caveats.of_float32_products(planner, plan)
        rewrite(source.model, plan)
        counts = census(source.model)
    with writing.draft(destination) as draft:
        writing.write(source.model, draft, external=bool(source.data_files))
        PROGRESS.get()("verifying the written file", report.runs + 1 if report else 0)
        notes += verification.checker_notes(draft, source.path)
        written = load(draft)
        if reference is not None:
            trial = _error_of(written, policy, reference)
            if not trial.worst.passed:
                worst = f"error {trial.worst.error:.2g} in {trial.worst.name}"
                raise refusal(f"FAIL: the converted file has {worst}, unlike its plan.")
            error = trial.error
        checked = verification.in_onnxruntime(written, reference, source.path)
        if request and checked.gap and reference:
            raise refusal(f"FAIL: {checked.gap.removeprefix('NOT VERIFIED: ')}")
        if checked.failure:
            raise refusal(f"FAIL: the converted file {checked.failure}")
        unverified += filter(None, [checked.gap])
        if strict and unverified:
            raise refusal("FAIL: a strict conversion leaves nothing unverified.", *unverified)
        size = written.size
        writing.publish(draft, destination)
    said = (*unverified, *filter(None, [checked.note]), *notes)
    return Conversion(
        destination, policy, error, report, *counts, size, source.size, said, tuple(unverified)
    )


def _check_expressible(request: RecipeRequest, planner: Planner) -> None:
    if others := [name for name in request.recipes if name != "int8"]:
        raise ValueError(
            f"onnxruntime has no CPU kernel for {others[0]}, so a model can be written only with "
            "int8. `amp audit --matmul` simulates every recipe."
        )
    if request.given.dtype != "float32":
        raise ValueError(
            f"int8 products cannot be written with {request.given.dtype} around them, since their "
            "kernels take float32. Start from the float32 model, and give the dtype float32."
        )
    integers.check(planner.model, planner.recipes(request.given))


def census(model: ir.Model) -> tuple[int, int, int]:
    nodes = list(model.graph.all_nodes())
    products = [node for node in nodes if node.op_type in PRODUCTS]
    low = sum(is_narrow(node.outputs[0].dtype) for node in products)
    return low, len(products), sum(map(is_cast, nodes))


def _error_of(file: LoadedModel, policy: Policy, reference: Reference) -> Trial:
    """Measure the written file, rounding by the types in the file and not by the plan."""
    emulator, graph = Emulator(file.model), file.model.graph
    outputs = [comparable(graph, Run(emulator, TypePlan())(feeds)) for feeds in reference.feeds]
    return Trial(policy, reference.criterion, errors=reference.errors(outputs))
