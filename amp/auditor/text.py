"""Render an audit as text: the verdict first, then the lines at fault, then the fix."""

import dataclasses
import math
import textwrap

from amp.auditor import matmul_text
from amp.auditor.blame import Finding
from amp.auditor.metrics import KL, L2, TOP1
from amp.auditor.outcome import Outcome
from amp.auditor.subject import Place
from amp.auditor.trials import Trial
from amp.auditor.verdict import OutputError
from amp.base.errors import printable
from amp.base.formats import format_named
from amp.base.sites import underlined
from amp.policy.policy import dump, kept_entries
from amp.policy.site_entry import ROOT, SiteEntry

_MOST_FINDINGS, _MOST_ENTRIES = 10, 20
_LONGEST_CAUSE = 160
_MANY_CHANGED = 0.05
"""Near ties flip a few of a healthy model's argmaxes. A larger share than this gets a warning."""
_LOADERS = {
    "numpy": "amp.autocast(policy=...)",
    "onnx": "`amp convert --policy`",
    "torch": "amp.interop.torch.apply_policy(module, ...)",
}


def render(report: Outcome) -> str:
    shown, hidden = report.findings[:_MOST_FINDINGS], report.findings[_MOST_FINDINGS:]
    paragraphs = [[verdict(report), *worst_output(report)], *map(_finding, shown)]
    paragraphs += [[f"The JSON and the HTML have {len(hidden)} more."] * bool(hidden)]
    paragraphs += [matmul_text.table(report.plan) if report.plan else []]
    paragraphs += [fix(report), plain_fix(report), plan_code(report), advice(report)]
    return printable("\n\n".join("\n".join(lines) for lines in paragraphs if lines))


def verdict(report: Outcome) -> str:
    name, given = report.name, report.given
    if report.damage:
        return f"FAIL: {name} {report.damage}."
    if report.status == "float32_nonfinite":
        return f"FAIL: {name} is not finite in float32 itself, so precision is not the cause."
    if report.status == "not_repeatable":
        return (
            f"FAIL: {name} is not repeatable: two float32 runs differ by {given.error:.2g}. "
            "Seed its random numbers, or pass it a Generator as an argument."
        )
    under = f"{given.policy.dtype} at level {given.policy.level}"
    if plan := report.plan:
        taken = {product.given or plan.wide for product in plan.products}
        matmuls = " and ".join(name for name in plan.shares if name in taken)
        under = f"{given.policy.dtype} with its matmuls in {matmuls}"
    if report.passed and (changed := changed_answers(given)):
        measure = "relative L2 error" if given.criterion.metric is L2 else "KL divergence"
        return f"PASS in {measure} only: {name} in {under} ({figures(given)}). {changed}"
    if report.passed:
        return f"PASS: {name} is safe in {under} ({figures(given)})."
    if given.excess <= 1:
        return f"FAIL: {name} has too little headroom in {under} ({figures(given)})."
    return f"FAIL: {name} is not safe in {under} ({figures(given)})."


def figures(trial: Trial) -> str:
    """Return a trial's error and tolerance, and also a worse error by another metric."""
    if trial.exception:
        return f"it stops with {textwrap.shorten(trial.exception, _LONGEST_CAUSE)}"
    if any(output.reshaped for output in trial.errors):
        return "an output changes its shape"
    if math.isinf(trial.error):
        return "an output is inf, NaN or missing"
    said, worst = f"{error(trial)}, tolerance {trial.rtol:g}", trial.worst
    if worst.metric is trial.criterion.metric or not worst.error:
        return said
    return f"{said}; relative L2 error {worst.error:.2g}, tolerance {worst.rtol:g}"


def changed_answers(trial: Trial) -> str:
    """Return a warning if the metric hides that many argmaxes change, and else ""."""
    metric = trial.criterion.metric

    def share(output: OutputError) -> float:
        return (output.argmax_changed or 0) if metric is L2 else output.clearly_changed

    worst = max(trial.errors, key=share)
    if share(worst) <= _MANY_CHANGED:
        return ""
    said = f"WARNING: the argmax of {worst.name} changes in {worst.argmax_changed:.0%} of its rows"
    if metric is KL:
        return f'{said}, and not only at near ties. If it matters, audit with the metric "top1".'
    return f'{said}. If those are logits, audit with the metric "kl" or "top1".'


def error(trial: Trial) -> str:
    """Return a trial's error, with the name of its metric unless that is the default."""
    metric = trial.criterion.metric
    return f"{metric.name} " * (metric is not L2) + f"error {trial.error:.2g}"


def worst_output(report: Outcome) -> list[str]:
    is_compared = not (report.damage or report.given.exception)
    if not is_compared or report.status in ("float32_nonfinite", "not_repeatable"):
        return []
    given = report.given
    worst = given.worst
    line = f"Furthest from {report.reference}: {worst.name}"
    if len(given.readings) > 1:
        line += f" of batch {worst.batch}"
    if worst.worst_row:
        line += f", in which row {list(worst.worst_row)} has error {worst.worst_row_error:.2g}"
    if worst.reshaped:
        line += ", which has the shape {} in place of {}".format(*worst.reshaped)
    logits = max(given.errors, key=lambda output: output.argmax_changed or 0)
    if logits.argmax_changed and given.criterion.metric is not TOP1:
        line += f". The argmax of {logits.name} changes in {logits.argmax_changed:.1%} of its rows"
    if given.flops and not report.plan:
        line += f". {given.low_share:.0%} of the traced matmul and convolution FLOPs are 16-bit"
    return [f"{line}."]


def fix(report: Outcome) -> list[str]:
    fixed = report.fixed
    if report.status == "unfixable":
        return ["No policy passes."]
    if report.passed or fixed is None:
        return []
    events = (reading.event for reading in report.given.all_readings())
    places = {e: event.place for event in events if event.phase == "forward" for e in event.entries}
    added = kept_entries(fixed.policy)[len(kept_entries(report.given.policy)) :]
    share = f", 16-bit FLOPs {fixed.low_share:.0%}" * bool(fixed.flops)
    framework, verified = fixed.policy.framework, f"verified: {error(fixed)}{share}"
    kept = [
        *(f"    {_kept(entry, places.get(entry))}" for entry in added[:_MOST_ENTRIES]),
        *[f"    and {len(added) - _MOST_ENTRIES} more"] * (len(added) > _MOST_ENTRIES),
    ]
    save = f"Save the policy with --write-policy, and load it with {_LOADERS[framework]}."
    if report.plan:
        flops = matmul_text.shares(report.plan)
        return [
            f"The plan (verified: {figures(fixed)}) puts the FLOPs of these products {flops}.",
            *["Apart from those, it keeps in float32:", *kept] * bool(added),
            _generality(report, fixed),
            *filter(None, [report.condition, changed_answers(fixed)]),
            save,
        ]
    if not added:
        empty = f"The fix ({verified}) is {_LOADERS[framework]}, with a policy that has no sites."
        return [empty, *filter(None, [report.condition])]
    return [
        f"The fix ({verified}) keeps in float32:",
        *kept,
        _generality(report, fixed),
        *filter(None, [report.condition, changed_answers(fixed)]),
        "Use `with amp.keep_fp32():` there, or pass the policy that --write-policy saves."
        if framework == "numpy"
        else save,
    ]


def _generality(report: Outcome, fixed: Trial) -> str:
    """Say whether the fix was tried on batches that the search did not see."""
    if report.held_out:
        batches = f"{len(report.held_out)} of the {len(fixed.readings)} batches"
        unseen = error(fixed.only(report.held_out))
        return f"The search did not see {batches}, and the fix holds there too ({unseen})."
    if len(fixed.readings) == 1:
        return "It was found and verified on one batch. Give several, to verify it on unseen ones."
    return "The search needed every batch, so none was left to verify it on. Give more."


def plain_fix(report: Outcome) -> list[str]:
    if report.plain_fix is None:
        return []
    heading, code, _ = report.plain_fix
    return [heading, *(f"    {line}".rstrip() for line in code.splitlines())]


def plan_code(report: Outcome) -> list[str]:
    if not (report.plan and report.plan.code):
        return []
    return [
        matmul_text.FILTERS,
        *(f"    {line}".rstrip() for line in report.plan.code.splitlines()),
    ]


def policy_text(report: Outcome) -> str:
    """Return the verified policy as a file, with the reason for each entry."""
    assert report.fixed is not None
    header = (
        f"For {report.name}, written by `amp audit`. "
        f"Load it with {_LOADERS[report.fixed.policy.framework]}. "
        f"Verified: {figures(report.fixed)}. {report.condition}"
    ).rstrip()
    reasons = {entry: str(finding) for finding in report.findings for entry in finding.entries}
    for entry in report.fixed.policy.sites:  # A finding names a product's site without its recipe.
        if entry.matmul and (reason := reasons.get(dataclasses.replace(entry, matmul=None))):
            reasons[entry] = reason
    return dump(report.fixed.policy, header, reasons)


def _kept(entry: SiteEntry, place: Place | None) -> str:
    if entry.tensor:  # Its full name, as `get_buffer` and `get_parameter` take it.
        return f"{entry.module}.{entry.tensor}".removeprefix(f"{ROOT}.")
    what = [entry.op, entry.source and f"`{entry.source}`"]
    if entry.node and place:  # an exporter's name for a node may say nothing
        what = [" > ".join(place.path)]
    name = entry.node or entry.module
    where = place if place and name in (None, ROOT) else name or entry.function
    return ": ".join(filter(None, [str(where), " in ".join(filter(None, what))]))


def advice(report: Outcome) -> list[str]:
    scale, low = report.loss_scale, format_named(report.given.policy.dtype)
    if scale is None or report.fixed is None or not low.needs_loss_scaling:
        return report.notes
    settles = f"A dynamic loss scale settles at 2**{math.log2(scale):g}"
    return [f"{settles}; amp.LossScaler({scale:.0f}) starts there.", *report.notes]


def _finding(finding: Finding) -> list[str]:
    place = finding.place
    context = [f"{finding.count} times"] * (finding.count > 1)
    context += [" > ".join(place.path)] * (len(place.path) > 1)
    return [
        str(finding),
        *underlined(place.text, place.span),
        *[f"    ({', '.join(context)})"] * bool(context),
    ]
