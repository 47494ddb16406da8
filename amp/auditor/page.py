"""Render an audit as one HTML page, which fetches nothing and can be read without its script."""

import base64
import hashlib
import linecache
import math
import operator
import os
from pathlib import Path
from typing import Any

import jinja2

from amp.auditor import matmul_text, text
from amp.auditor.document import op_rows
from amp.auditor.matmul_plan import MatmulPlan
from amp.auditor.metrics import L2
from amp.auditor.outcome import Outcome
from amp.auditor.page_ranges import HISTOGRAM, Chart, Row, histogram
from amp.auditor.verdict import Criterion
from amp.base.formats import normal_range, parse_format

_DECADES = range(-6, 2)
_MOST_POINTS = 900


def render(report: Outcome) -> str:
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {"figure": _figure, "histogram": histogram, "label": _label}
    environment.filters |= {"product_label": matmul_text.label}
    template, script = (Path(__file__).with_suffix(x).read_text("utf-8") for x in (".html", ".js"))
    rows, dtype = op_rows(report.given), parse_format(report.given.policy.dtype)
    return environment.from_string(template).render(
        report=report,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        verdict=text.verdict(report),
        is_clean=report.passed and not text.changed_answers(report.given),
        summary=[*text.worst_output(report), *text.advice(report)],
        # The indented lines list the entries, which the page shows in the policy instead.
        fix=[line for line in text.fix(report) if not line.startswith(" ")],
        policy=text.policy_text(report) if report.status == "failed" else "",
        files=_annotated_source(report, rows),
        rows=_with_classes(rows, report),
        chart=Chart(dtype),
        axis=HISTOGRAM,
        band=[HISTOGRAM.at(math.log2(limit)) for limit in normal_range(dtype)],
        curve=_curve(report),
        filters=matmul_text.FILTERS,
        bits=report.plan and _bits_chart(report.plan, report.given.criterion),
        decades={f"1e{decade}": _down(10.0**decade) for decade in _DECADES},
        tolerance=_down(report.given.rtol) if report.given.criterion.metric is L2 else None,
    )


def _with_classes(rows: list[Row], report: Outcome) -> list[Row]:
    """Give each row the CSS classes that colour it and its mark, and that the filter selects by.

    A finding may fit several rows, such as an op's operands and its result. If some of those
    overflow, the others are not at fault.
    """
    identity = operator.itemgetter("site", "name", "op", "phase")
    found = {(f.site, f.name, f.op, f.phase) for f in report.findings}
    overflowing = {identity(row) for row in rows if row["overflow"]}

    def classes(row: Row) -> str:
        is_cleared = identity(row) in overflowing and not row["overflow"]
        holds = {
            row["phase"]: True,
            "low": row["rounded_to"],
            "overflows": row["overflow"],
            "outside": row["overflow"] or row["underflow"],
            "fault": identity(row) in found and not is_cleared,
        }
        return " ".join(name for name, is_so in holds.items() if is_so)

    return [row | {"classes": classes(row)} for row in rows]


def _label(row: Row) -> str:
    """Return a row's label. A file's folder is dropped, but slashes in a node's name are kept."""
    if row["site"] == row["name"]:
        return row["name"]
    return f"{row['name']} {os.path.basename(row['site'])}".strip()


def _figure(x: float | None) -> str:
    return "" if x is None or math.isnan(x) else f"{x:.2g}"


def _down(error: float) -> float:
    """Return an error's height on the chart, in percent from the top."""
    decade = min(max(math.log10(error or 1e-99), _DECADES[0]), _DECADES[-1])
    return round(4 + 92 * (_DECADES[-1] - decade) / (len(_DECADES) - 1), 2)


def _bits_chart(plan: MatmulPlan, criterion: Criterion) -> dict[str, Any]:
    """Lay out each product's error under each recipe on a log scale, in percent of the chart."""
    errors = [x for product in plan.products for x in product.errors.values() if 0 < x < math.inf]
    top = math.ceil(math.log10(max([*errors, criterion.rtol])))
    bottom = max(min(math.floor(math.log10(min(errors, default=1))), top - 1), top - 8)

    def down(error: float) -> float:
        decade = min(max(math.log10(error or 1e-99), bottom), top)
        return round(4 + 86 * (top - decade) / (top - bottom), 2)

    step = 94 / len(plan.recipes)
    columns = {name: round(6 + step * (i + 0.5), 2) for i, name in enumerate(plan.recipes)}
    return {
        "ticks": {f"1e{decade}": down(10.0**decade) for decade in range(bottom, top + 1)},
        "tolerance": down(criterion.rtol) if criterion.metric.name == plan.metric else None,
        "columns": columns,
        "lines": {
            product: {name: (x, down(product.errors[name])) for name, x in columns.items()}
            for product in plan.products
        },
    }


def _curve(report: Outcome) -> list[dict[str, Any]]:
    """Return the error of each value, in order, for the worst batch. A long run keeps its peaks."""
    given = report.given
    if not given.readings:
        return []
    readings = list(given.readings[given.worst.batch].values())
    step = math.ceil(len(readings) / _MOST_POINTS) or 1
    runs = (readings[i : i + step] for i in range(0, len(readings), step))
    peaks = [max(run, key=lambda r: r.error) for run in runs]
    return [
        {"x": round(7 + 91 * (i + 0.5) / len(peaks), 2), "y": _down(r.error), "reading": r}
        for i, r in enumerate(peaks)
    ]


def _annotated_source(report: Outcome, rows: list[Row]) -> dict[str, list[dict[str, Any]]]:
    """Return, for each file, the lines that ran ops and the two lines around each."""
    by_site: dict[str, list[Row]] = {}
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
