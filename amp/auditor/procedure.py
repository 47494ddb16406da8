"""Run an audit: check float32, measure in 16 bits, search for a fix, and explain it."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from amp.auditor import blame, matmul_search, saturation, text
from amp.auditor.matmul_plan import RecipeRequest, own_recipes
from amp.auditor.metrics import BUILT_IN, L2, parse_metric
from amp.auditor.report import Report
from amp.auditor.search import Search, search
from amp.auditor.subject import Output, Subject
from amp.auditor.trials import Bench, Trial, is_repeatable
from amp.auditor.verdict import FINITE, Criterion, OutputError
from amp.base.arguments import real
from amp.base.formats import NARROW_FORMATS
from amp.base.trees import summary
from amp.policy.policy import Policy, recipe_names

_SPREAD = (
    "No few ops are the cause: the error is spread out. The fix keeps the stretches that add the "
    "most error for their cost, and leaves a margin. A shorter one may pass on these "
    "inputs, but by the luck of its roundings."
)
_NARROW_PASS = 0.5
"""Deviations differ by a factor of two between inputs, so a pass above this gets a caution."""
_BEYOND_POLICIES = {
    "numpy": "a parameter stored in 16 bits (keep it with keep_fp32, here and in the optimizer)",
    "onnx": "a 16-bit input or output",
    "torch": "an op that is in no list or outside the module's forward",
}


def audit(
    subject: Subject,
    policy: Policy,
    rtol: float | None,
    headroom: float,
    metric: Any = None,
    finish: Callable[[Report, Bench], None] | None = None,
    relax: Callable[[Policy], str] = lambda policy: "",
    vet: Callable[[Bench, Trial], Report | None] = lambda bench, blank: None,
    request: RecipeRequest | None = None,
) -> Report:
    """Audit a model. With `finish`, a front end may run more trials and amend the report.

    If no policy passes, `relax` may change how the subject is run, for a second search. It returns
    the condition that a fix then has, or "" if it changed nothing. `vet` is shown the reference
    first, and may record it anew, or return a report that says why it cannot serve. With a
    `request`, its recipes are then tried on top of the policy that passes in 16 bits.
    """
    rtol = None if rtol is None else real("rtol", rtol, above=0)
    criterion = Criterion.of(policy.dtype, parse_metric(metric), rtol)
    headroom = real("headroom", headroom, at_least=1)
    bench = Bench(subject, policy, headroom)
    if request is None or (subject.recipes and not request.is_listed):
        given_policy = request.given if request else policy
        request = own_recipes(given_policy, {*subject.recipes, *recipe_names(given_policy)})
    blank = Trial(policy, criterion)
    if (refusal := vet(bench, blank) or _check_float32(bench, blank)) is not None:
        return refusal
    _check_metric(bench, criterion)
    subject.notes += saturation.excuse(bench, policy.dtype, criterion)

    bench.doing = f"measuring in {policy.dtype}"
    given = bench.trial(policy, criterion, measured=True)
    report = Report(subject.name, "passed", given, headroom, given, notes=subject.notes)
    if not given.passed:
        last = _find_fix(report, bench, given)
        others = [] if request else _other_formats(bench, given, rtol)
        if not last.passed and (condition := relax(policy)):
            report.condition = condition
            last = _find_fix(report, bench, bench.trial(policy, criterion, measured=True))
        report.notes += _advice(given, last, is_relaxed=bool(report.condition)) + others
        if bench.repeats and report.fixed is not None:
            repeats = ", ".join(map(str, bench.repeats))
            report.notes.append(f"Batches that repeat an earlier one are not unseen: {repeats}.")
    elif request is None:
        report.notes += _cautions(report, bench)
    if finish is not None:
        finish(report, bench)
    if request is not None:
        matmul_search.search(report, bench, request)
        report.notes += _cautions(report, bench) if report.passed else []
    report.runs = bench.runs
    return report


def _cautions(report: Report, bench: Bench) -> list[str]:
    """Return what weakens a pass."""
    given = report.given
    if not any(o.values.size for batch in bench.references for o in batch.outputs):
        return ["Every output is empty, so passing says nothing."]
    if not (report.plan or any(r.event.rounded_to for r in given.all_readings())):
        return [f"No op ran in {given.policy.dtype}, so passing says little."]
    if given.excess <= _NARROW_PASS:
        return []
    share = given.worst.error / given.worst.rtol
    return [
        f"The error is {share:.0%} of the tolerance, so other inputs may well fail. "
        "Audit on more of them, and on ones like those of the deployment."
    ]


def _find_fix(report: Report, bench: Bench, start: Trial) -> Trial:
    """Put the result of a search in the report, and return the search's last trial."""
    bench.doing = "searching for a policy"
    found = Search([], start, [start]) if start.passed else search(bench, start)
    named = {finding.place for finding in report.findings}
    findings = blame.findings(start, found, bench.headroom)
    report.findings += [finding for finding in findings if finding.place not in named]
    report.status = "unfixable" if found.entries is None else "failed"
    report.fixed = None if found.entries is None else found.verified
    report.held_out = found.held_out
    report.notes += [_SPREAD] * found.spread
    return found.verified


def _check_metric(bench: Bench, criterion: Criterion) -> None:
    """Refuse a metric that fits no output, and note the outputs that it does not judge."""
    metric, outputs = criterion.metric, bench.references[0].outputs
    judges = {x.name: criterion.metric_of(x, outputs) for x in outputs}
    if metric not in judges.values():
        raise ValueError(
            f"the metric {metric.name!r} compares float vectors along the last axis, but "
            f"{bench.subject.name} returns none. Return its logits or embeddings too."
        )
    if metric not in BUILT_IN.values():
        for reference in bench.references:
            _check_zero(criterion, reference.outputs)
    by_l2 = [name for name, judge in judges.items() if judge is L2 is not metric]
    aside = [name for name, judge in judges.items() if judge is FINITE]
    if by_l2:
        held = f"a relative L2 error of {criterion.l2_rtol:g}"
        bench.subject.notes.append(f"Held to {held}, not to {metric.name}: {summary(by_l2, 3)}.")
    if aside:
        bench.subject.notes.append(f"Not logits, so only held to be finite: {summary(aside, 3)}.")


def _check_zero(criterion: Criterion, outputs: list[Output]) -> None:
    """Refuse a user's metric that finds an error in an exact result, beyond its own rounding."""
    metric = criterion.metric
    for output in outputs:
        if output.values.size and criterion.metric_of(output, outputs) is metric:
            with np.errstate(all="ignore"):
                error = metric.distance(output.values, output.values).error
            if not error <= max(criterion.rtol / 10, 1e-5):
                remedy = (
                    "Look for 0 / 0, or for inf - inf where the output is masked."
                    if math.isnan(error)
                    else "For a score such as an accuracy, return 1 less the score."
                )
                raise ValueError(
                    f"the metric {metric.name} gives {error:g} for {output.name} against itself, "
                    f"but it must be an error, which is 0 there. {remedy}"
                )


def _check_float32(bench: Bench, blank: Trial) -> Report | None:
    """Return a report that says why float32 cannot serve as the reference, if it cannot."""
    name = bench.subject.name
    for batch, reference in enumerate(bench.references):
        if broken := next(filter(_is_broken, reference.outputs), None):
            culprit = reference.first_broken
            findings = [blame.broken_in_float32(culprit)] if culprit else []
            status = "unfixable" if culprit and culprit.rounded_to else "float32_nonfinite"
            if status == "unfixable":
                blank.errors = [OutputError(broken.name, batch, L2, blank.criterion.l2_rtol)]
            notes = bench.subject.notes
            return Report(name, status, blank, bench.headroom, None, findings, notes, bench.runs)
    if len(bench.reproduced) == len(bench.references):
        return None
    errors, noise = bench.repeat_float32()
    if not is_repeatable(errors, blank.criterion):
        blank = Trial(blank.policy, blank.criterion.by_l2(), errors)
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


def _advice(given: Trial, last: Trial, *, is_relaxed: bool) -> list[str]:
    policy, notes = given.policy, []
    if given.exception and given.exception not in text.figures(given):
        notes.append(f"In {policy.dtype} it stops with {given.exception}")
    if not last.passed and not last.exception:
        failing = [output.name for output in last.errors if not output.passed]
        names = summary(list(dict.fromkeys(failing)))
        what = f"{names} still fails" if failing else "a value is still too large"
        causes = ["an explicit cast"]
        if policy.level == "O2" and not is_relaxed:
            causes.append("the cast of the arguments at level O2")
        if policy.framework != "numpy" or last.scale < math.inf:
            causes.append(_BEYOND_POLICIES[policy.framework])
        notes.append(f"With every op in float32, {what}. No policy reaches {' or '.join(causes)}.")
    return notes


def _other_formats(bench: Bench, given: Trial, rtol: float | None) -> list[str]:
    policy, notes = given.policy, []
    for other in (f for f in NARROW_FORMATS if f.name != policy.dtype):
        bench.doing = f"trying {other.name}"
        criterion = Criterion.of(other.name, given.criterion.metric, rtol)
        trial = bench.trial(dataclasses.replace(policy, dtype=other.name), criterion)
        if trial.passed and not text.changed_answers(trial):
            figures = text.figures(trial)
            # An old ONNX opset has no bfloat16 products, and a model passes easily without them.
            fewer = f", but only {trial.low_share:.0%} of its FLOPs can be 16-bit"
            is_fewer = trial.low_flops < given.low_flops and trial.low_share < given.low_share
            notes.append(f"In {other.name} it needs no fix ({figures}){fewer * is_fewer}.")
    return notes
