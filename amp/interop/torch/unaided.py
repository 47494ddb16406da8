"""Run a model as PyTorch alone would, to confirm a pass and to verify the fix as plain code.

`apply_policy` makes casts of its own, beside those of a policy's sites. A model that needs them has
not passed, unless its user has shown that it will have them, by giving a policy.
"""

import contextlib
from collections.abc import Iterator

from amp.auditor import blame, text
from amp.auditor.outcome import PlainFix
from amp.auditor.report import Report
from amp.auditor.search import search
from amp.auditor.trials import Bench, Trial
from amp.auditor.verdict import Criterion
from amp.interop.torch import plain
from amp.interop.torch.subject import TorchSubject
from amp.policy.policy import Policy
from amp.policy.site_entry import ROOT

_NEEDS_AMP = (
    "This holds under apply_policy, even with no sites. PyTorch alone refuses some mixed dtypes, "
    "and its autocast keeps other ops in float32 on the CPU than on CUDA."
)


def check(report: Report, bench: Bench, subject: TorchSubject) -> None:
    """Fail a model that passes only with amp's casts, and give a failed one its plain fix."""
    if (fixed := report.fixed) is None:
        return
    bench.doing, recasts = "running without amp", subject.recasts[fixed.policy]
    if report.passed and recasts and subject.has_policy:
        report.notes.append(_NEEDS_AMP)
    elif report.passed and recasts:
        with _without_amp(subject, ()):
            _confirm(report, bench)
    if not report.passed:
        sites = plain.by_module(fixed.policy.sites)
        whole = Policy(fixed.policy.dtype, level=fixed.policy.level, sites=sites, framework="torch")
        if whole.level == "O2" and whole not in subject.recasts:
            bench.trial(whole, fixed.criterion)  # float32 spreads further from a whole module
        recasts = recasts | subject.recasts.get(whole, set())
        with _without_amp(subject, recasts):
            verified = _in_plain_pytorch(whole, fixed.criterion, bench)
        if verified is None:
            report.plain_fix = _by_hand(report)
        else:
            share = f", 16-bit FLOPs {verified.low_share:.0%}" * bool(verified.flops)
            heading = f"Or without amp, in plain PyTorch (verified: {text.error(verified)}{share}):"
            code = plain.source(subject.target.module, verified.policy, recasts)
            report.plain_fix = PlainFix(heading, code)


@contextlib.contextmanager
def _without_amp(subject: TorchSubject, recasts: plain.Recasts) -> Iterator[None]:
    subject.without_amp = lambda copy, policy: plain.apply(
        copy, plain.source(copy, policy, recasts)
    )
    try:
        yield
    finally:
        subject.without_amp = None


def _confirm(report: Report, bench: Bench) -> None:
    policy, criterion = report.given.policy, report.given.criterion
    if bench.trial(policy, criterion).passed:
        return
    report.status = "failed"
    report.given = alone = bench.trial(policy, criterion, measured=True)
    if alone.exception:
        report.notes.append(f"Without amp it stops with {alone.exception}")
    else:
        report.findings = blame.findings(alone, search(bench, alone), bench.headroom)
    report.notes.append(_NEEDS_AMP)


def _in_plain_pytorch(policy: Policy, criterion: Criterion, bench: Bench) -> Trial | None:
    """Return a passing trial that keeps whole modules: those of the fix, and any more it needs."""
    if _keeps_all(policy):
        return None
    trial = bench.trial(policy, criterion, measured=True)
    if not trial.passed and not (trial.exception and policy.level == "O2"):
        trial = search(bench, trial).verified
    return trial if trial.passed and not _keeps_all(trial.policy) else None


def _keeps_all(policy: Policy) -> bool:
    return any(entry.module == ROOT and entry.is_whole for entry in policy.sites)


def _by_hand(report: Report) -> PlainFix:
    """Show how to edit the source, for a fix that no wrapper of a few modules can make."""
    line = next((finding.place.text for finding in report.findings if finding.place.text), "...")
    heading = (
        "Without amp, no wrapper of a few modules makes this fix. Edit each line at fault: put it "
        "in this block, and give its operands `.float()`. That edit has not been verified."
    )
    block = 'with torch.autocast("cuda", enabled=False), torch.autocast("cpu", enabled=False):'
    return PlainFix(heading, f"{block}\n    {line}", is_verified=False)
