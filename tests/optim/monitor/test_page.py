"""The page of `amp report`, as a reader meets it in a browser."""

import math

import numpy as np
import pytest
from typer.testing import CliRunner

import amp
from amp.cli import app
from amp.optim.monitor import log
from tests.numerics import DATA

MARKUP = '</td></pre></title><img src=x><script>document.title = "taken"</script>'
PROBLEMS = ("Log.entryAdded", "Runtime.exceptionThrown")
SAMPLE = DATA / "log_v1.jsonl"


def page_of(path, folder):
    page = folder / "page.html"
    assert CliRunner().invoke(app, ["report", str(path), "--html", str(page)]).exit_code == 0
    return page


def boxes(tab, selector):
    return tab.each(selector, "x.getBoundingClientRect().toJSON()")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_it_says_what_went_wrong_and_draws_the_curves(tab, scheme, tmp_path):
    tab.open(page_of(SAMPLE, tmp_path), scripts=False, scheme=scheme)
    headings = tab.each(".finding h2", "x.textContent")
    assert headings == ["A bad batch, from step 6", "Forward overflow, from step 20"]
    assert "(hidden * gain) @" in tab.each(".finding pre", "x.textContent")[1]
    assert tab.each("figcaption", "x.textContent")[:3] == ["Loss", "Gradient norm", "Loss scale"]
    assert sorted(tab.each("tbody tr", "x.cells[0].textContent")) == ["bias", "first", "second"]
    screen, box = tab.screenshot(), boxes(tab, "figure > svg")[0]
    chart = screen[int(box["top"]) : int(box["bottom"]), int(box["left"]) : int(box["right"])]
    columns = (chart[..., 2] - chart[..., 0] > 0.3).any(0)  # those that hold some of the blue line
    # The log has the steps 0 to 29, and its loss is finite up to step 19.
    assert np.flatnonzero(columns)[-1] / len(columns) == pytest.approx(19 / 29, abs=0.01)


def test_a_curve_lies_where_its_axis_says(tab, tmp_path):
    tab.open(page_of(SAMPLE, tmp_path))
    losses = [x.loss for x in log.read(SAMPLE).steps if math.isfinite(x.loss)]
    labels = list(map(float, tab.each("figure:first-child .value", "x.textContent")))
    heights = [box["top"] for box in boxes(tab, "figure:first-child .grid")]
    to_height, (curve,) = (
        np.polynomial.Polynomial.fit(labels, heights, 1),
        boxes(tab, "figure:first-child path"),
    )
    expected = to_height(max(losses)), to_height(min(losses))
    assert (curve["top"], curve["bottom"]) == pytest.approx(expected, abs=2)


def test_names_stay_text_and_nothing_is_fetched(tab, tmp_path):
    monitor = amp.Monitor(tmp_path / "run.jsonl")
    params = {MARKUP: np.ones((2, 2))}
    amp.MixedPrecision(amp.optim.SGD(1e-12), params, monitor=monitor).step(params, scaled=False)
    tab.open(page_of(monitor.path, tmp_path))
    assert tab.each("tbody td:first-child", "x.textContent") == [MARKUP]
    assert MARKUP in tab.each(".finding p", "x.textContent")[0]
    assert (tab.evaluate("document.title"), tab.events(*PROBLEMS)) == (
        "Training report of run.jsonl",
        [],
    )
    assert len(tab.events("Network.requestWillBeSent")) == 1


def test_a_long_run_keeps_its_one_spike_and_fits_a_phone(tab, tmp_path):
    steps = [log.Step(i, 9.0 if i == 31_111 else 1.0, 1.0, False, 1.0, []) for i in range(50_000)]
    start = log.Start(0, "numpy", "bfloat16", "master", "none", 1.0)
    (tmp_path / "long").write_bytes(b"".join(map(log.encode, [start, *steps])))
    tab.open(page := page_of(tmp_path / "long", tmp_path), size=(380, 800))
    assert page.stat().st_size < 50_000
    assert boxes(tab, "path")[0]["height"] == pytest.approx(160, abs=3)
    assert tab.evaluate("document.documentElement.scrollWidth") <= 380
