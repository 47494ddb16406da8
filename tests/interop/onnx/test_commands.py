import json
import os
import signal
import subprocess
import sys

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

from amp.cli import app
from amp.interop.onnx import conversion, run

GRAPH = """g (float[N,2] "x.1", int64[N] n) => (float[N,2] y) {
    ["/layer/<b>"] h = MatMul("x.1", w) y = LpNormalization(h) }"""
INPUTS = {"x.1": np.full((1, 2), 200, np.float32), "n": np.array([1])}


@pytest.fixture(autouse=True)
def files(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model(GRAPH, w=np.array([[200, 1], [150, 1]], np.float32), external=True)
    np.savez("in.npz", **INPUTS)


def amp(line, status=0):
    result = CliRunner().invoke(app, line.split())
    assert result.exit_code == status, result.output
    return result.output


def refused(line):
    """The one message of a command that must change no file."""
    before = {path: os.lstat(path)[6:9:2] for path in os.listdir()}
    output = amp(line, 2)
    assert output.startswith("amp: ")
    assert ".py:" not in output
    assert {path: os.lstat(path)[6:9:2] for path in os.listdir()} == before
    return output


def test_an_audits_policy_converts_the_model(tmp_path):
    assert "/layer/<b>: MatMul overflows float16" in amp("audit model.onnx --inputs in.npz", 1)
    amp("audit model.onnx --inputs in.npz --write-policy p.yaml --json r.json --html r.html")
    assert json.loads((tmp_path / "r.json").read_text())["findings"][0]["site"] == "/layer/<b>"
    assert "/layer/&lt;b&gt;" in (tmp_path / "r.html").read_text()
    assert "NOT VERIFIED" in amp("convert model.onnx out.onnx --policy p.yaml")
    assert np.allclose(run("out.onnx", INPUTS)["y"], [[0.99998, 0.005714]], rtol=1e-3)


def test_convert_exits_1_and_writes_nothing_if_the_tolerance_is_out_of_reach():
    assert "Verified" in amp("convert model.onnx kept.onnx --inputs in.npz --rtol 1e-6")
    line = "convert model.onnx out.onnx --inputs in.npz --rtol 1e-6 --no-keep-io-types"
    assert "Did not write out.onnx" in amp(line, 1)
    assert not os.path.exists("out.onnx")


def test_shapes_size_the_made_up_inputs():
    assert "SYNTHETIC ('x.1=7,2', 'n=7')" in amp("audit model.onnx --shape x.1=7,2")


def test_other_widths_and_other_kinds_of_inputs_are_taken(tmp_path):
    np.savez("wide.npz", **{"x.1": np.ones((1, 2)), "n": np.ones(1, np.int32)})
    np.savez("ordered.npz", *INPUTS.values())
    (tmp_path / "make.py").write_text("def batch(): return {'x.1': [[1.0, 2]], 'n': [0]}")
    line = "convert model.onnx out.onnx --inputs wide.npz --inputs make.py:batch"
    assert "1 of 1" in amp(line)
    assert "0 of 1" in amp(f"{line} --inputs ordered.npz")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"n": None}, "bad.npz: the input 'n' is missing"),
        ({"x1": np.ones(1)}, "unknown input 'x1'; did you mean 'x.1'?"),
        ({"n": np.ones(1)}, "takes n (int64[N]), not float64[1]"),
        ({"n": np.array(["1"])}, "takes n (int64[N]), not <U1[1]"),
        ({"x.1": np.ones((1, 3))}, "takes x.1 (float32[N,2]), not float64[1, 3]"),
        ({"x.1": np.full((1, 2), 1e300)}, "1e+300 does not fit"),
        ({"n": np.array([2**63], np.uint64)}, "does not fit"),
    ],
)
def test_bad_inputs_are_named(change, message):
    np.savez("bad.npz", **{k: x for k, x in (INPUTS | change).items() if x is not None})
    assert message in refused("audit model.onnx --inputs bad.npz")
    assert message in refused("convert model.onnx out.onnx --inputs bad.npz")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("convert absent.onnx out.onnx", "absent.onnx: No such file"),
        ("convert in.npz out.onnx", "not an ONNX model"),
        ("convert model.onnx model.onnx", "part of the source"),
        ("convert model.onnx model.onnx.weights", "part of the source"),
        ("convert model.onnx in.npz --inputs in.npz", "uses that file"),
        ("convert model.onnx absent/out.onnx", "folder that exists"),
        ("convert model.onnx out.onnx --dtype float8", "unknown dtype"),
        ("convert model.onnx out.onnx --dtype float32", "float16 or bfloat16"),
        ("convert model.onnx out.onnx --rtol 0.1", "only on inputs"),
        ("convert model.onnx out.onnx --inputs in.npz --headroom 0", "at least 1"),
        ("audit model.onnx --json model.onnx.weights", "part of the source"),
        ("audit model.onnx --grad", "no --grad"),
        ("audit model.onnx --shape x.1", "NAME=SIZE"),
        ("audit model.onnx --shape x.1=-1,2", "NAME=SIZE"),
        ("audit model.onnx --shape x=1,2", "unknown input 'x'"),
        ("audit model.onnx --shape x.1=2", "not float32[2]"),
        ("audit model.onnx --shape n=1 --inputs in.npz", "not both"),
    ],
)
def test_bad_arguments_are_named(line, message):
    assert message in refused(line)


def test_a_policy_for_another_model_is_refused(tmp_path):
    (tmp_path / "p.yaml").write_text("sites:\n  - node: other")
    assert "(node: other) matches no node" in refused("convert model.onnx o.onnx --policy p.yaml")


def test_every_truncation_of_the_file_is_refused(model, tmp_path):
    proto = onnx.load(model(GRAPH, w=np.eye(2, dtype=np.float32), name="whole.onnx"))
    del proto.opset_import[1:]
    whole = proto.SerializeToString()
    for length in range(0, len(whole), 3):
        (tmp_path / "cut.onnx").write_bytes(whole[:length])
        assert "truncated" in refused("convert cut.onnx out.onnx")


def test_missing_and_short_external_data_is_named(tmp_path):
    os.truncate("model.onnx.weights", 9)
    assert "'model.onnx.weights', is truncated" in refused("convert model.onnx out.onnx")
    os.remove("model.onnx.weights")
    assert "'model.onnx.weights', is missing" in refused("audit model.onnx")


@pytest.mark.parametrize("way", ["parent", "absolute", "link"])
def test_external_data_may_not_leave_the_models_folder(way, tmp_path):
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/link").symlink_to(data := tmp_path / "model.onnx.weights")
    proto = onnx.load("model.onnx", load_external_data=False)
    location = {"parent": f"../{data.name}", "absolute": str(data), "link": "link"}[way]
    proto.graph.initializer[0].external_data[0].value = location
    (tmp_path / "inner/model.onnx").write_bytes(proto.SerializeToString())
    assert "outside the model's folder" in refused("convert inner/model.onnx out.onnx")


def test_a_download_cache_may_link_the_model_and_its_data_to_one_folder(tmp_path):
    (tmp_path / "snapshot").mkdir()
    for name in ("model.onnx", "model.onnx.weights"):
        (tmp_path / "snapshot" / name).symlink_to(tmp_path / name)
    assert "Verified" in amp("convert snapshot/model.onnx out.onnx --inputs in.npz")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Add(x, nowhere)", "'nowhere' is used, but nothing gives it"),
        ("h = Cast<to = 10>(x) [sum] y = Add(x, h)", "the node sum mixes float and float16"),
        ("h = Add(x, y) y = Neg(h)", "cycle"),
        ("[mine] y = local.Unknown(x)", "cannot run the node mine (Unknown)"),
    ],
)
def test_an_unsound_graph_is_named(body, message, model):
    model(f"g (float[1] x) => (float[1] y) {{ {body} }}", name="bad.onnx")
    assert message in refused("audit bad.onnx")


def test_an_unknown_op_converts_without_inputs_and_stays_float32(model):
    text = "g (float[1,1] x) => (float[1,1] y) { h = MatMul(x, x) y = local.Unknown(h) }"
    model(text, name="custom.onnx")
    assert "1 of 1" in amp("convert custom.onnx out.onnx")
    *_, widen, unknown = onnx.load("out.onnx").graph.node
    assert (unknown.input, widen.attribute[0].i) == (widen.output, onnx.TensorProto.FLOAT)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_leaves_what_was_there(stop, monkeypatch, tmp_path):
    amp("convert model.onnx out.onnx")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    monkeypatch.setattr(conversion, "_error_of", lambda *_: signal.raise_signal(stop))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job has none
    try:
        amp("convert model.onnx out.onnx --inputs in.npz", 130)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_missing_extra_says_what_to_install():
    code = "import sys; sys.modules['onnx_ir'] = None; from amp.cli import main; main()"
    command = [sys.executable, "-c", code, "convert", "model.onnx", "out.onnx"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert 'pip install ".[onnx]"' in result.stderr
