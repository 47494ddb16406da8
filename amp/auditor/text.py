"""Render an audit as text: the verdict first, then the lines at fault, then the fix."""

import math

from amp.auditor.blame import Finding
from amp.auditor.outcome import Outcome
from amp.auditor.subject import Place
from amp.base.errors import printable
from amp.base.formats import format_named
from amp.base.sites import underlined
from amp.policy.policy import dump
from amp.policy.site_entry import ROOT, SiteEntry

_MOST_FINDINGS, _MOST_ENTRIES = 10, 20
_LOADERS = {
    "numpy": "amp.autocast(policy=...)",
    "onnx": "`amp convert --policy`",
    "torch": "amp.interop.torch.apply_policy(module, ...)",
}


def render(report: Outcome) -> str:
    shown, hidden = report.findings[:_MOST_FINDINGS], report.findings[_MOST_FINDINGS:]
    paragraphs = [[verdict(report), *worst_output(report)], *map(_finding, shown)]
    paragraphs += [[f"The JSON and the HTML have {len(hidden)} more."] * bool(hidden)]
    paragraphs += [fix(report), advice(report)]
    return printable("\n\n".join("\n".join(lines) for lines in paragraphs if lines))


def verdict(report: Outcome) -> str:
    name, given = report.name, report.given
    if report.status == "float32_nonfinite":
        return f"FAIL: {name} is not finite in float32 itself, so precision is not the cause."
    if report.status == "not_repeatable":
        return (
            f"FAIL: {name} is not repeatable: two float32 runs differ by {given.error:.2g}. "
            "Seed its random numbers, or pass it a Generator as an argument."
        )
    under = f"{given.policy.dtype} at level {given.policy.level}"
    if any(output.reshaped for output in given.errors):
        figures = "an output changes its shape"
    elif math.isinf(given.error):
        figures = "an output is inf, NaN or missing"
    else:
        figures = f"error {given.error:.2g}, tolerance {given.rtol:g}"
    if report.passed:
        return f"PASS: {name} is safe in {under} ({figures})."
    if given.error <= given.rtol:
        return f"FAIL: {name} has too little headroom in {under} ({figures})."
    return f"FAIL: {name} is not safe in {under} ({figures})."


def worst_output(report: Outcome) -> list[str]:
    if report.status in ("float32_nonfinite", "not_repeatable"):
        return []
    given = report.given
    worst = max(given.errors, key=lambda output: output.error)
    line = f"Furthest from float32: {worst.name}"
    if len(given.readings) > 1:
        line += f" of batch {worst.batch}"
    if worst.worst_row:
        line += f", in which row {list(worst.worst_row)} has error {worst.worst_row_error:.2g}"
    if worst.reshaped:
        line += ", which has the shape {} in place of {}".format(*worst.reshaped)
    if given.flops:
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
    added = fixed.policy.sites[len(report.given.policy.sites) :]
    share = f", 16-bit FLOPs {fixed.low_share:.0%}" * bool(fixed.flops)
    framework = fixed.policy.framework
    return [
        f"The fix (verified: error {fixed.error:.2g}{share}) keeps in float32:",
        *(f"    {_kept(entry, places.get(entry))}" for entry in added[:_MOST_ENTRIES]),
        *[f"    and {len(added) - _MOST_ENTRIES} more"] * (len(added) > _MOST_ENTRIES),
        "Use `with amp.keep_fp32():` there, or pass the policy that --write-policy saves."
        if framework == "numpy"
        else f"Save the policy with --write-policy, and load it with {_LOADERS[framework]}.",
    ]


def policy_text(report: Outcome) -> str:
    """Return the verified policy as a file, with the reason for each entry."""
    assert report.fixed is not None
    header = (
        f"For {report.name}, written by `amp audit`. "
        f"Load it with {_LOADERS[report.fixed.policy.framework]}. "
        f"Verified: error {report.fixed.error:.2g}, tolerance {report.fixed.rtol:g}."
    )
    reasons = {entry: str(finding) for finding in report.findings for entry in finding.entries}
    return dump(report.fixed.policy, header, reasons)


def _kept(entry: SiteEntry, place: Place | None) -> str:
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
