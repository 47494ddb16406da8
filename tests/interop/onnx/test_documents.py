"""What a script relies on: the JSON of a conversion, standard output, and --strict."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from amp import Policy
from amp.cli import app
from amp.interop.onnx import ConversionError, convert

SAMPLE = Path(__file__).with_name("conversion_v1.json")
BRANCHES = """g (float[N,2] x, bool c) => (float[N,2] y) {
    [first] a = MatMul(x, w) n = LpNormalization(a)
    y = If(c) <then_branch = p () => (float[N,2] t) { t = Neg(n) },
               else_branch = q () => (float[N,2] u) { [later] u = MatMul(n, w) }> }"""
X = np.full((1, 2), 200, np.float32)
BOTH = "--inputs yes.npz --inputs no.npz"


@pytest.fixture(autouse=True)
def files(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model(BRANCHES, w=np.array([[200, 1], [150, 1]], np.float32), external=True)
    np.savez("yes.npz", x=X, c=True)
    np.savez("no.npz", x=X, c=False)
    np.savez("empty.npz", x=X[:0], c=False)


def amp(line, status=0):
    result = CliRunner().invoke(app, line.split())
    assert result.exit_code == status, result.output
    return result


def test_the_json_keeps_every_key_of_version_1():
    amp("convert model.onnx out.onnx --inputs yes.npz --json r.json")
    written, sample = (json.loads(x.read_text()) for x in (Path("r.json"), SAMPLE))
    for new, old in [(written, sample), (written["file"], sample["file"])]:
        assert {key: type(new[key]) for key in old} == {key: type(x) for key, x in old.items()}
    assert (written["version"], written["status"]) == (1, "unverified")
    assert ["'later'" in gap for gap in written["unverified"]] == [True]
    assert written["audit"]["findings"][0]["site"] == "first"
    file = written["file"]
    assert (file["sites"], file["low_products"], file["products"]) == ([{"node": "first"}], 1, 2)
    assert file["size"] == os.path.getsize("out.onnx") + os.path.getsize("out.onnx.data")


@pytest.mark.parametrize(
    ("options", "exit_code", "status"),
    [
        (f"{BOTH} --strict", 0, "verified"),
        ("", 0, "unverified"),
        ("--strict", 1, "refused"),
        ("--inputs yes.npz --strict", 1, "refused"),
        (f"{BOTH} --rtol 1e-7 --no-keep-io-types", 1, "refused"),
    ],
)
def test_standard_output_holds_only_the_json_of_a_conversion(options, exit_code, status):
    result = amp(f"convert model.onnx out.onnx --json - {options}", exit_code)
    document = json.loads(result.stdout)
    assert (document["status"], document["text"] + "\n") == (status, result.stderr)
    assert os.path.exists("out.onnx") == (document["file"] is not None) == (exit_code == 0)
    assert not os.path.exists("-")


def test_standard_output_holds_only_the_document_of_an_audit():
    line = f"audit model.onnx {BOTH}"
    result = amp(f"{line} --json - --write-policy p.yaml")
    assert json.loads(result.stdout)["status"] == "failed"
    assert result.stderr.startswith("FAIL")
    assert amp(f"{line} --html -", 1).stdout.lower().startswith("<!doctype html>")
    assert amp(f"{line} --write-policy -").stdout == Path("p.yaml").read_text()
    assert Policy.load("p.yaml").sites[0].node == "first"


def test_a_file_may_be_named_with_a_dash():
    assert amp("convert model.onnx out.onnx --json ./-").stdout.startswith("Wrote")
    assert json.loads(Path("-").read_text())["audit"] is None


@pytest.mark.parametrize(
    ("inputs", "status"),
    [(BOTH, 0), ("--inputs yes.npz", 1), ("--inputs empty.npz", 1), ("", 1)],
)
def test_a_strict_audit_fails_on_what_it_did_not_verify(inputs, status):
    line = f"audit model.onnx {inputs} --write-policy p.yaml"
    amp(line)
    assert ("--strict allows" in amp(f"{line} --strict", status).stdout) == bool(status)


def test_a_strict_conversion_leaves_what_was_there(out):
    out.write_text("before")
    with pytest.raises(ConversionError, match="'later'") as caught:
        convert("model.onnx", out, {"x": X, "c": True}, strict=True)
    assert (len(caught.value.unverified), out.read_text()) == (1, "before")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("audit model.onnx --json - --html -", "give `-` once"),
        ("audit model.py:f --strict", "for ONNX models"),
        ("convert model.onnx -", "name a file"),
        ("convert model.onnx out.onnx --json out.onnx", "uses that file"),
        ("convert model.onnx out.onnx --json out.onnx.data", "uses that file"),
        ("convert model.onnx out.onnx --json model.onnx.weights", "part of the source"),
        ("convert model.onnx out.onnx --json absent/r.json", "folder that exists"),
    ],
)
def test_a_bad_destination_is_refused_before_anything_is_written(line, message):
    before, result = sorted(os.listdir()), amp(line, 2)
    assert (message in result.stderr, result.stdout, sorted(os.listdir())) == (True, "", before)
