"""`Report`: the audit's result, and its JSON."""

import json
import math
import os
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from amp.auditor import suspects
from amp.auditor.blame import Finding
from amp.auditor.measure import Reading
from amp.auditor.trials import Trial
from amp.base.files import write_atomically
from amp.policy.policy import Policy, dump

VERSION = 1
LOADERS = {
    "numpy": "amp.autocast(policy=...)",
    "onnx": "`amp convert --policy`",
    "torch": "amp.interop.torch.apply_policy(module, ...)",
}


@dataclass(repr=False)
class Report:
    """Whether a model is safe in a 16-bit format; if not, why, and the fix. Print it to read it."""

    name: str
    status: str
    """"passed", "failed", "unfixable", "float32_nonfinite" or "not_repeatable"."""
    given: Trial
    headroom: float
    fixed: Trial | None
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    runs: int = 0

    @property
    def passed(self) -> bool:
        """For the model as given, and not with the fix."""
        return self.status == "passed"

    @property
    def error(self) -> float:
        """The largest relative error of an output or a gradient."""
        return self.given.error if self.given.errors else math.nan

    @property
    def policy(self) -> Policy | None:
        """A policy that was run and passed, or None if there is none."""
        return self.fixed.policy if self.fixed else None

    @property
    def loss_scale(self) -> float | None:
        """Where a dynamic scaler settles, under the fix if there is one. None without `grad`."""
        scale = (self.fixed or self.given).scale
        return scale if scale < math.inf else None

    @property
    def low_precision_share(self) -> float:
        """Of the FLOPs of matmuls and convolutions."""
        return self.given.low_share

    def __repr__(self) -> str:
        from amp.auditor.text import render

        return render(self)

    def to_json(self, path: str | os.PathLike[str] | None = None) -> str:
        """The report as JSON, which is also written to `path` if that is given."""
        return _written(
            json.dumps(_finite(self._document()), indent=1, allow_nan=False) + "\n", path
        )

    def to_html(self, path: str | os.PathLike[str] | None = None) -> str:
        """The report as one self-contained page, also written to `path` if that is given."""
        from amp.auditor.page import render

        return _written(render(self), path)

    def _document(self) -> dict[str, Any]:
        given, fixed = self.given, self.fixed
        return {
            "version": VERSION,
            "model": self.name,
            "passed": self.passed,
            "status": self.status,
            "dtype": given.policy.dtype,
            "level": given.policy.level,
            "rtol": given.rtol,
            "headroom": self.headroom,
            "error": self.error,
            "low_precision_share": self.low_precision_share,
            "loss_scale": self.loss_scale,
            "runs": self.runs,
            "findings": [
                {
                    key: getattr(finding, key)
                    for key in ("kind", "phase", "op", "site", "name", "message", "count")
                }
                | {"call_path": finding.place.path, "source": finding.place.text}
                for finding in self.findings
            ],
            "fix": fixed
            and {
                "sites": [entry.fields() for entry in fixed.policy.sites],
                "error": fixed.error,
                "low_precision_share": fixed.low_share,
            },
            "notes": self.notes,
            "outputs": [
                {
                    key: getattr(output, key)
                    for key in ("name", "batch", "error", "worst_row", "worst_row_error")
                }
                for output in given.errors
            ],
            "ops": op_rows(given),
        }


def op_rows(trial: Trial) -> list[dict[str, Any]]:
    """One row for each op of the source, with the worst of all the times that it ran."""
    groups: dict[Any, list[Reading]] = {}
    for reading in suspects.all_readings(trial):
        event = reading.event
        groups.setdefault((event.place, event.op, event.role, event.rounded_to), []).append(reading)
    return list(map(_row, groups.values()))


def policy_text(report: Report) -> str:
    """The verified policy as a file, with the reason for each entry."""
    assert report.fixed is not None
    header = (
        f"For {report.name}, written by `amp audit`. "
        f"Load it with {LOADERS[report.fixed.policy.framework]}. "
        f"Verified: error {report.fixed.error:.2g}, tolerance {report.fixed.rtol:g}."
    )
    reasons = {entry: str(finding) for finding in report.findings for entry in finding.entries}
    return dump(report.fixed.policy, header, reasons)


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
        "headroom": readings[0].limit / largest if event.rounded_to and largest else None,
        "exponents": dict(zip(map(str, exponents), counts.tolist(), strict=True)),
        **{name: float(np.max([getattr(r, name) for r in readings])) for name in worst},
        "choices_changed": sum(changed) if changed else None,
    }


def _finite(x: Any) -> Any:
    """JSON has no inf or NaN."""
    if isinstance(x, dict):
        return {key: _finite(value) for key, value in x.items()}
    if isinstance(x, list | tuple):
        return list(map(_finite, x))
    return None if isinstance(x, float) and not math.isfinite(x) else x


def _written(text: str, path: str | os.PathLike[str] | None) -> str:
    if path is not None:
        write_atomically(path, text.encode(errors="backslashreplace"))
    return text
