"""Audit a PyTorch model: choose how to run it, and check that the verdict holds without amp."""

from collections.abc import Callable, Sequence

import torch

from amp.auditor import blame, procedure, text
from amp.auditor.options import Options
from amp.auditor.outcome import PlainFix
from amp.auditor.report import Report
from amp.auditor.search import search
from amp.auditor.trials import Bench, Trial
from amp.base.arguments import Arguments
from amp.base.trees import matching
from amp.interop.torch import applied, paths, plain, storage
from amp.interop.torch.subject import TorchSubject
from amp.interop.torch.targets import Function, Target
from amp.policy.policy import Policy, chosen_policy
from amp.policy.site_entry import ROOT

_MOST_NAMES = 40
"""A fix that names more modules than this is no longer a few lines of code."""


def audit(
    target: Target,
    calls: Sequence[Arguments],
    options: Options,
    finish: Callable[[Report, TorchSubject], None] | None = None,
) -> Report:
    module = target.module
    state = [*module.parameters(), *module.buffers()]
    if any(torch.nn.parameter.is_lazy(x) or x.is_meta for x in state):
        raise ValueError(f"{target.name} has parameters without values: load or initialise them")
    if options.keep_fp32:
        raise ValueError("a PyTorch policy says what stays float32, so keep_fp32 does not apply")
    declared = applied.applied_policy(module)
    has_policy = declared is not None or options.policy is not None
    policy = chosen_policy("torch", declared, options.policy, options.dtype, options.level)
    stored = storage.narrow_dtype(module)
    if stored and not has_policy and (options.level is None or policy.level == "O2"):
        dtype = options.dtype or str(stored).removeprefix("torch.")
        policy = Policy(dtype, level="O2", sites=storage.wide_entries(module), framework="torch")
    applied.check(module, policy)
    root, policy = paths.fitted(module, policy)
    if root is not module:
        target = Target(target.name, root, target.function or module)
    subject = TorchSubject(target, calls, policy, _trained(target, options), has_policy)
    subject.notes[:0] = _setting(target, policy)

    def finished(report: Report, bench: Bench) -> None:
        if report.status == "failed" or (report.passed and subject.recasts[policy]):
            _without_amp(report, bench, subject)
        if report.status == "failed":
            report.notes.append(_restoring(target, policy))
        if finish is not None:
            finish(report, subject)

    rtol, headroom, metric = options.rtol, options.headroom, options.metric
    return procedure.audit(subject, policy, rtol, headroom, metric, finished)


def _trained(target: Target, options: Options) -> set[str]:
    """Return the names of the parameters whose gradients are to be checked."""
    if not options.grad:
        return set()
    parameters = dict(target.module.named_parameters())
    frozen = matching("frozen", options.frozen, [(name, name) for name in parameters])
    trained = {name for name, x in parameters.items() if x.requires_grad} - frozen
    if not trained:
        raise ValueError(f"no parameter of {target.name} requires a gradient")
    return trained


def _setting(target: Target, policy: Policy) -> list[str]:
    """Say which of the ways to run a model in 16 bits is judged, and what that cannot show."""
    stored = storage.narrow_dtype(target.module)
    if policy.level == "O1":
        notes = [f"Judged under torch.autocast. For a model cast to {policy.dtype}, use level O2."]
    elif stored == getattr(torch, policy.dtype):
        notes = [f"Judged as it stands, with its {policy.dtype} parameters and no autocast."]
    else:
        notes = [f"Judged with the model cast to {policy.dtype}, and no autocast."]
    buffers = storage.rounded_buffers(list(storage.stored_in(target.module)))
    if stored or buffers:
        notes.append(
            "The reference widens the tensors that are stored in 16 bits, so what they lost in "
            "being cast is not measured. To measure that, audit the float32 model at level O2."
        )
    if buffers:
        notes.append(f"WARNING: the cast may have ruined these buffers: {buffers}.")
    if type(target.module) is torch.nn.ModuleDict and target.function is not None:
        models = ", ".join(f"{name}={name}" for name in target.module)
        notes.append(f"Paths are those of torch.nn.ModuleDict(dict({models})).")
    return notes


def _restoring(target: Target, policy: Policy) -> str:
    if isinstance(target.module, Function):
        return "apply_policy takes a module, so make this function the `forward` of one."
    loaded = "in float32 " * (policy.level == "O2")
    return (
        f"A state_dict holds no fix, so from_pretrained drops it. After each load {loaded}call "
        'amp.interop.torch.apply_policy(model, "policy.yaml").'
    )


def _without_amp(report: Report, bench: Bench, subject: TorchSubject) -> None:
    """Run the model as PyTorch alone would, to confirm a pass or to verify the fix as plain code.

    `apply_policy` makes casts of its own. A model that needs them has not passed, unless its user
    has shown that it will have them, by giving a policy.
    """
    assert report.fixed is not None
    fixed, model = report.fixed, subject.target.module
    if report.passed and subject.has_policy:
        report.notes.append(_NEEDS_AMP)
        return
    is_cast = fixed.policy.level == "O2"
    recasts = subject.recasts[fixed.policy] if is_cast and not report.passed else set()
    subject.without_amp = lambda copy, policy: plain.apply(
        copy, plain.source(copy, policy, recasts)
    )
    start = Policy(
        fixed.policy.dtype,
        level=fixed.policy.level,
        framework="torch",
        sites=plain.by_module(fixed.policy.sites),
    )
    bench.doing = "running without amp"
    try:
        if len(report.findings) > _MOST_NAMES or _keeps_all(start):
            report.plain_fix = _by_hand(report)
            return
        trial = bench.trial(start, fixed.criterion)
        if not trial.passed:
            trial = _repaired(report, bench, bench.trial(start, fixed.criterion, measured=True))
    finally:
        subject.without_amp = None
    if report.passed:
        return
    if trial.passed and not _keeps_all(trial.policy):
        share = f", 16-bit FLOPs {trial.low_share:.0%}" * bool(trial.flops)
        heading = f"Or without amp, in plain PyTorch (verified: {text.error(trial)}{share}):"
        report.plain_fix = PlainFix(heading, plain.source(model, trial.policy, recasts))
    else:
        report.plain_fix = _by_hand(report)


_NEEDS_AMP = (
    "This holds under apply_policy, even with no sites. PyTorch alone refuses some mixed dtypes, "
    "and its autocast keeps other ops in float32 on the CPU than on CUDA."
)


def _repaired(report: Report, bench: Bench, alone: Trial) -> Trial:
    """Search for more modules to keep, since the model fails without amp's own casts."""
    found = search(bench, alone)
    if report.passed:
        report.status, report.given = "failed", alone
        report.findings = blame.findings(alone, found, bench.headroom)
        stops = f"Without amp it stops with {alone.exception}"
        report.notes += [*[stops] * bool(alone.exception), _NEEDS_AMP]
    return found.verified


def _keeps_all(policy: Policy) -> bool:
    return any(entry.module == ROOT and not entry.tensor for entry in policy.sites)


def _by_hand(report: Report) -> PlainFix:
    """Show how to edit the source, for a fix that no wrapper of a few modules can make."""
    places = (finding.place for finding in report.findings)
    place = next((place for place in places if place.text), None)
    code = [
        'with torch.autocast("cuda", enabled=False), torch.autocast("cpu", enabled=False):',
        f"    {place.text if place else '...'}",
    ]
    heading = (
        "Without amp, no wrapper of a few modules makes this fix. Edit each line at fault: put it "
        "in this block, and give its operands `.float()`. That edit has not been verified."
    )
    return PlainFix(heading, "\n".join(code))
