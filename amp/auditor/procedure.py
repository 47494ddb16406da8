"""Run an audit: check float32, measure in 16 bits, search for a fix, and explain it."""

import dataclasses
import math

from amp.auditor import blame
from amp.auditor.report import Report
from amp.auditor.search import search
from amp.auditor.subject import Output, Subject
from amp.auditor.trials import Bench, Trial
from amp.auditor.verdict import OutputError
from amp.base.arguments import real
from amp.base.formats import NARROW_FORMATS, format_named
from amp.base.trees import summary
from amp.policy import Policy

_SPREAD = (
    "No few ops are the cause. The fix keeps the stretches that add the most error for their cost, "
    "and aims at half the tolerance, so a shorter one may pass on these inputs."
)
_BEYOND_POLICIES = {
    "numpy": "a parameter stored in 16 bits (keep it with keep_fp32, here and in the optimizer)",
    "onnx": "a 16-bit input or output",
    "torch": "an op that is in no list or a hook on the outermost module",
}


def audit(subject: Subject, policy: Policy, rtol: float | None, headroom: float) -> Report:
    rtol = None if rtol is None else real("rtol", rtol, above=0)
    tolerance = rtol or format_named(policy.dtype).rtol
    headroom = real("headroom", headroom, at_least=1)
    bench = Bench(subject, policy, headroom)
    if (refusal := _check_float32(bench, Trial(policy, tolerance))) is not None:
        return refusal

    bench.doing = f"measuring in {policy.dtype}"
    given = bench.trial(policy, tolerance, measured=True)
    report = Report(subject.name, "passed", given, headroom, given, notes=subject.notes)
    if not given.passed:
        bench.doing = "searching for a policy"
        found = search(bench, given)
        report.findings = blame.findings(given, found, headroom)
        report.status = "unfixable" if found.entries is None else "failed"
        report.fixed = None if found.entries is None else found.verified
        report.notes += [_SPREAD] * found.spread + _advice(bench, given, found.verified, rtol)
    elif not any(o.values.size for batch in bench.references for o in batch.outputs):
        report.notes.append("Every output is empty, so passing says nothing.")
    elif not any(r.event.rounded_to for r in given.all_readings()):
        report.notes.append(f"No op ran in {policy.dtype}, so passing says little.")
    report.runs = bench.runs
    return report


def _check_float32(bench: Bench, blank: Trial) -> Report | None:
    """Return a report that says why float32 cannot serve as the reference, if it cannot."""
    name = bench.subject.name
    for batch, reference in enumerate(bench.references):
        if broken := next(filter(_is_broken, reference.outputs), None):
            culprit = reference.first_broken
            findings = [blame.broken_in_float32(culprit)] if culprit else []
            status = "unfixable" if culprit and culprit.rounded_to else "float32_nonfinite"
            if status == "unfixable":
                blank.errors = [OutputError(broken.name, batch)]
            notes = bench.subject.notes
            return Report(name, status, blank, bench.headroom, None, findings, notes, bench.runs)
    errors, noise = bench.repeat_float32()
    if max(error.error for error in errors) > min(blank.rtol / 10, 1e-4):
        blank.errors = errors
        return Report(name, "not_repeatable", blank, bench.headroom, None, runs=bench.runs)
    if noise:
        bench.subject.notes.append(
            f"Left out, since float32 itself gives only rounding noise: {summary(noise)}."
        )
    return None


def _is_broken(output: Output) -> bool:
    """Return whether an output is inf or NaN. A -inf beside finite values counts as a mask."""
    values = output.values.real
    return not (values < math.inf).all() or bool(values.size and (values == -math.inf).all())


def _advice(bench: Bench, given: Trial, last: Trial, rtol: float | None) -> list[str]:
    policy, notes = given.policy, []
    if given.exception:
        notes.append(f"In {policy.dtype} it stops with {given.exception}")
    if not last.passed and not last.exception:
        failing = [output.name for output in last.errors if output.error > last.rtol]
        names = summary(list(dict.fromkeys(failing)))
        what = f"{names} still fails" if failing else "a value is still too large"
        causes = ["an explicit cast"]
        if policy.level == "O2":
            causes.append("the cast of the arguments at level O2")
        if policy.framework != "numpy" or last.scale < math.inf:
            causes.append(_BEYOND_POLICIES[policy.framework])
        notes.append(f"With every op in float32, {what}. No policy reaches {' or '.join(causes)}.")
    for other in (f for f in NARROW_FORMATS if f.name != policy.dtype):
        bench.doing = f"trying {other.name}"
        trial = bench.trial(dataclasses.replace(policy, dtype=other.name), rtol or other.rtol)
        if trial.passed:
            figures = f"error {trial.error:.2g}, tolerance {trial.rtol:g}"
            # An old ONNX opset has no bfloat16 products, and a model passes easily without them.
            fewer = f", but only {trial.low_share:.0%} of its FLOPs can be 16-bit"
            is_fewer = trial.low_flops < given.low_flops and trial.low_share < given.low_share
            notes.append(f"In {other.name} it needs no fix ({figures}){fewer * is_fewer}.")
    return notes
