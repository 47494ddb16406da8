"""The audit's page, as a reader meets it in a browser."""

import re

import numpy as np
import pytest

import amp
from amp.auditor.outcome import PlainFix

MARKUP = '</code></pre></script><img src=x><script>document.title = "taken"</script>'
ROWS, MARKS = "#ranges tbody tr", "#limits g"
PROBLEMS = ("Log.entryAdded", "Runtime.exceptionThrown")


def hostile(x):
    return x @ x  # </code></pre></script><img src=x><script>document.title = "taken"</script>


hostile.__qualname__ = MARKUP


def project(x, w):
    return x @ w


def model(x, w):
    """Its rows are divide, the matmul's operands, its result, multiply, argmax and sqrt."""
    h = project(x / 3, w)
    large = h * 1000
    return large.argmax(), np.sqrt(large)


X, W = np.array([[3e-7, 30]]), np.array([[1.0, 0], [0, 20]])
LARGEST = [10, 20, 200, 200_000, 0, 200_000**0.5]


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")
    reports = {
        "hostile": amp.audit(hostile, np.array([[300.0]])),
        "model": amp.audit(model, X, W),
        "gradient": amp.audit(lambda w, x: project(x, w).sum(), W, X + 1, grad=True),
    }
    for name, report in reports.items():
        report.to_html(folder / f"{name}.html")
    return {name: folder / f"{name}.html" for name in reports}


def shown(tab):
    """Return the numbers of the rows that are displayed, from the top."""
    return tab.each(ROWS, "+x.cells[0].textContent")


def sort_by(tab, name):
    column = tab.each("#ranges th", "x.textContent").index(name)
    tab.click(f"#ranges th:nth-child({column + 1}) button")


def test_the_page_refers_to_no_other_file(pages):
    html = pages["model"].read_text()
    assert not re.search(r"<(link|img|iframe)\b|src=|href=|url\(|@import", html)


def test_it_fetches_nothing_and_source_stays_text(tab, pages):
    tab.open(pages["hostile"])
    requested = [event["request"]["url"] for event in tab.events("Network.requestWillBeSent")]
    assert (requested, tab.events(*PROBLEMS)) == ([pages["hostile"].as_uri()], [])
    assert tab.evaluate("[document.images.length, document.scripts.length]") == [0, 1]
    assert tab.evaluate("document.title") == f"Precision audit of {MARKUP}"
    assert f"    return x @ x  # {MARKUP}" in tab.each(".source code", "x.textContent")
    assert tab.each("mark", "x.textContent") == ["x @ x"]
    assert tab.each(f"{ROWS}.fault", "x.cells[2].textContent") == ["matmul"]  # and not its operand
    assert "source: x @ x" in tab.evaluate("policy.textContent")


def test_it_says_of_the_fix_what_the_text_says(tab, tmp_path):
    report = amp.audit(model, X, W)
    report.plain_fix = PlainFix("Or without amp:", f"if x < 1:\n    pass  # {MARKUP}")
    report.to_html(tmp_path / "page.html")
    tab.open(tmp_path / "page.html")
    fix = str(report)[str(report).index("The fix") :].splitlines()
    assert {x for x in fix if x[:1].strip()} <= set(tab.each("p", "x.textContent"))
    assert tab.each("#code", "x.textContent") == [report.plain_fix.code]


@pytest.mark.parametrize(("metric", "lines"), [("l2", 1), ("cosine", 0)])
def test_the_l2_errors_are_drawn_against_no_other_metrics_tolerance(metric, lines):
    assert amp.audit(project, X, W, metric=metric).to_html().count('class="tolerance"') == lines


def test_no_script_runs_but_its_own(tab, pages, tmp_path):
    changed = tmp_path / "changed.html"
    changed.write_text(pages["model"].read_text() + "<script>document.title = 'taken'</script>")
    tab.open(changed)
    assert tab.evaluate("document.title") == "Precision audit of model"
    assert tab.each("#count", "x.value") == ["6 of 6 rows"]


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_it_shows_the_fault_in_either_scheme(tab, pages, scheme):
    tab.open(pages["model"], scheme=scheme, size=(1200, 2000))
    red, green, blue = pixels = tab.screenshot().T
    assert (np.median(pixels) > 0.5) == (scheme == "light")
    assert (red - green > 0.4).sum() > 500  # the verdict and the fault
    assert (blue - red > 0.4).sum() > 500  # the 16-bit values
    assert tab.each(f"{ROWS}:has(.lost)", "+x.cells[0].textContent") == [2, 3, 4]


def test_without_scripts_it_has_every_row_and_mark_and_no_dead_control(tab, pages):
    tab.open(pages["model"], scripts=False)
    assert shown(tab) == [1, 2, 3, 4, 5, 6]
    assert len(tab.each(MARKS, "0")) == 5  # an argmax has no range
    assert tab.each("input, select, button", "x.tagName") == []


@pytest.mark.parametrize(
    ("words", "rows"),
    [
        ("MatMul", [2, 3]),
        (" operand  project ", [2]),
        ("model sqrt", [6]),
        ("test_page.py", [1, 2, 3, 4, 5, 6]),
        ("matmul sqrt", []),
        ("(.*", []),
    ],
)
def test_the_filter_keeps_the_rows_that_have_every_word(tab, pages, words, rows):
    tab.open(pages["model"])
    tab.click("#words")
    tab.type(words)
    assert shown(tab) == rows
    assert tab.each("#count", "x.value") == [f"{len(rows)} of 6 rows"]
    lit = tab.each(f"{MARKS}:not(.dimmed)", "parseInt(x.textContent)")
    assert lit == [row for row in rows if row != 5]
    tab.press("Escape")
    assert shown(tab) == [1, 2, 3, 4, 5, 6]


def test_the_filters_and_the_sorting_work_together_by_keyboard(tab, pages):
    tab.open(pages["model"])
    tab.press("Tab")
    tab.type("model")
    tab.press("Tab")
    for rows in ([2, 3, 4, 6], [2, 3, 4], [4]):  # 16-bit, out of range, at fault
        tab.press("ArrowDown")
        assert shown(tab) == rows
    tab.press("ArrowUp", *["Tab"] * 5, "Enter")
    assert tab.each("[aria-sort]", "[x.textContent, x.ariaSort]") == [["largest", "descending"]]
    assert shown(tab) == [4, 3, 2]


def test_the_passes_can_be_shown_apart(tab, pages):
    tab.open(pages["gradient"])
    tab.press("Tab", "Tab", "Tab")
    for ops in (
        ["matmul operand", "matmul operand", "matmul", "sum"],
        ["sum gradient", "matmul gradient"],
    ):
        tab.press("ArrowDown")
        assert tab.each(ROWS, "x.cells[2].textContent") == ops


@pytest.mark.parametrize(
    ("column", "first", "second"),
    [
        ("largest", [4, 6, 3, 2, 1, 5], [5, 1, 2, 3, 6, 4]),
        ("headroom", [4, 6, 3, 2, 1, 5], [2, 3, 6, 4, 1, 5]),  # blank cells stay last, in order
        ("op", [5, 1, 3, 2, 4, 6], [6, 4, 2, 3, 1, 5]),
        ("#", [6, 5, 4, 3, 2, 1], [1, 2, 3, 4, 5, 6]),
    ],
)
def test_a_heading_sorts_by_its_column_and_then_in_reverse(tab, pages, column, first, second):
    tab.open(pages["model"])
    for expected in (first, second):
        sort_by(tab, column)
        assert shown(tab) == expected
    assert tab.events(*PROBLEMS) == []


def test_an_infinite_error_sorts_first(tab, pages):
    tab.open(pages["model"])
    sort_by(tab, "own error")
    assert shown(tab)[0] == 4


def test_the_chart_draws_each_largest_value_on_the_scale_of_the_limits(tab, pages):
    tab.open(pages["model"])
    top, normal, subnormal = tab.each("#limits .limit", "x.y1.baseVal.value")

    def exponents(heights):
        return np.interp(heights, [2 * top - normal, subnormal], [46, -24])

    np.testing.assert_allclose(exponents(normal), -14, atol=0.02)
    tops = tab.each("#limits .whisker", "x.y1.baseVal.value")
    np.testing.assert_allclose(exponents(tops), np.log2(np.delete(LARGEST, 4)), atol=0.02)
    bottoms = tab.each("#limits .whisker", "x.y2.baseVal.value")
    np.testing.assert_allclose(exponents(bottoms[:2]), [-24, -24], atol=0.02)
    assert tab.each(f"{MARKS}:has(circle)", "parseInt(x.textContent)") == [4]


def test_a_mark_leads_to_its_row_even_if_the_filter_hid_it(tab, pages):
    tab.open(pages["model"])
    tab.click("#words")
    tab.type("sqrt")
    tab.click(f"{MARKS} circle")
    assert tab.each("tr:focus", "x.cells[2].textContent") == ["multiply"]
    assert len(shown(tab)) == 6


def test_of_a_long_table_only_what_is_on_the_screen_is_laid_out(tab, tmp_path):
    steps = "".join(f"    h = np.tanh(h * {i + 1})\n" for i in range(200))
    exec(f"def long(x):\n    h = x @ x\n{steps}    return h", names := {"np": np})
    amp.audit(names["long"], np.ones((1, 1))).to_html(tmp_path / "long.html")
    tab.open(tmp_path / "long.html", size=(1200, 600))
    sort_by(tab, "where")
    assert shown(tab) == list(range(1, 403))  # line 10 comes after line 9
    tab.screenshot()
    drawn = tab.each(ROWS, "x.cells[0].checkVisibility({contentVisibilityAuto: true})")
    assert 0 < sum(drawn) < 200


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (lambda x: x @ x * 0, {}),
        (lambda x: np.log(x @ x * 0) * 0, {}),
        (lambda x: x @ x * 1e37, {}),
        (lambda x: x @ x * 1e-37, {"dtype": "bfloat16"}),
        (lambda x: x, {}),
    ],
    ids=["zeros", "not finite", "off the chart", "bfloat16", "no op"],
)
def test_extreme_models_give_a_page_with_no_errors(tab, tmp_path, function, options):
    report = amp.audit(function, np.ones((2, 2)), **options)
    report.to_html(tmp_path / "page.html")
    tab.open(tmp_path / "page.html")
    assert tab.each("h1", "x.textContent") == str(report).splitlines()[:1]
    assert tab.events(*PROBLEMS) == []
