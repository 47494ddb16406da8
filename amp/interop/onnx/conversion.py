"""Convert a model: search for a policy, rewrite, write a draft, verify it, and then publish it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir as ir

from amp.auditor.report import Report
from amp.auditor.trials import PROGRESS
from amp.auditor.verdict import Criterion, compare
from amp.base.errors import printable
from amp.base.formats import is_extension, parse_format
from amp.base.trees import summary
from amp.interop.onnx import caveats, writing
from amp.interop.onnx.emulation import Emulator, Run
from amp.interop.onnx.job import Job, LabelledBatches
from amp.interop.onnx.loading import load
from amp.interop.onnx.operators import PRODUCTS
from amp.interop.onnx.plan import TypePlan, is_cast
from amp.interop.onnx.rewriting import rewrite
from amp.interop.onnx.subject import OnnxSubject, comparable
from amp.interop.onnx.tensors import is_narrow
from amp.policy import Policy

_CHECKER_ERRORS = (onnx.checker.ValidationError, onnx.shape_inference.InferenceError)
_NOTHING_RUN = "NOT VERIFIED: without inputs, nothing was run, and it may overflow."


class ConversionError(ArithmeticError):
    """Nothing was written: no conversion meets the tolerance, or `strict` found a gap.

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
    """How many of the matmuls and convolutions, `products`, are in 16 bits."""
    products: int
    casts: int
    size: int
    """The written model's bytes, with its external data. `source_size` is counted likewise."""
    source_size: int
    notes: tuple[str, ...]
    unverified: tuple[str, ...]
    """The notes that name something which was not verified."""

    def __repr__(self) -> str:
        lines = [
            f"Wrote {self.path} in {self.policy.dtype}: {self.size / 1e6:.1f} MB, "
            f"{self.size / self.source_size:.0%} of the source.",
            f"{self.low_products} of {self.products} matmuls and convolutions are 16-bit, "
            f"with {self.casts} casts.",
        ]
        if kept := [str(entry.node) for entry in self.policy.sites]:
            lines.append(f"Kept in float32: {summary(kept)}.")
        if self.report is not None:
            figures = f"error {self.error:.2g}, tolerance {self.report.given.rtol:g}"
            lines.append(f"Verified: the written file, under true rounding, has {figures}.")
        return printable("\n".join([*lines, *self.notes]))


def convert(
    job: Job,
    destination: Path,
    inputs: LabelledBatches,
    rtol: float | None,
    headroom: float,
    *,
    strict: bool,
) -> Conversion:
    source, policy, report, error = job.source, job.policy, None, None
    writing.check_destination(destination, source)
    if stale := job.planner.stale(policy):
        raise ValueError(f"the policy's site entry ({stale[0]}) matches no node of {source.path}")
    if rtol is not None and not inputs:
        raise ValueError("a tolerance can be checked only on inputs, and none are given")
    notes, unverified = caveats.of_model(job.planner, policy), [_NOTHING_RUN]
    if inputs:
        report, subject, unverified = job.audit(inputs, {}, rtol, headroom)
        if report.policy is None:
            raise ConversionError(f"{report}\n\nDid not write {destination}.", report, unverified)
        if subject.is_empty:
            raise ValueError("every output is empty on these inputs, so they can verify nothing")
        policy = report.policy
    if strict and unverified:
        verdict = "FAIL: a strict conversion allows nothing to be left unverified."
        lines = [verdict, *unverified, f"Did not write {destination}."]
        raise ConversionError(printable("\n".join(lines)), report, unverified)

    PROGRESS.get()("writing", report.runs if report else 0)
    rewrite(source.model, job.planner.plan_to_write(policy))
    counts = census(source.model)
    with writing.draft(destination) as draft:
        writing.write(source.model, draft, external=bool(source.data_files))
        notes += _check(draft, source.path)
        if report is not None:
            PROGRESS.get()("verifying the written file", report.runs + 1)
            error = _error_of(draft, subject)
            if error > report.given.rtol:
                problem = f"FAIL: the converted file has error {error:.2g}, unlike its plan."
                raise ConversionError(f"{problem} Did not write {destination}.", report, unverified)
        size = sum(file.stat().st_size for file in draft.parent.iterdir())
        writing.publish(draft, destination)
    if is_extension(low := parse_format(policy.dtype)):
        notes.append(f"onnxruntime's CPU provider lacks {low} for most ops, and may not load it.")
    return Conversion(
        destination,
        policy,
        error,
        report,
        *counts,
        size,
        source.size,
        (*unverified, *notes),
        tuple(unverified),
    )


def census(model: ir.Model) -> tuple[int, int, int]:
    nodes = list(model.graph.all_nodes())
    products = [node for node in nodes if node.op_type in PRODUCTS]
    low = sum(is_narrow(node.outputs[0].dtype) for node in products)
    return low, len(products), sum(map(is_cast, nodes))


def _check(written: Path, source: Path) -> list[str]:
    """Run ONNX's checker on the written file, and return a note if the source fails it too.

    Models that onnxruntime has optimised fail the checker, although they run.
    """
    try:
        onnx.checker.check_model(written, full_check=True)
    except _CHECKER_ERRORS as error:
        try:
            onnx.checker.check_model(source, full_check=True)
        except _CHECKER_ERRORS:
            load(written)  # which still refuses a node that mixes types
            cause = str(error).strip().partition("\n")[0]
            return [f"Like the source, it fails ONNX's checker: {cause}"]
        raise RuntimeError(f"amp made an invalid model, and did not write it: {error}") from None
    return []


def _error_of(path: Path, subject: OnnxSubject) -> float:
    """Return the written file's error, rounding by the types in the file and not by the plan."""
    emulator = Emulator(load(path).model)
    errors = []
    for batch, feeds in enumerate(subject.feeds):
        outputs = comparable(emulator.model.graph, Run(emulator, TypePlan())(feeds))
        errors += compare(outputs, subject.expected[batch], batch, Criterion.of("float16"))
    return max(output.error for output in errors)
