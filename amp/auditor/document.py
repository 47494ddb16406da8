"""Render an audit as JSON. docs/audit.md gives the format."""

import json
from typing import Any

import numpy as np

from amp.auditor import matmul_text
from amp.auditor.matmul_plan import MatmulPlan
from amp.auditor.measure import Reading
from amp.auditor.outcome import Outcome
from amp.auditor.trials import Trial
from amp.policy.site_entry import as_written

_FINDING_KEYS = ("kind", "phase", "op", "site", "name", "message", "count")
_OUTPUT_KEYS = ("name", "batch", "error", "worst_row", "worst_row_error", "rtol", "argmax_changed")


def render(report: Outcome) -> str:
    # JSON has no inf or NaN. Python writes them as constants, which are read back here as None.
    finite = json.loads(json.dumps(_document(report)), parse_constant=lambda _: None)
    return json.dumps(finite, indent=1) + "\n"


def _document(report: Outcome) -> dict[str, Any]:
    given, fixed, plain = report.given, report.fixed, report.plain_fix
    return {
        "version": 2 if report.plan else 1,
        "model": report.name,
        "passed": report.passed,
        "status": report.status,
        "dtype": given.policy.dtype,
        "level": given.policy.level,
        "metric": given.criterion.metric.name,
        "rtol": given.rtol,
        "reference": report.reference,
        "headroom": report.headroom,
        "error": report.error,
        "low_precision_share": report.low_precision_share,
        "loss_scale": report.loss_scale,
        "runs": report.runs,
        "findings": [
            {key: getattr(finding, key) for key in _FINDING_KEYS}
            | {"call_path": finding.place.path, "source": finding.place.text}
            for finding in report.findings
        ],
        "fix": fixed
        and {
            "sites": [entry.fields() for entry in fixed.policy.sites],
            "error": fixed.error,
            "low_precision_share": fixed.low_share,
            "held_out": report.held_out,
            "code": plain.code if plain and plain.is_verified else None,
            "condition": report.condition or None,
        },
        "notes": report.notes,
        "outputs": [
            {key: getattr(x, key) for key in _OUTPUT_KEYS} | {"metric": x.metric.name}
            for x in given.errors
        ],
        **({"matmul": _matmul(report.plan, given)} if report.plan else {}),
        **report.details,
        "ops": op_rows(given),
    }


def _matmul(plan: MatmulPlan, given: Trial) -> dict[str, Any]:
    return {
        "recipes": plan.recipes,
        "given": given.policy.matmul and as_written(given.policy.matmul),
        "metric": plan.metric,
        "shares": plan.shares,
        "code": plan.code or None,
        "products": matmul_text.rows(plan),
    }


def op_rows(trial: Trial) -> list[dict[str, Any]]:
    """Return one row for each op of the source, with the worst of all the times that it ran."""
    groups: dict[Any, list[Reading]] = {}
    for reading in trial.all_readings():
        event = reading.event
        groups.setdefault((event.place, event.op, event.role, event.rounded_to), []).append(reading)
    return list(map(_row, groups.values()))


def _row(readings: list[Reading]) -> dict[str, Any]:
    event = readings[0].event
    largest = max(reading.largest for reading in readings)
    sampled = [reading.exponents for reading in readings if reading.exponents is not None]
    exponents, counts = np.unique(np.concatenate([np.empty(0, int), *sampled]), return_counts=True)
    changed = [reading.changed for reading in readings if reading.changed is not None]
    worst = ("overflow", "underflow", "own_error", "inherited_error", "error")
    return {
        "site": event.place.site,
        "name": event.place.name,
        "call_path": event.place.path,
        "op": event.op,
        "phase": event.phase,
        "role": event.role,
        "count": len(readings),
        "rounded_to": event.rounded_to and event.rounded_to.name,
        "largest": largest,
        "headroom": event.limit / largest if event.rounded_to and largest else None,
        "exponents": dict(zip(map(str, exponents), counts.tolist(), strict=True)),
        **{name: float(np.max([getattr(r, name) for r in readings])) for name in worst},
        "choices_changed": sum(changed) if changed else None,
    }
