import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_importing_loads_no_extra_and_compiles_nothing():
    loaded = run(sys.executable, "-c", "import sys, amp; print(*sys.modules)").split()
    unwanted = {
        "amp.backends.cpu",
        "amp.auditor",
        "cupy",
        "jinja2",
        "matplotlib",
        "onnx",
        "rich",
        "scipy",
        "torch",
        "yaml",
    }
    assert "amp.ops" in loaded
    assert not unwanted.intersection(loaded)


def wheel(folder):
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT)  # by way of the sdist
    return next(folder.glob("*.whl")).as_uri()


def git_url(_):
    return f"git+{ROOT.as_uri()}".replace("://", "://localhost")  # older pips need a host


@pytest.mark.parametrize("source", [wheel, pytest.param(git_url, marks=pytest.mark.slow)])
def test_installed_outside_the_checkout_it_runs_the_example(source, tmp_path):
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    # Most of an ordinary installation's time goes on bytecode for modules that are never imported.
    pip = sys.executable, "-m", "pip", "--python", python
    run(*pip, "install", "--no-compile", f"ampkit[examples] @ {source(tmp_path)}")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    options = {"cwd": tmp_path, "env": {**os.environ, "AMP_BACKEND": "cpu", "PYTHONPATH": ""}}
    assert run(python, "-c", "import amp; print(amp.__file__)", **options).startswith(str(tmp_path))
    train = ["examples/train_gpt.py", "--steps", "2", "--log", "run.jsonl"]
    assert "validation loss" in run(python, *train, **options)
    report = ["report", "run.jsonl", "--html", "run.html"]
    assert run(tmp_path / "venv/bin/amp", *report, **options).startswith("HEALTHY")
    target = "examples/style_loss.py:"
    audit = ["audit", target + "loss", "--inputs", target + "photographs", "--html", "page.html"]
    said = run(tmp_path / "venv/bin/amp", *audit, "--write-policy", "policy.yaml", **options)
    assert "in gram: matmul overflows float16" in said
    assert (tmp_path / "train_gpt.png").read_bytes().startswith(b"\x89PNG")
