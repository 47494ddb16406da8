"""Render an audit as one HTML page, with no script and nothing to fetch."""

import linecache
import math
import operator
import os
from pathlib import Path
from typing import Any

import jinja2

from amp.auditor import text
from amp.auditor.document import op_rows
from amp.auditor.outcome import Outcome
from amp.base.formats import normal_range, parse_format

_EXPONENTS = range(-40, 33)
"""The axis of the range bars. What lies outside is drawn at its ends."""
_DECADES = range(-6, 2)
_MOST_POINTS = 900


def render(report: Outcome) -> str:
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {"figure": _figure, "label": _label}
    template = environment.from_string(Path(__file__).with_name("page.html").read_text("utf-8"))
    rows = op_rows(report.given)
    at_fault = {(f.site, f.name, f.op, f.phase) for f in report.findings}
    identity = operator.itemgetter("site", "name", "op", "phase")
    smallest, largest = normal_range(parse_format(report.given.policy.dtype))
    return template.render(
        report=report,
        verdict=text.verdict(report),
        summary=[*text.worst_output(report), *text.advice(report)],
        fix=text.fix(report)[:1],
        policy=text.policy_text(report) if report.status == "failed" else "",
        files=_annotated_source(report, rows),
        rows=[row | {"bars": _bars(row), "at_fault": identity(row) in at_fault} for row in rows],
        band=(_across(math.log2(smallest)), _across(math.log2(largest))),
        ticks={exponent: _across(exponent) for exponent in range(-32, 33, 16)},
        curve=_curve(report),
        decades={f"1e{decade}": _down(10.0**decade) for decade in _DECADES},
        tolerance=_down(report.given.rtol),
    )


def _label(row: dict[str, Any]) -> str:
    """Return a row's label. A file's folder is dropped, but slashes in a node's name are kept."""
    if row["site"] == row["name"]:
        return row["name"]
    return f"{row['name']} {os.path.basename(row['site'])}".strip()


def _figure(x: float | None) -> str:
    return "" if x is None or math.isnan(x) else f"{x:.2g}"


def _across(exponent: float) -> float:
    """Return an exponent's position on a range bar, in percent."""
    return round(100 * min(max(exponent - _EXPONENTS.start, 0) / len(_EXPONENTS), 1), 2)


def _down(error: float) -> float:
    """Return an error's height on the chart, in percent from the top."""
    decade = min(max(math.log10(error or 1e-99), _DECADES[0]), _DECADES[-1])
    return round(4 + 92 * (_DECADES[-1] - decade) / (len(_DECADES) - 1), 2)


def _bars(row: dict[str, Any]) -> list[tuple[float, float, bool]]:
    """Return each histogram bar's position and height, and whether it is out of range.

    The largest value always gets a bar, even if the sample missed it.
    """
    counts = {int(exponent): count for exponent, count in row["exponents"].items()}
    if 0 < row["largest"] < math.inf:
        counts.setdefault(math.floor(math.log2(row["largest"])), 0)
    smallest, largest = normal_range(parse_format(row["rounded_to"] or "float32"))
    most = max([1, *counts.values()])
    return [
        (
            min(_across(exponent), 98.8),
            round(15 + 85 * count / most),
            not smallest / 32 <= 2.0**exponent <= largest,
        )
        for exponent, count in counts.items()
    ]


def _curve(report: Outcome) -> list[dict[str, Any]]:
    """Return the error of each value, in order, for the worst batch. A long run keeps its peaks."""
    given = report.given
    if not given.readings:
        return []
    batch = max(given.errors, key=lambda output: output.error).batch
    readings = list(given.readings[batch].values())
    step = math.ceil(len(readings) / _MOST_POINTS) or 1
    runs = (readings[i : i + step] for i in range(0, len(readings), step))
    peaks = [max(run, key=lambda r: r.error) for run in runs]
    return [
        {"x": round(7 + 91 * (i + 0.5) / len(peaks), 2), "y": _down(r.error), "reading": r}
        for i, r in enumerate(peaks)
    ]


def _annotated_source(
    report: Outcome, rows: list[dict[str, Any]]
) -> dict[str, list[dict[str, Any]]]:
    """Return, for each file, the lines that ran ops and the two lines around each."""
    by_site: dict[str, list[dict[str, Any]]] = {}
    for row in rows:
        by_site.setdefault(row["site"], []).append(row)
    places = [reading.event.place for reading in report.given.all_readings()]
    wanted: dict[str, set[int]] = {}
    for place in dict.fromkeys([*(finding.place for finding in report.findings), *places]):
        if place.text:
            around = range(max(place.line - 2, 1), place.line + 3)
            wanted.setdefault(place.file, set()).update(around)

    def annotated(file: str, number: int) -> dict[str, Any]:
        site = f"{file}:{number}"
        ran = by_site.get(site, [])
        return {
            "number": number,
            "text": linecache.getline(file, number).rstrip(),
            "after_gap": number > 1 and number - 1 not in wanted[file],
            "low": any(row["rounded_to"] for row in ran),
            "error": max((row["error"] for row in ran if row["phase"] == "forward"), default=None),
            "findings": [finding for finding in report.findings if finding.site == site],
        }

    return {
        file: [annotated(file, n) for n in sorted(numbers) if linecache.getline(file, n)]
        for file, numbers in wanted.items()
    }
