"""Run a model as PyTorch alone would, to confirm a pass and to verify the fix as plain code.

`apply_policy` makes casts of its own, beside those of a policy's sites. A model that needs them has
not passed, unless its user has shown that it will have them, by giving a policy.
"""

import contextlib
import functools
from collections.abc import Iterator

import torch

from amp.auditor import blame
from amp.auditor.outcome import PlainFix
from amp.auditor.report import Report
from amp.auditor.search import search
from amp.auditor.trials import Bench, Trial
from amp.auditor.verdict import Criterion
from amp.interop.torch import plain
from amp.interop.torch.serving import Server
from amp.interop.torch.subject import Preparation, TorchSubject
from amp.policy.policy import Policy
from amp.policy.site_entry import ROOT

_NEEDS_AMP = (
    "This holds under apply_policy, even with no sites. PyTorch alone refuses some mixed dtypes, "
    "and its autocast keeps other ops in float32 on the CPU than on CUDA."
)
_ONLY_HERE = (
    "It does pass on this device. The verdict is for the worse of the CPU's autocast and CUDA's, "
    "which widen different ops: only the CPU's widens an FFT, and only CUDA's a sum."
)


def check(report: Report, bench: Bench, subject: TorchSubject) -> None:
    """Fail a model that passes only with amp's casts, and give a failed one its plain fix."""
    if report.fixed is None:
        return
    server, recasts = Server(bench, subject), subject.recasts[report.fixed.policy]
    bench.doing = "running without amp"
    if report.passed and recasts and subject.has_policy:
        report.notes.append(_NEEDS_AMP)
    elif report.passed and recasts:
        measured = report.given
        with _without_amp(subject, subject.cast):
            _confirm(report, bench)
        is_autocast = measured.policy.level == "O1" and not subject.is_trained
        if not report.passed and is_autocast and server.passes_here(measured):
            report.notes.append(_ONLY_HERE)
    if report.passed:
        server.confirm_pass(report)
    if not report.passed:
        server.confirm_fix(report)
    if not report.passed and (fixed := report.fixed) and report.plain_fix is None:
        bench.doing = "running without amp"
        report.plain_fix = _wrapped(fixed, bench, subject, server) or _by_hand(report)


def _wrapped(fixed: Trial, bench: Bench, subject: TorchSubject, server: Server) -> PlainFix | None:
    """Return the fix as wrappers around modules, if a run of that code passes."""
    given, model = fixed.policy, subject.target.module
    whole = Policy(
        given.dtype, level=given.level, sites=plain.by_module(given.sites), framework="torch"
    )
    attempts = [subject.recasts[given]]
    if whole.level == "O2":
        # A wrapper widens all of its module's operands, so float32 may reach any later layer.
        layers = (m for m in model.modules() if any(True for _ in m.parameters(recurse=False)))
        narrowing = {(type(m).__name__, getattr(torch, whole.dtype)) for m in layers}
        widened = {name for name, dtype in attempts[0] if dtype == torch.float32}
        attempts.append(attempts[0] | {x for x in narrowing if x[0] not in widened})
    for recasts in attempts:
        with _without_amp(subject, functools.partial(_apply_plain_fix, recasts)):
            verified = _in_plain_pytorch(whole, fixed.criterion, bench)
        if verified is not None:
            return server.confirm_code(verified, plain.source(model, verified.policy, recasts))
    return None


def _apply_plain_fix(recasts: plain.Recasts, module: torch.nn.Module, policy: Policy) -> None:
    plain.apply(module, plain.source(module, policy, recasts))


@contextlib.contextmanager
def _without_amp(subject: TorchSubject, prepare: Preparation) -> Iterator[None]:
    subject.without_amp = prepare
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
