import importlib
import re
import runpy
from pathlib import Path

import pytest

import amp

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", list(filter(snippets, PAGES)), ids=lambda page: page.name)
def test_a_pages_python_runs_from_top_to_bottom(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "model.py"
    script.write_text("\n".join(snippets(page)))
    scope = {"__name__": "model"}
    exec(compile(script.read_text(), script, "exec"), scope)
    assert scope["amp"] is amp


def test_the_api_page_has_every_public_name():
    text = (ROOT / "docs/api.md").read_text()
    modules = ["", ".optim", ".ops", ".distributed", ".interop.onnx", ".interop.torch"]
    modules += [".interop.lightning", ".interop.transformers"]
    names = [name for m in modules for name in importlib.import_module(f"amp{m}").__all__]
    assert [name for name in names if not re.search(rf"`(\w+\.)*{name}\b", text)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)[^)]*\)", re.sub(r"`[^`]*`", "", page.read_text()))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_ops_page_is_current():
    generate = runpy.run_path(str(ROOT / "docs/generate_ops.py"))["page"]
    assert (ROOT / "docs/ops.md").read_text() == generate(), "run python docs/generate_ops.py"
