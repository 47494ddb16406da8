import functools
import re
import subprocess
import sys

import gpt
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import train_gpt

import amp
from amp.base import trees
from amp.optim.monitor import diagnosis, log
from tests.distributed.launch import mpiexec
from tests.numerics import relative_l2

SMALL_DEMO = """
import gpt
gpt.BATCH, gpt.TIME, gpt.WIDTH, gpt.LAYERS = 2, 8, 16, 1
import train_gpt
train_gpt.main()
"""


def torch_loss(params, tokens, targets):
    """The same model from PyTorch's own layers."""

    def norm(x, p):
        return F.layer_norm(x, x.shape[-1:], p["gain"], p["bias"])

    x = params["tokens"][tokens] + params["positions"][: tokens.shape[1]]
    for block in params["blocks"]:
        qkv = (norm(x, block["norm1"]) @ block["qkv"]).unflatten(-1, (3, gpt.HEADS, -1))
        attended = F.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4), is_causal=True)
        x = x + attended.transpose(1, 2).flatten(2) @ block["out"]
        x = x + F.gelu(norm(x, block["norm2"]) @ block["up"], approximate="tanh") @ block["down"]
    return F.cross_entropy((norm(x, params["norm"]) @ params["tokens"].T).mT, targets)


@pytest.fixture(scope="module")
def problem():
    rng = np.random.default_rng(0)
    params, batch = gpt.init(rng), rng.integers(gpt.VOCAB, size=(2, 2, 48))
    exact = trees.map_leaves(lambda x: torch.tensor(np.float64(x)), params)
    grads, loss = torch.func.grad_and_value(torch_loss)(exact, *torch.tensor(batch))
    return params, batch, float(loss), trees.flatten(grads)[0]


@pytest.mark.parametrize("level", ["OD", "O1", "O2"])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float32", 1e-5), ("float16", 3e-3), ("bfloat16", 2e-2)]
)
def test_loss_and_gradients_agree_with_pytorch(problem, dtype, tolerance, level, backend):
    params, batch, expected_loss, expected = problem
    model, scale = amp.autocast(dtype, level=level)(gpt.loss), 1024
    loss, grads = amp.value_and_grad(lambda p: model(p, *batch) * scale)(params)
    assert loss / scale == pytest.approx(expected_loss, rel=tolerance / 10)
    for got, wanted in zip(trees.flatten(grads)[0], expected, strict=True):
        assert relative_l2(got / scale, wanted) < tolerance


def ignore(*_):
    pass


@pytest.mark.parametrize(
    ("steps", "ceiling"), [(10, 4), pytest.param(150, 2.6, marks=pytest.mark.slow)]
)
def test_16_bit_training_keeps_up_with_float32_in_less_memory_and_with_no_alarm(
    steps, ceiling, tmp_path
):
    text = train_gpt.default_text()
    monitors = {d: amp.Monitor(tmp_path / d, every=steps // 5) for d in train_gpt.FORMATS}
    baseline, *others = (
        train_gpt.train(d, text, steps, ignore, monitor=m) for d, m in monitors.items()
    )
    assert [diagnosis.diagnose(log.read(m.path)) for m in monitors.values()] == [[]] * 3
    assert baseline.validation_loss < ceiling
    for run in others:
        assert run.validation_loss <= 1.01 * baseline.validation_loss
        assert run.activation_bytes <= 0.7 * baseline.activation_bytes


@pytest.mark.slow
def test_bfloat16_without_a_master_copy_keeps_up_with_float32():
    def final_loss(dtype, weights):
        loss = train_gpt.train(dtype, text, 200, ignore, weights=weights).validation_loss
        print(f"{dtype}, {weights}: {loss:.4f}")
        return loss

    text = train_gpt.default_text()
    baseline = final_loss("float32", "float32")
    assert baseline < 2.4
    for weights in ("kahan", "stochastic"):
        assert final_loss("bfloat16", weights) <= 1.01 * baseline


@pytest.mark.slow
def test_training_in_8_bits_keeps_up_with_float32():
    text = train_gpt.default_text()
    baseline = train_gpt.train("float32", text, 200, ignore).validation_loss
    for recipe in ("float8", "mxfp8", "int8"):
        run = train_gpt.train("bfloat16", text, 200, ignore, matmul=recipe)
        assert run.validation_loss <= 1.01 * baseline, recipe


def test_an_interrupted_demo_resumes_bit_for_bit(tmp_path, monkeypatch, capsys):
    def interrupt(done, _):
        if done == 3:
            raise KeyboardInterrupt

    def demo(*arguments):
        options = ["--steps", "5", "--weights", "stochastic", "--resume", "run", *arguments]
        monkeypatch.setattr(sys, "argv", ["train_gpt.py", *options])
        train_gpt.main()
        return capsys.readouterr().out

    for name, value in {"BATCH": 2, "TIME": 8, "WIDTH": 16, "LAYERS": 1}.items():
        monkeypatch.setattr(gpt, name, value)
    monkeypatch.setattr(train_gpt, "SAVE_EVERY", 2)
    monkeypatch.chdir(tmp_path)
    train = functools.partial(
        train_gpt.train, "bfloat16", train_gpt.default_text(), 5, weights="stochastic"
    )
    whole = train(ignore)
    with pytest.raises(KeyboardInterrupt):
        train(interrupt, folder=tmp_path)
    resumed = train(ignore, folder=tmp_path)
    assert (resumed.steps, resumed.validation_loss) == (whole.steps[2:], whole.validation_loss)

    assert "plotted" in demo()
    again = demo()
    assert "saved at step 5" in again
    assert f"{whole.validation_loss:.4f}" in again
    (tmp_path / "other.txt").write_text("another text " * 300)
    with pytest.raises(SystemExit, match="2"):
        demo("--text", "other.txt")
    assert "trained on another text" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--steps", "0"], "at least 1"),
        (["--text", "missing.txt"], "cannot read missing.txt"),
        (["--text", "short.txt"], "has 5 bytes"),
        (["--resume", "short.txt"], "cannot make the folder short.txt"),
    ],
)
def test_the_demo_names_bad_input(tmp_path, arguments, message):
    (tmp_path / "short.txt").write_text("hello")
    command = [sys.executable, train_gpt.__file__, *arguments]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2
    assert message in done.stderr


def test_the_demo_runs_on_two_ranks_and_one_goes_on_from_there(tmp_path):
    def losses(ranks, steps, folder):
        arguments = ["--steps", str(steps), "--resume", folder]
        done = mpiexec(ranks, "-c", SMALL_DEMO, *arguments, cwd=tmp_path, AMP_BACKEND="reference")
        assert done.returncode == 0, done.stdout
        assert done.stdout.count("validation loss") == 1
        return [float(x) for x in re.findall(r"float\d\d\W+(\d\.\d{4})", done.stdout)]

    early, resumed, alone = losses(2, 10, "a"), losses(1, 20, "a"), losses(1, 20, "b")
    assert len(alone) == 3
    assert resumed == pytest.approx(alone, abs=3e-4)
    assert min(early) > max(alone) + 0.01
