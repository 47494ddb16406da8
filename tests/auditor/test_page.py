import os
import re
import shutil
import subprocess
from html.parser import HTMLParser

import matplotlib.image
import numpy as np
import pytest

import amp

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
MARKUP = '</code></pre><img src=x><script>document.title = "taken"</script>'


def hostile(x):
    return np.sqrt(x @ x)  # </code></pre><img src=x><script>document.title = "taken"</script>


hostile.__qualname__ = MARKUP


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text.append(data)


@pytest.fixture(scope="module")
def report():
    return amp.audit(hostile, np.array([[300.0]]))


def browse(page, *options):
    quiet = ["disable-gpu", "disable-quic", "no-first-run", "disable-background-networking"]
    quiet += [
        "disable-component-update",
        "disable-sync",
        f"user-data-dir={page.parent / 'profile'}",
    ]
    quiet += ["no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [CHROMIUM, "--headless", *(f"--{flag}" for flag in quiet), *options, page.as_uri()]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout


def test_the_page_fetches_nothing(report):
    assert not re.search(r"<(link|script|img|iframe)\b|href=|url\(|@import", report.to_html())


@pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not installed")
def test_in_a_browser_it_shows_the_fault_and_source_stays_text(report, tmp_path):
    report.to_html(tmp_path / "page.html")
    page = Page(browse(tmp_path / "page.html", "--dump-dom"))
    tags = [tag for tag, _ in page.tags]
    assert not {"img", "script"}.intersection(tags)
    assert {"mark", "circle", "rect"} <= set(tags)
    assert f"Precision audit of {MARKUP}" in page.text
    assert f"    return np.sqrt(x @ x)  # {MARKUP}" in page.text
    assert any("source: x @ x" in text for text in page.text)
    assert ("rect", "bar lost") in [(tag, attributes.get("class")) for tag, attributes in page.tags]

    browse(
        tmp_path / "page.html", "--window-size=1200,1400", f"--screenshot={tmp_path / 'shot.png'}"
    )
    red, green, blue = matplotlib.image.imread(tmp_path / "shot.png")[..., :3].T
    assert ((red > 0.7) & (green < 0.3)).sum() > 500  # the verdict and the fault
    assert ((blue > 0.7) & (red < 0.3)).sum() > 50  # the 16-bit values
