import subprocess
import sys

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from amp.cli import app
from amp.interop.torch import apply_policy
from tests.interop.torch.models import Projection, under_autocast

FILE = """
import torch
from tests.interop.torch.models import Projection

def make():
    return Projection()

def with_example(size=200.0):
    return Projection(), {"x": torch.full((1, 2), size)}

def too_wide():
    return torch.ones(1, 3)

instance = Projection()
"""


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "net.py").write_text(FILE)
    np.savez("batch.npz", x=np.array([[200.0, 200]]))


def run(command):
    return CliRunner().invoke(app, command.split())


@pytest.mark.parametrize(
    "model",
    [
        *(f"{name} --inputs batch.npz" for name in ("make", "instance", "Projection")),
        "with_example",
    ],
)
def test_the_written_policy_fixes_the_module(model):
    failed = run(f"audit net.py:{model}")
    assert failed.exit_code == 1
    assert "wo (models.py:" in failed.stdout
    assert run(f"audit net.py:{model} --grad --write-policy p.yaml").exit_code == 0
    assert run(f"audit net.py:{model} --policy p.yaml").exit_code == 0
    result = under_autocast(apply_policy(Projection(), "p.yaml"), torch.tensor([[200.0, 200]]))
    assert result.tolist()[0] == pytest.approx([1.4142, 0.0081], abs=1e-4)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("audit net.py:make", "with --inputs"),
        ("audit net.py:make --inputs net.py:too_wide", "h = self.wo(x)"),
    ],
)
def test_bad_input_gives_one_message(command, message):
    result = run(command)
    assert result.exit_code == 2
    assert message in result.stderr
    assert "Traceback" not in result.output


def test_the_lists_are_shown():
    assert "softmax in float16: deny" in run("lists F.softmax --framework torch").stdout


def test_without_torch_the_error_says_what_to_install():
    code = "import sys; sys.modules['torch'] = None; import amp.interop.torch"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert 'pip install ".[torch]"' in result.stderr
