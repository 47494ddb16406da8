"""Put a run and its findings into the sentences that the terminal and the page share."""

import textwrap
from collections.abc import Sequence

from amp.optim.monitor import rounding
from amp.optim.monitor.finding import Finding
from amp.optim.monitor.log import Run


def verdict(run: Run, findings: Sequence[Finding]) -> str:
    if findings:
        return f"UNHEALTHY: {', and '.join(finding.cause for finding in findings)}."
    if not any(not step.skipped for step in run.steps):
        return "TOO EARLY TO SAY: no step has been applied yet."
    return "HEALTHY: the log shows nothing wrong."


def summary(run: Run) -> list[str]:
    steps, start = run.steps, run.start
    skipped = sum(step.skipped for step in steps)
    lines = [f"{len(steps)} step{'s' * (len(steps) != 1)} in {start.dtype}, {skipped} skipped."]
    if losses := run.finite_losses():
        lines[0] += f" The loss went from {losses[0]:.4g} to {losses[-1]:.4g}."
    if steps and start.scaler != "none":
        lines[0] += f" The loss scale ended at {steps[-1].scale:g}."
    if steps and all(step.loss is None for step in steps):
        lines.append(
            "No loss was logged, since the gradients were taken outside amp. So a fault in the "
            "forward pass shows only as one in the gradients."
        )
    lines += rounding.remarks(run)
    if run.earlier_runs:
        lines.append(f"This is the last of the {run.earlier_runs + 1} runs in the log.")
    if run.is_cut_off:
        lines.append("The log's last line was cut off, and is left out.")
    return lines


def heading(finding: Finding) -> str:
    return f"{finding.cause.capitalize()}, from step {finding.step}"


def render(run: Run, findings: Sequence[Finding]) -> str:
    lines = [verdict(run, findings), *(textwrap.fill(line, 100) for line in summary(run))]
    for finding in findings:
        lines += ["", *textwrap.wrap(f"{heading(finding)}. {finding.evidence}", 100)]
        lines += [f"    {line}" for line in finding.detail.splitlines()]
        lines += textwrap.wrap(f"What to change: {finding.remedy}", 100)
    return "\n".join(lines)
