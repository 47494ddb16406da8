"""The verdict, the search and the check of the written file all use the chosen metric."""

import json

import numpy as np
import pytest
from typer.testing import CliRunner

import amp
from amp.cli import app
from amp.interop.onnx import ConversionError, audit, convert, run

RNG = np.random.default_rng(0)
W, X = RNG.standard_normal((16, 50), np.float32) / 8, {"x": RNG.standard_normal((64, 16), "f")}


@pytest.fixture
def head(model):
    """Its logits lie near -1000, where float16 has steps of 0.5. Relative L2 does not see that."""
    text = "g (float[N,16] x) => (float[N,50] logits) { [head] logits = Gemm(x, w, b) }"
    return model(text, w=W, b=np.full(50, -1000, np.float32))


def changed(path):
    return np.mean(run(path, X)["logits"].argmax(-1) != (X["x"] @ W).argmax(-1))


def test_an_audit_measures_by_the_metric(head, out):
    convert(head, out)
    report = audit(head, X, metric="top1")
    assert (report.passed, report.error) == (False, changed(out))
    assert audit(head, X).passed


@pytest.mark.parametrize("metric", ["top1", "kl", lambda a, b: np.abs(a - b).max()])
def test_a_conversion_keeps_what_the_metric_needs(metric, head, out):
    assert convert(head, out, X).low_products == 1
    assert changed(out) > 0.1
    assert convert(head, out, X, metric=metric).low_products == 0
    assert changed(out) == 0


def test_the_written_file_is_measured_by_the_metric(head, out, monkeypatch):
    result = convert(head, out, X, metric="top1", rtol=0.9)
    assert result.error == changed(out)
    assert f"top1 error {result.error:.2g}, tolerance 0.9" in str(result)

    def without_sites(planner, policy):
        return planner.plan(amp.Policy(framework="onnx"))

    monkeypatch.setattr("amp.interop.onnx.planner.Planner.plan_to_write", without_sites)
    with pytest.raises(ConversionError, match="unlike its plan"):
        convert(head, out, X, metric="top1")


@pytest.mark.parametrize(("metric", "name"), [("kl", "kl"), ("mine.py:gap", "gap")])
def test_the_command_takes_a_metric(metric, name, head, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("in.npz", **X)
    (tmp_path / "mine.py").write_text("def gap(a, b): return abs(a - b).max()")
    line = f"convert model.onnx out.onnx --inputs in.npz --metric {metric} --json -"
    document = json.loads(CliRunner().invoke(app, line.split()).stdout)
    assert (document["audit"]["metric"], document["file"]["sites"]) == (name, [{"node": "head"}])


def test_a_metric_needs_inputs_and_a_known_name(head, out):
    with pytest.raises(ValueError, match="only on inputs"):
        convert(head, out, metric="kl")
    with pytest.raises(ValueError, match="unknown metric"):
        convert(head, out, X, metric="top2")
