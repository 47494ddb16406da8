"""Say in words what went wrong in a logged run, and what to change.

Each check names one cause. A symptom that another cause explains is left to that one: a forward
overflow takes the loss scale down too, but the scale is not what needs mending.
"""

import itertools
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import ml_dtypes
import numpy as np

from amp.base.formats import format_named
from amp.base.trees import summary
from amp.optim.monitor.log import Health, Run, Step

_RUN = 3
"""This many failed steps in a row are more than a bad batch."""
_WINDOW = 20
"""A step is compared with this many applied steps on each side."""
_SPIKE = 10
"""A spike has this many times the usual gradient norm, and its loss is this many deviations off."""
_COLLAPSE = 2**8
"""A scale has collapsed if it has fallen by this factor after it had settled."""
UNDERFLOW, LOST = 0.2, 0.5
"""A parameter suffers if these shares of its gradient and of its update are usually gone."""
_NOTABLE = 0.02
"""The parameters that suffer must hold this share of the elements. A key's bias, say, has no true
gradient, so its noise underflows in a healthy run."""


class Finding(NamedTuple):
    cause: str
    step: int
    """Where it first shows."""
    evidence: str
    remedy: str
    detail: str = ""
    """Text from the log whose lines must be kept as they are, such as the op with its source."""


def diagnose(run: Run) -> list[Finding]:
    checks = (_divergence, _forward_overflow, _bad_batches, _backward_fault, _underflow, _stall)
    return sorted((finding for check in checks for finding in check(run)), key=lambda x: x.step)


def typical(run: Run, read: Callable[[Health], float | None], last: int = 0) -> dict[str, float]:
    """Return each parameter's median of a measurement, over all the samples or the `last` few.

    The first sample is left out if there are others: weights may start at zero, and so may a rate.
    """
    series: dict[str, list[float]] = {}
    for sample in (run.samples[1:] or run.samples)[-last:]:
        for name, health in sample.parameters.items():
            if (value := read(health)) is not None:
                series.setdefault(name, []).append(value)
    return {name: statistics.median(values) for name, values in series.items()}


def _has_bad_loss(step: Step) -> bool:
    return not math.isfinite(step.loss or 0)


def _streaks(run: Run, holds: Callable[[Step], bool]) -> list[list[Step]]:
    return [list(steps) for found, steps in itertools.groupby(run.steps, holds) if found]


def _messages(run: Run, phase: str, steps: Sequence[Step] | None = None) -> list[str]:
    numbers = {x.step for x in run.steps} if steps is None else {x.step for x in steps}
    return [x.message for x in run.faults if x.phase == phase and x.step in numbers]


def _is_lasting(run: Run, streak: list[Step]) -> bool:
    """Whether non-finite losses come from the model, and not from the batches that it was given."""
    is_long = len(streak) >= _RUN or _messages(run, "stop", streak)
    return bool(is_long) and not _messages(run, "input", streak)


def _forward_overflow(run: Run) -> Iterator[Finding]:
    lasting = [x for x in _streaks(run, _has_bad_loss) if _is_lasting(run, x)]
    if not (steps := list(itertools.chain(*lasting))):
        return
    first, last, dtype = steps[0], steps[-1], run.start.dtype
    evidence = (
        f"From step {first.step} the loss was inf or NaN in {_counted(len(steps), 'step')}, so the "
        "fault is in the forward pass, where no loss scale helps."
    )
    if last.scale < first.scale:
        evidence += f" The scale fell from {first.scale:g} to {last.scale:g} only as a result."
    detail = next(iter(_messages(run, "forward", steps) + _messages(run, "stop", steps)), "")
    is_overflow = not detail or "overflows" in detail or "ends at" in detail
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


def _bad_batches(run: Run) -> Iterator[Finding]:
    passing = [x for x in _streaks(run, _has_bad_loss) if not _is_lasting(run, x)]
    symptoms = {"the loss was inf or NaN": list(itertools.chain(*passing))}
    if not format_named(run.start.dtype).needs_loss_scaling:  # where no scale overflows
        brief = (x for x in _streaks(run, _has_bad_gradient) if len(x) < _RUN)
        symptoms["a gradient was inf or NaN"] = list(itertools.chain(*brief))
    symptoms["the loss and the gradient were far above those around them"] = _spikes(run)
    if not (steps := sorted(itertools.chain(*symptoms.values()), key=lambda x: x.step)):
        return
    evidence = " ".join(f"At {_places(x)}, {what}." for what, x in symptoms.items() if x)
    if steps[-1] is not run.steps[-1]:
        evidence += " The run then went on, so the cause is in those batches."
    remedy = (
        "Look in them for NaNs, huge values, or labels that are all masked, and mend or drop them. "
        "A skipped step did no harm, and clip_norm limits the harm of one that was applied."
    )
    yield Finding("a bad batch", steps[0].step, evidence, remedy, *_messages(run, "input")[:1])


def _spikes(run: Run) -> list[Step]:
    """Return the steps that stand far out from those before and after them."""
    steps = [x for x in run.steps if x.loss is not None and math.isfinite(x.loss)]
    losses, norms = np.array([x.loss for x in steps]), np.array([x.grad_norm for x in steps])
    norms[~np.isfinite(norms)] = np.inf
    found = []
    with np.errstate(all="ignore"):
        for i in (np.flatnonzero(norms[_RUN:] >= _SPIKE * norms[:-_RUN]) + _RUN).tolist():
            sides = slice(max(i - _WINDOW, 0), i), slice(i + 1, i + 1 + _WINDOW)
            if all(_stands_out(losses, norms, i, side) for side in sides):
                found.append(steps[i])
    return found


def _stands_out(losses: np.ndarray, norms: np.ndarray, i: int, side: slice) -> bool:
    if len(around := losses[side]) < _RUN:
        return False
    usual = np.median(around)
    # A loss near zero is heavy-tailed, so a spike must also be large beside the run's first loss.
    margin = max(_SPIKE * np.median(np.abs(around - usual)), abs(losses[0]) / 2)
    return bool(losses[i] > usual + margin and norms[i] >= _SPIKE * np.median(norms[side]))


def _has_bad_gradient(step: Step) -> bool:
    return step.skipped and not _has_bad_loss(step)


def _backward_fault(run: Run) -> Iterator[Finding]:
    """Find a scale that has collapsed or, where none can move, gradients that stay non-finite."""
    start, is_dynamic = run.start, run.start.scaler == "dynamic"
    if is_dynamic:
        steps = _collapse(run)
    else:
        lasting = [x for x in _streaks(run, _has_bad_gradient) if len(x) >= _RUN]
        steps = list(itertools.chain(*lasting))
        skips = list(filter(_has_bad_gradient, run.steps))
        if start.dtype == "float16" and len(skips) > max(_RUN, len(run.steps) / 20):
            steps = skips
    if not steps:
        return
    first, lowest = steps[0], min(x.scale for x in run.steps if x.step >= steps[0].step)
    names = list(dict.fromkeys(name for x in reversed(steps) for name in x.nonfinite))
    whose = f", in the gradient of {summary(names)}" if names else ""
    evidence = f"From step {first.step}, {_counted(len(steps), 'step')} had an inf or a NaN{whose}."
    detail = next(iter(_messages(run, "backward")), "")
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
    remedy += " A LossScaler with a higher min_scale and a lower incr_every_n_steps recovers."
    yield Finding("a collapsed scale", first.step, evidence, remedy, detail)


def _collapse(run: Run) -> list[Step]:
    """Return the skipped steps that took a dynamic scale to its floor, or far under its level."""
    explained = {x.step for s in _streaks(run, _has_bad_loss) if _is_lasting(run, s) for x in s}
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
        if len(falls) >= _RUN and step.scale <= max(floor, level / _COLLAPSE):
            return skips[skips.index(falls[0]) :]
        if not step.skipped and step.scale >= level:
            level, falls = step.scale, []
    return []


def _suffering(run: Run, shares: dict[str, float], limit: float) -> list[str]:
    """Return the parameters whose share is over the limit, worst first, if they are notable."""
    sizes = typical(run, lambda health: health.size)
    names = sorted((x for x in shares if shares[x] >= limit), key=lambda x: (-shares[x], -sizes[x]))
    return names if sum(sizes[x] for x in names) >= _NOTABLE * sum(sizes.values()) else []


def _first_step(run: Run, name: str, holds: Callable[[Health], bool]) -> int:
    return next(x.step for x in run.samples if name in x.parameters and holds(x.parameters[name]))


def _underflow(run: Run) -> Iterator[Finding]:
    for last in (0, _RUN):
        shares = typical(run, lambda health: health.underflow, last)
        if names := _suffering(run, shares, UNDERFLOW):
            break
    else:
        return
    if _has_converged(run, 1e-3):
        return
    start, scale = run.start, run.steps[-1].scale
    evidence = (
        f"About {shares[names[0]]:.0%} of the gradient of {names[0]!r} is rounded to zero in "
        f"{start.dtype}, at a loss scale of {scale:g}.{_likewise(names)}"
    )
    room = min(typical(run, lambda health: health.headroom, _RUN).values())
    higher = f"{scale * 2.0 ** min(math.floor(room) - 2, 24):g}" if 3 <= room < math.inf else ""
    if start.scaler == "none":
        remedy = "Scale the loss: pass scaler='auto' or a LossScaler."
    elif room < 3:
        remedy = "The scale cannot rise, as other gradients would overflow. Rescale the layers."
    elif start.scaler == "static":
        remedy = f"Raise the scale{f' to {higher}' * bool(higher)}, or use a dynamic one."
    else:
        remedy = (
            f"The scale grows too slowly: start at LossScaler({higher or 2**24}), or lower its "
            "incr_every_n_steps."
        )
    remedy += " Or train in bfloat16, which needs no scale." * (start.dtype == "float16")
    step = _first_step(run, names[0], lambda health: health.underflow >= UNDERFLOW)
    yield Finding("gradient underflow", step, evidence, remedy)


def _stall(run: Run) -> Iterator[Finding]:
    if _has_converged(run, 0.1):
        return
    shares, is_random = typical(run, lambda health: health.lost), run.start.weights == "stochastic"
    limit = (
        0.99 if is_random else LOST
    )  # Stochastic rounding makes up on average for what it drops.
    remedy = "Raise the learning rate, or rescale weights that are far larger than their updates."
    if names := _suffering(run, shares, limit):
        stored = run.start.dtype if is_random else "float32"
        evidence = (
            f"{shares[names[0]]:.0%} of the update of {names[0]!r} is too small to change its "
            f"weights in {stored}, and is lost to rounding.{_likewise(names)}"
        )
        remedy += " Or use weights='kahan', which keeps small updates." * is_random
        step = _first_step(run, names[0], lambda health: (health.lost or 0) >= limit)
        yield Finding("stalled updates", step, evidence, remedy)
        return
    # The masters may follow updates that never add up to a step of the 16-bit weights.
    moves = typical(run, lambda health: health.update if health.lost is not None else None)
    applied = sum(not step.skipped for step in run.steps)
    spacing = float(ml_dtypes.finfo(format_named(run.start.dtype).dtype).eps) / 2
    still = {name: float(move * applied < spacing / 4) for name, move in moves.items()}
    sizes = typical(run, lambda health: health.size)
    is_most = sum(sizes[name] * x for name, x in still.items()) > sum(sizes.values()) / 2
    if is_most and applied >= _WINDOW and len(run.samples) > 1 and not _has_converged(run, 0.98):
        name = max(still, key=lambda name: still[name] * sizes[name])
        evidence = (
            f"A step moves {name!r} by {moves[name]:.1g} of its size, and {run.start.dtype} has a "
            f"spacing of {spacing:.1g}. So in {applied} steps the weights that the model reads "
            "have hardly changed, and nor has the loss."
        )
        yield Finding("stalled updates", run.samples[0].step, evidence, remedy)


def _divergence(run: Run) -> Iterator[Finding]:
    steps = [x for x in run.steps if x.loss is not None and math.isfinite(x.loss)]
    if len(steps) < 2 * _RUN:
        return
    losses = np.array([x.loss for x in steps])
    width = max(_RUN, min(_WINDOW, len(losses) // 4))
    level, end = abs(np.median(losses[:_RUN])), np.median(losses[-width:])
    if not end > _SPIKE / 2 * level > 0 or not any(not x.skipped for x in steps):
        return
    first = steps[np.flatnonzero(losses <= 2 * level)[-1]]
    evidence = f"After step {first.step} the loss rose from {first.loss:.3g} to {end:.3g}."
    remedy = (
        "Lower the learning rate, warm it up, or set clip_norm. If the same run holds in float32, "
        "amp.audit(..., grad=True) finds the op that needs more precision."
    )
    yield Finding("divergence", first.step, evidence, remedy)


def _has_converged(run: Run, share: float) -> bool:
    """Whether the loss has fallen to this share of its start, where small gradients are natural."""
    losses = [x.loss for x in run.steps if x.loss is not None and math.isfinite(x.loss)]
    width = max(1, min(_WINDOW, len(losses) // 10))
    if not losses:
        return False
    first, last = statistics.median(losses[:width]), statistics.median(losses[-width:])
    return last < first - (1 - share) * abs(first)


def _likewise(names: Sequence[str]) -> str:
    return f" It is much the same for {summary(names[1:], 3)}." if len(names) > 1 else ""


def _counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _places(steps: Sequence[Step], most: int = 5) -> str:
    rest = f" and {len(steps) - most} more" if len(steps) > most else ""
    return f"step{'s' * (len(steps) > 1)} {', '.join(str(x.step) for x in steps[:most])}{rest}"
