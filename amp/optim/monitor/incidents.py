"""Diagnose the steps that were skipped, or that stand out from those around them."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from amp.base.formats import format_named
from amp.base.trees import summary
from amp.optim.monitor.finding import Finding
from amp.optim.monitor.log import Fault, Run, Step

STREAK = 3
"""This many failed steps in a row are more than a bad batch."""
WINDOW = 20
"""A step is compared with this many steps on each side."""
_SPIKE = 10
"""A spike has this many times the usual gradient norm."""
_COLLAPSE = 2**8
"""A scale has collapsed if it has fallen by this factor after it had settled."""


def forward_overflow(run: Run) -> Iterator[Finding]:
    if not (steps := _lasting(run)):
        return
    first, last, dtype = steps[0], steps[-1], run.start.dtype
    evidence = (
        f"The loss was inf or NaN in {_counted(len(steps), 'step')}, so the "
        "fault is in the forward pass, where no loss scale helps."
    )
    if last.scale < first.scale:
        evidence += f" The scale fell from {first.scale:g} to {last.scale:g} only as a result."
    ops = _faults(run, "forward", steps)
    detail, is_overflow = _message(ops + _faults(run, "stop", steps)), not ops or ops[0].overflow
    wider = " bfloat16 has float32's range, if you can use it." * (dtype == "float16")
    if detail and is_overflow:
        remedy = f"Keep that in float32, or make its values smaller.{wider}"
    elif detail:
        remedy = "Keep that op's operands within its domain, as with an epsilon or a clip."
    else:
        call = "amp.audit(model, batch)" if run.start.framework == "torch" else "amp.audit"
        remedy = f"Run {call} on that batch, to find the op and keep it in float32.{wider}"
    cause = "forward overflow" if is_overflow else "a non-finite forward pass"
    yield Finding(cause, first.step, evidence, remedy, detail)


def bad_batches(run: Run) -> Iterator[Finding]:
    explained = {x.step for x in _lasting(run)}
    passing = [x for x in run.steps if _has_bad_loss(x) and x.step not in explained]
    symptoms = {"The loss was inf or NaN": passing}
    if not format_named(run.start.dtype).needs_loss_scaling:  # where no scale overflows
        brief = (x for x in _streaks(run, _has_bad_gradient) if len(x) < STREAK)
        symptoms["A gradient was inf or NaN"] = list(itertools.chain(*brief))
    elif run.start.scaler == "dynamic" and not _collapse(run):
        # A scale that has settled overflows for a step or two, and no more.
        long = (x for x in _streaks(run, _has_bad_gradient) if len(x) > STREAK)
        passed = (x for x in long if run.steps[0] is not x[0] and run.steps[-1] is not x[-1])
        symptoms["The gradients were inf or NaN"] = list(itertools.chain(*passed))
    symptoms["The gradient was far above those around it"] = _spikes(run)
    if not (steps := sorted(itertools.chain(*symptoms.values()), key=lambda x: x.step)):
        return
    evidence = " ".join(f"{what} at {_places(x)}." for what, x in symptoms.items() if x)
    if steps[-1] is not run.steps[-1]:
        evidence += " The run then went on, so the cause is in the data."
    remedy = (
        "Look there for NaNs, huge values, or labels that are all masked, and mend or drop them. "
        "A skipped step did no harm, and clip_norm limits the harm of one that was applied."
    )
    detail = _message(_faults(run, "input", steps))
    yield Finding("a bad batch", steps[0].step, evidence, remedy, detail)


def backward_fault(run: Run) -> Iterator[Finding]:
    """Find a scale that has collapsed or, where none can move, gradients that stay non-finite."""
    start, is_dynamic = run.start, run.start.scaler == "dynamic"
    if is_dynamic:
        steps = _collapse(run)
    else:
        lasting = [x for x in _streaks(run, _has_bad_gradient) if len(x) >= STREAK]
        steps = list(itertools.chain(*lasting))
        skips = list(filter(_has_bad_gradient, run.steps))
        if start.dtype == "float16" and len(skips) > max(STREAK, len(run.steps) / 20):
            steps = skips
    if not steps:
        return
    first, lowest = steps[0], min(x.scale for x in run.steps if x.step >= steps[0].step)
    names = list(dict.fromkeys(name for x in reversed(steps) for name in x.nonfinite))
    whose = f", in the gradient of {summary(names)}" if names else ""
    evidence = f"{_counted(len(steps), 'step')} had an inf or a NaN{whose}."
    detail = _message(_faults(run, "backward", steps))
    finder = "amp.audit(..., grad=True) finds the op whose gradient is at fault."
    remedy = "Mend that op." if detail else finder
    remedy += " Typical are a root, a log or a norm at zero, and a division by a tiny number."
    if not is_dynamic:
        remedy += " Or let the scale adapt, with scaler='auto'." * (start.scaler == "static")
        yield Finding("non-finite gradients", first.step, evidence, remedy, detail)
        return
    evidence += f" That took the loss scale from {first.scale:g} down to {lowest:g}."
    if all(map(_has_bad_loss, steps)):
        remedy = "Each bad batch lowers it, and it grows back slowly. Drop those batches."
    elif all(x.loss is None for x in steps):
        remedy = f"Look at the loss of those steps: if it is finite, {finder}"
    remedy += " After that, a lower incr_every_n_steps lets the scale recover sooner."
    yield Finding("a collapsed scale", first.step, evidence, remedy, detail)


def _has_bad_loss(step: Step) -> bool:
    return not math.isfinite(step.loss or 0)


def _has_bad_gradient(step: Step) -> bool:
    return step.skipped and not _has_bad_loss(step)


def _streaks(run: Run, holds: Callable[[Step], bool]) -> list[list[Step]]:
    return [list(steps) for found, steps in itertools.groupby(run.steps, holds) if found]


def _faults(run: Run, phase: str, steps: Sequence[Step]) -> list[Fault]:
    numbers = {x.step for x in steps}
    return [x for x in run.faults if x.phase == phase and x.step in numbers]


def _message(faults: Sequence[Fault]) -> str:
    return faults[0].message if faults else ""


def _lasting(run: Run) -> list[Step]:
    """Return the steps whose non-finite loss comes from the model, and not from their batch.

    Those are the long streaks, with the short ones near them: an overflow starts on some batches.
    """
    fed, ops, stops = (
        {x.step for x in run.faults if x.phase == phase} for phase in ("input", "forward", "stop")
    )
    if len(run.steps) > 1 and not run.with_finite_loss():
        stops.add(run.steps[-1].step)
    clusters: list[list[list[Step]]] = []
    for streak in _streaks(run, _has_bad_loss):
        # An argument's NaN may be one that the model masks, so an op at fault counts for more.
        if fed.isdisjoint(numbers := [x.step for x in streak]) or not ops.isdisjoint(numbers):
            if not clusters or streak[0].step - clusters[-1][-1][-1].step > WINDOW:
                clusters.append([])
            clusters[-1].append(streak)

    def lasts(streak: list[Step]) -> bool:
        # A skip changes no weight, so a short streak that ends by itself was the batches' doing.
        is_known = streak[-1] is run.steps[-1] or any(x.step in ops for x in streak)
        return len(streak) >= (STREAK if is_known else WINDOW // 2) or streak[-1].step in stops

    return [step for c in clusters if any(map(lasts, c)) for streak in c for step in streak]


def _spikes(run: Run) -> list[Step]:
    """Return the steps whose gradient stands far out on both sides, as does their loss if known."""
    has_loss = any(x.loss is not None for x in run.steps)
    steps = run.with_finite_loss() if has_loss else [x for x in run.steps if not x.skipped]
    losses, norms = np.array([x.loss or 0 for x in steps]), np.array([x.grad_norm for x in steps])
    norms[~np.isfinite(norms)] = np.inf
    # A loss near zero is heavy-tailed, so a spike must also be large beside the first losses.
    least = 2 * np.abs(losses[:STREAK]).max(initial=0)

    def stands_out(i: int, side: slice) -> bool:
        if not len(norms[side]) or norms[i] < _SPIKE * np.median(norms[side]):
            return False
        if not has_loss:
            return bool(norms[i] > _SPIKE * norms[:STREAK].max())
        usual, high = np.quantile(losses[side], [0.5, 0.8])
        return losses[i] > usual + max(2 * _SPIKE * (high - usual), least)

    found = []
    with np.errstate(all="ignore"):
        for i in (np.flatnonzero(norms[STREAK:] >= _SPIKE * norms[:-STREAK]) + STREAK).tolist():
            before, after = slice(max(i - WINDOW, 0), i), slice(i + 1, i + 1 + WINDOW)
            if stands_out(i, before) and (steps[i] is run.steps[-1] or stands_out(i, after)):
                found.append(steps[i])
    return found


def _collapse(run: Run) -> list[Step]:
    """Return the skipped steps that took a dynamic scale to its floor, or far under its level."""
    explained = {x.step for x in _lasting(run)}
    skips = [x for x in run.steps if x.skipped and x.step not in explained]
    level = 0.0  # the highest scale at which a step was applied
    falls: list[Step] = []  # the skips since that step
    for step in run.steps:
        if step.step in explained:
            level, falls = 0.0, []
            continue
        if step.skipped:
            falls.append(step)
        floor = run.start.min_scale * (1 + 1e-6) if step.skipped else 1
        if len(falls) >= STREAK and step.scale <= max(floor, level / _COLLAPSE):
            return skips[skips.index(falls[0]) :]
        if not step.skipped and step.scale >= level:
            level, falls = step.scale, []
    return []


def _counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _places(steps: Sequence[Step], most: int = 5) -> str:
    rest = f" and {len(steps) - most} more" if len(steps) > most else ""
    return f"step{'s' * (len(steps) > 1)} {', '.join(str(x.step) for x in steps[:most])}{rest}"
