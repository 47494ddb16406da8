import json
import pickle
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from typer.testing import CliRunner

import amp
from amp.cli import app, targets
from tests.numerics import BF16

MODEL = """
import numpy as np

def project(params, x, *, heads=1):
    print("noise")
    h = x @ params["layers"][0]
    return h / np.sqrt(np.mean(h * h, axis=-1, keepdims=True)) * len(range(heads))

def square(x):
    return x @ x

def broken(x):
    return {}["key"]

def large():
    return {"layers": [np.array([[200.0, 1], [150, 1]])]}, np.array([[200.0, 200]])

def by_name():
    return dict(zip(["params", "x"], large()), heads=2)
"""
W, X = np.array([[200, 1], [150, 1]], np.float32), np.array([[200, 200]], np.float32)


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("model.py").write_text(MODEL)
    Path("package").mkdir()
    Path("package/net.py").write_text(MODEL)
    np.savez("large.npz", **{"params.layers.0": W, "x": X, "heads": 2})
    np.savez("small.npz", **{"params.layers.0": W, "x": X / 99})
    save_file({"params.layers.0": W.astype(BF16), "x": X}, "large.safetensors")
    np.save("w.npy", W / 100)
    yield
    targets._from_file.cache_clear()
    for name in ("model", "package", "package.net"):
        sys.modules.pop(name, None)


def run(line):
    return CliRunner().invoke(app, line.split())


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("model.py:project --inputs small.npz", 0),
        ("model.py:square --inputs w.npy --level o2", 0),
        ("model.py:project --inputs large.npz --dtype bf16", 0),
        ("model.py:project --inputs small.npz --rtol 1e-6", 1),
        ("model.py:project --inputs small.npz --headroom 100", 1),
        ("model.py:project --inputs large.npz", 1),
        ("model.py:project --inputs large.safetensors", 1),
        ("model.py:project --inputs model.py:large", 1),
        ("package.net:project --inputs package.net:by_name", 1),
        ("model.py:project --inputs small.npz --inputs large.npz", 1),
    ],
)
def test_the_verdict_comes_first_and_is_the_exit_status(line, status):
    result = run(f"audit {line}")
    assert (result.exit_code, result.stdout[:5]) == (status, ["PASS:", "FAIL:"][status]), (
        result.output
    )


def test_the_written_policy_is_commented_fixes_the_model_and_survives_edits():
    result = run("audit model.py:project --inputs large.npz --write-policy p.yaml --json r.json")
    said = "model.py:6 in project: matmul overflows float16 (largest value 7e+04, limit 65504)"
    assert result.exit_code == 0
    assert f'{said}\n    h = x @ params["layers"][0]\n        {"^" * 23}\n' in result.stdout
    assert f"# {said}" in Path("p.yaml").read_text()
    assert json.loads(Path("r.json").read_text())["passed"] is False
    assert run("audit model.py:project --inputs large.npz --policy p.yaml").exit_code == 0

    Path("edited.py").write_text(
        "\n\nimport math\n" + MODEL.replace("    h = x", "    # Project.\n    h = x")
    )
    fixed = amp.autocast(policy="p.yaml")(runpy.run_path("edited.py")["project"])
    np.testing.assert_allclose(fixed({"layers": [W]}, X), [[1.4142, 0.0081]], atol=1e-4)
    assert "matched no op" in run("audit model.py:square --inputs w.npy --policy p.yaml").stdout


def test_no_policy_is_written_when_none_passes():
    np.save("huge.npy", W * 1000)
    result = run("audit model.py:square --inputs huge.npy --level O2 --write-policy p.yaml")
    assert (result.exit_code, Path("p.yaml").exists()) == (1, False)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("model.py --inputs w.npy", "expected FILE.py:FUNCTION"),
        ("absent.py:f --inputs w.npy", "absent.py: No such file"),
        ("absent.module:f --inputs w.npy", "No module named 'absent'"),
        ("model.py:sqare --inputs w.npy", "did you mean 'square'"),
        ("typo.py:f --inputs w.npy", "typo.py:1: SyntaxError"),
        ("exits.py:f --inputs w.npy", "exits.py:1 in <module>: SystemExit"),
        ("model.py:broken --inputs w.npy", "model.py:13 in broken: KeyError: 'key'"),
        ("model.py:square --inputs absent.npz", "absent.npz: No such file"),
        ("model.py:square --inputs batch.csv", "inputs are a .npz"),
        ("model.py:square --inputs large.npz", "unknown argument"),
        ("model.py:project --inputs w.npy", "missing a required argument: 'x'"),
        ("model.py:square --inputs model.py:square", "must take no arguments"),
        ("model.py:square --inputs row.npy", "model.py:10 in square: ValueError: matmul"),
        ("model.py:project --inputs cut.npz", "cut.npz is not a readable .npz file"),
        ("model.py:square --inputs cut.npy", "cut.npy is not a readable .npy file"),
        ("model.py:project --inputs cut.safetensors", "not a readable .safetensors file"),
        ("model.py:square --inputs objects.npy", "pickled objects, which are never loaded"),
        ("model.py:square --inputs pickled.npz", "pickled objects, which are never loaded"),
        ("model.py:square --inputs void.npy", "For bfloat16, use .safetensors"),
        ("model.py:square --inputs w.npy --policy deep.yaml", "nested more than 8"),
        ("model.py:square --inputs w.npy --policy long.yaml", "larger than"),
        ("model.py:square --inputs w.npy --dtype fp61", "unknown dtype"),
        ("model.py:square --inputs w.npy --grad", "needs a real scalar"),
        ("model.py:square --inputs w.npy --json absent/r.json", "folder that exists"),
        ("model.py:square --inputs w.npy --policy deep.yaml --json deep.yaml", "something else"),
        ("model.py:square --inputs w.npy --html model.py", "for something else"),
    ],
)
def test_bad_input_gives_one_message_and_status_2(line, message):
    texts = {"typo.py": "def f(:", "exits.py": "raise SystemExit(3)"}
    for name, text in (
        texts | {"deep.yaml": "deny: " + "[" * 99, "long.yaml": "#" * 2**21}
    ).items():
        Path(name).write_text(text)
    for name in ("large.npz", "w.npy", "large.safetensors"):
        Path("cut").with_suffix(Path(name).suffix).write_bytes(Path(name).read_bytes()[:-10])
    np.save("row.npy", X)
    np.save("objects.npy", np.array([{}]))
    np.save("void.npy", np.zeros(2, "V2"))
    Path("pickled.npz").write_bytes(pickle.dumps(W))

    result = run(f"audit {line}")
    assert (result.exit_code, result.stdout) == (2, "")
    assert result.stderr.startswith("amp: ")
    assert message in result.stderr
    assert len(result.stderr.splitlines()) <= 2


@pytest.mark.parametrize(
    ("variables", "coloured"),
    [({}, False), ({"FORCE_COLOR": "1"}, True), ({"FORCE_COLOR": "1", "NO_COLOR": "1"}, False)],
)
def test_colour_is_for_terminals_that_want_it(variables, coloured, monkeypatch):
    for name in ("FORCE_COLOR", "NO_COLOR"):
        monkeypatch.delenv(name, raising=False)
    for name, value in {"TERM": "xterm", **variables}.items():
        monkeypatch.setenv(name, value)
    command = [
        Path(sys.executable).with_name("amp"),
        "audit",
        "model.py:square",
        "--inputs",
        "w.npy",
    ]
    assert (b"\x1b[" in subprocess.check_output(command)) == coloured


def test_lists_says_where_an_op_is_and_why():
    assert run("lists np.exp --dtype fp16").stdout == (
        "exp in float16: deny (float32). Reason: outgrows the range.\n"
    )
    assert "bfloat16 allow: 16 bits" in run("lists").stdout
    result = run("lists sofmax")
    assert (result.exit_code, "did you mean 'softmax'" in result.stderr) == (2, True)


def test_doctor_and_version(tmp_path, monkeypatch):
    assert run("--version").stdout == f"amp {amp.__version__}\n"
    assert "backend    cpu, compiled" in run("doctor").stdout
    monkeypatch.setenv("CXX", str(tmp_path / "absent"))
    said = subprocess.check_output([Path(sys.executable).with_name("amp"), "doctor"], text=True)
    assert "backend    reference" in said
    assert "cannot run the compiler" in said
