"""Audit a PyTorch model: choose how to run it, and say in the report what was judged."""

from collections.abc import Callable, Sequence

import torch

from amp.auditor import procedure
from amp.auditor.blame import Finding
from amp.auditor.matmul_plan import split_recipes
from amp.auditor.metrics import parse_metric
from amp.auditor.options import Options
from amp.auditor.report import Report
from amp.auditor.subject import Place
from amp.auditor.trials import Bench, Trial
from amp.auditor.verdict import Criterion
from amp.base.arguments import Arguments
from amp.base.trees import matching, summary
from amp.interop.torch import applied, paths, storage, torchao, unaided
from amp.interop.torch.subject import TorchSubject
from amp.interop.torch.targets import Function, Target
from amp.policy.policy import Policy, chosen_policy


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
    chosen = options.policy, options.dtype, options.level, options.matmul is not None
    policy = chosen_policy("torch", declared, *chosen)
    stored = storage.narrow_dtype(module)
    if stored and not has_policy and (options.level is None or policy.level == "O2"):
        dtype = options.dtype or str(stored).removeprefix("torch.")
        policy = Policy(dtype, level="O2", sites=storage.wide_entries(module), framework="torch")
    applied.check(module, policy)
    root, policy = paths.fitted(module, policy)
    policy, request = split_recipes(policy, options.matmul)
    has_policy |= request is not None  # Only apply_policy can simulate a recipe.
    if root is not module:
        target = Target(target.name, root, target.function or module)
    if ruined := storage.ruined(target.module):
        return _ruined(target, policy, options, ruined)
    stands = stored == getattr(torch, policy.dtype) and options.policy is None
    subject = TorchSubject(target, calls, policy, _trained(target, options), has_policy, stands)
    subject.notes[:0] = _setting(target, policy)

    def finished(report: Report, bench: Bench) -> None:
        if request is None:
            unaided.check(report, bench, subject)

    rtol, headroom, metric = options.rtol, options.headroom, options.metric
    report = procedure.audit(
        subject, policy, rtol, headroom, metric, finished, subject.widen_arguments, request=request
    )
    if report.plan is not None:
        report.plan.code, notes = torchao.filters(report.plan, target.module)
        report.notes += notes
    if report.status == "failed":
        report.notes.append(_restoring(target, policy))
    if finish is not None and report.given.readings:  # It has none if float32 itself failed.
        finish(report, subject)
    return report


def _ruined(
    target: Target, policy: Policy, options: Options, ruined: list[storage.Stored]
) -> Report:
    """Fail a model unrun: the reference would hold the same infinities, and so agree with it."""
    findings = []
    for x in ruined:
        what = f"the {'buffer' if x.is_buffer else 'parameter'} {x.name}"
        count = f"{int(x.tensor.isinf().sum())} of its {x.tensor.numel()} values"
        message = f"{what} is infinite in {count} (limit {torch.finfo(x.tensor.dtype).max:g})"
        findings.append(Finding("overflow", "forward", what, Place(name=x.path), message))
    blank = Trial(policy, Criterion.of(policy.dtype, parse_metric(options.metric), options.rtol))
    report = Report(target.name, "unfixable", blank, options.headroom, None, findings)
    report.damage = f"stores infinities in 16 bits, in {summary([x.full_name for x in ruined])}"
    report.notes.append(
        "A cast that overflows leaves these, and no policy brings the values back. Load the model "
        "in float32, and audit that at level O2."
    )
    return report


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
    if policy.dtype == "float32":
        notes = ["Judged in float32, but for the matmuls that take a recipe."]
    elif policy.level == "O1":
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
