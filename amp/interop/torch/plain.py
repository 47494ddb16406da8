"""Write a fix as a few lines of plain PyTorch, and run those very lines."""

import os
import textwrap
from collections.abc import Collection

import torch

from amp.auditor import text
from amp.auditor.outcome import PlainFix
from amp.auditor.trials import Trial
from amp.interop.torch import paths
from amp.interop.torch.storage import stored_in
from amp.policy.policy import Policy
from amp.policy.site_entry import SiteEntry, covers_module, keeps_tensor

Recasts = Collection[tuple[str, torch.dtype]]
"""Classes of modules, by name, each with the dtype that its operands must be cast to."""

_RUN_IN = """\
import functools

def call_in(dtype, forward, /, *args, **kwargs):
    def cast(x):
        if type(x) in (tuple, list):
            return type(x)(map(cast, x))
        is_cast = torch.is_tensor(x) and x.is_floating_point() and x.dtype != dtype
        return x.to(dtype) if is_cast else x
    with torch.autocast("cuda", enabled=False), torch.autocast("cpu", enabled=False):
        return forward(*cast(args), **{name: cast(x) for name, x in kwargs.items()})

def run_in(dtype, module):  # Unlike a closure, a partial follows its module into a copy.
    module.forward = functools.partial(call_in, dtype, module.forward)
"""
_FILE = os.path.join(os.path.dirname(__file__), "<plain fix>")
"""It is in amp's folder so that no finding names a line of the fix."""


def by_module(entries: Collection[SiteEntry]) -> list[SiteEntry]:
    """Widen each entry for an op to its whole module, which is the most that a wrapper can keep."""
    modules = {SiteEntry(module=e.module): None for e in entries if not e.tensor}
    return [
        *modules,
        *(e for e in entries if e.tensor and SiteEntry(module=e.module) not in modules),
    ]


def source(model: torch.nn.Module, policy: Policy, recasts: Recasts) -> str:
    """Return code that makes the variable `model` follow a policy's entries for whole modules."""
    modules = paths.modules_of(model)
    covered = [
        path
        for path in modules
        if any(not e.tensor and covers_module(e, path) for e in policy.sites)
    ]
    kept = [path for path in covered if path.rpartition(".")[0] not in covered]
    lines = [f"kept = {_looked_up('get_submodule', kept)}"] * bool(kept)
    if policy.level == "O2":
        return _cast_model(model, policy, lines, recasts)
    lines += ["for module in kept:", "    run_in(torch.float32, module.float())"]
    return "\n".join([_RUN_IN, *lines]) if kept else ""


def _cast_model(model: torch.nn.Module, policy: Policy, kept: list[str], recasts: Recasts) -> str:
    low, entries = f"torch.{policy.dtype}", [entry for entry in policy.sites if entry.tensor]
    tensors = [x for x in stored_in(model) if any(keeps_tensor(e, x.path, x.name) for e in entries)]
    widened, narrowed = (
        sorted(name for name, dtype in recasts if (dtype == torch.float32) is is_wide)
        for is_wide in (True, False)
    )
    lines = [*kept]
    if widened:
        by_class = f"[m for m in model.modules() if type(m).__name__ in {widened}]"
        lines.append(f"kept {'+=' if kept else '='} {by_class}")
    has_kept = bool(lines)
    wide = ["{x for m in kept for x in (*m.parameters(), *m.buffers())}"] * has_kept
    for getter, is_buffer in (("get_buffer", True), ("get_parameter", False)):
        if names := [x.full_name for x in tensors if x.is_buffer is is_buffer]:
            wide.append(f"set({_looked_up(getter, names)})")
    if wide:
        lines += [
            *(f"wide {'|=' if i else '='} {part}" for i, part in enumerate(wide)),
            "def stored(x):",
            f"    dtype = torch.float32 if x in wide else {low}",
            "    return x.to(dtype) if x.is_floating_point() else x",
            "for m in model.modules():  # in place of model.to(...)",
            "    for x in m.parameters(recurse=False):",
            "        x.data = stored(x).data",
            "    for name, x in m.named_buffers(recurse=False, remove_duplicate=False):",
            "        setattr(m, name, stored(x))",
        ]
    else:
        lines.append(f"model.to({low})")
    if narrowed:
        others = "set(model.modules()) - {part for m in kept for part in m.modules()}"
        dtype = f"torch.float32 if wide & set(m.parameters(False)) else {low}" if wide else low
        lines += [
            f"for m in {others if has_kept else 'model.modules()'}:",
            f"    if type(m).__name__ in {narrowed}:",
            f"        run_in({dtype}, m)",
        ]
    lines += ["for m in kept:", "    run_in(torch.float32, m)"] * has_kept
    return "\n".join([_RUN_IN] * bool(has_kept or narrowed) + lines)


def _looked_up(getter: str, names: list[str]) -> str:
    if len(names) == 1:
        return f"[model.{getter}({names[0]!r})]"
    rows = textwrap.wrap(
        ", ".join(map(repr, names)), 88, break_long_words=False, break_on_hyphens=False
    )
    return "\n".join(
        [f"[model.{getter}(name) for name in (", *(f"    {row}" for row in rows), ")]"]
    )


def verified(trial: Trial, code: str) -> PlainFix:
    """Return code as a report's fix, with the figures of the trial that it passed."""
    share = f", 16-bit FLOPs {trial.low_share:.0%}" * bool(trial.flops)
    heading = f"Or without amp, in plain PyTorch (verified: {text.error(trial)}{share}):"
    return PlainFix(heading, code)


def apply(model: torch.nn.Module, code: str) -> None:
    """Run code from `source` on a model. Names are in it only as string literals."""
    exec(compile(code, _FILE, "exec"), {"model": model, "torch": torch})
