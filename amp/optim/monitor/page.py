"""Render a run's curves and findings as one HTML page, which fetches nothing and has no script."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any

import jinja2

from amp.optim.monitor import charts, rounding, text
from amp.optim.monitor.charts import Chart, chart
from amp.optim.monitor.finding import Finding
from amp.optim.monitor.log import Health, Run

_MOST_ROWS = 300


def render(name: str, run: Run, findings: Sequence[Finding]) -> str:
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined
    )
    span = (run.steps[0].step, run.steps[-1].step) if run.steps else (0, 0)
    rows = _rows(run)
    return environment.from_string(Path(__file__).with_suffix(".html").read_text("utf-8")).render(
        name=name,
        verdict=text.verdict(run, findings),
        summary=text.summary(run),
        findings=[(text.heading(x), charts.across(x.step, span), x) for x in findings],
        charts=list(filter(None, _charts(run, span))),
        step_ticks=charts.step_ticks(span),
        skips=sorted({round(charts.across(x.step, span), 1) for x in run.steps if x.skipped}),
        rows=rows[:_MOST_ROWS],
        rows_left_out=max(len(rows) - _MOST_ROWS, 0),
        limits={"underflow": rounding.UNDERFLOW, "lost": rounding.LOST},
    )


def _charts(run: Run, span: tuple[int, int]) -> list[Chart | None]:
    def mean_share(read: Callable[[Health], float | None]) -> list[tuple[int, float | None]]:
        points: list[tuple[int, float | None]] = []
        for sample in run.samples:
            known = [(x.size, y) for x in sample.parameters.values() if (y := read(x)) is not None]
            size = sum(size for size, _ in known)
            points.append(
                (sample.step, 100 * sum(n * y for n, y in known) / size if size else None)
            )
        return points

    losses = run.finite_losses()
    is_wide = bool(losses) and 0 < 100 * min(losses) < max(losses)
    scales = [(x.step, x.scale) for x in run.steps if run.start.scaler != "none"]
    rooms = [
        (sample.step, min((x.headroom for x in sample.parameters.values()), default=None))
        for sample in run.samples
    ]
    underflows, losts = mean_share(lambda x: x.underflow), mean_share(lambda x: x.lost)
    return [
        chart("Loss", [(x.step, x.loss) for x in run.steps], span, base=10 if is_wide else None),
        chart("Gradient norm", [(x.step, x.grad_norm) for x in run.steps], span, base=10),
        chart("Loss scale", scales, span, base=2),
        chart("Least headroom of a gradient, in doublings", rooms, span, covering=[0]),
        chart("Gradient that underflowed, %", underflows, span, covering=[0, 100]),
        chart("Update lost to rounding, %", losts, span, covering=[0, 100]),
    ]


def _rows(run: Run) -> list[dict[str, Any]]:
    """Return each parameter's medians, with those that suffer most first."""
    columns = {key: rounding.typical(run, attrgetter(key)) for key in Health._fields}
    rows = [{"name": x, **{key: columns[key].get(x) for key in columns}} for x in columns["size"]]
    return sorted(rows, key=lambda row: -round(max(row["underflow"], row["lost"] or 0), 2))
