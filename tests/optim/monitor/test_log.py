"""What the monitor measures and writes, and how a log is read."""

import copy
import json
import math

import numpy as np
import pytest
from typer.testing import CliRunner

import amp
from amp.cli import app
from amp.optim import SGD
from amp.optim.monitor import log
from tests.numerics import DATA
from tests.optim import runs
from tests.optim.monitor import planted
from tests.optim.monitor.planted import Plan

SAMPLE = DATA / "log_v1.jsonl"
frameworks = pytest.mark.parametrize("train", [planted.in_numpy, planted.in_torch])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.jsonl"


def report(*args):
    result = CliRunner().invoke(app, ["report", *map(str, args)])
    return result.exit_code, result.output


def health(path, weight, gradient, rate=1.0, **options):
    monitor = amp.Monitor(path)
    opt = amp.MixedPrecision(SGD(rate), [weight], scaler=None, monitor=monitor, **options)
    opt.step([gradient])
    return log.read(path).samples[0].parameters["0"]


@pytest.mark.parametrize("exponent", [-28, -26, -24, -22, -10])
def test_underflow_is_the_share_that_float16_rounds_to_zero(exponent, path):
    exact = np.random.default_rng(0).standard_normal((256, 1024)) * 2.0**exponent
    rounded = exact.astype(np.float16)
    found = health(path, np.zeros(exact.shape), rounded)
    assert found.underflow == pytest.approx(np.mean(rounded == 0), abs=0.02)


def test_the_rows_of_an_embedding_that_no_token_used_are_no_underflow(path):
    gradient = np.zeros((1000, 64), np.float16)
    gradient[::10] = np.random.default_rng(0).standard_normal((100, 64)) / 100
    assert health(path, np.zeros(gradient.shape), gradient).underflow < 0.001


def test_lost_updates_and_headroom(path):
    weight, gradient = np.array([[1024.0, 1.0]]), np.array([[3, -1]], np.float16)
    found = health(path, weight, gradient, rate=2.0**-20)  # float32's spacing at 1024 is 2**-14
    assert (found.size, found.lost) == (2, 0.75)
    assert found.update == pytest.approx(2.0**-30, rel=0.01)
    assert found.headroom == pytest.approx(math.log2(65504 / 3), abs=0.05)
    assert found.weight_headroom == 6
    assert health(path, weight, gradient, rate=0).lost is None


def test_pytorch_and_numpy_measure_alike(tmp_path):
    found = []
    for train in (planted.in_numpy, planted.in_torch):
        plan = Plan(steps=1, scaler=amp.LossScaler(4), loss_factor=5e-7, rate=0.1)
        train(plan, monitor := amp.Monitor(tmp_path / train.__name__))
        found.append(log.read(monitor.path).samples[0].parameters["second"])
    assert found[0].underflow > 0.05
    assert found[1] == pytest.approx(found[0], rel=0.1)


def test_each_whole_step_is_a_line_of_strict_json(path):
    results = runs.train(runs.new(monitor=amp.Monitor(path, every=4)), 30)
    lines = [json.loads(x, parse_constant=pytest.fail) for x in path.read_text().splitlines()]
    assert [x["step"] for x in lines if x["kind"] == "sample"] == [0, 4, 8]
    steps = [x for x in lines if x["kind"] == "step"]
    for line, calls in zip(steps, zip(*[iter(results)] * 3, strict=True), strict=True):
        assert (line["scale"], line["skipped"]) == (calls[-1].scale, calls[-1].skipped)
        expected = sum(x.loss for x in calls) / 3, calls[-1].grad_norm
        np.testing.assert_equal((float(line["loss"]), float(line["grad_norm"])), expected)


def test_a_monitor_and_its_replay_leave_the_run_as_it_was(path):
    def train(monitor):
        opt = runs.new(monitor=monitor)
        for call in range(30):
            opt.minimize(runs.loss, np.eye(8, 3) * call, 1e39 if 9 <= call < 24 else 1.0)
        return opt.master, opt.scale

    with np.errstate(over="ignore"):
        np.testing.assert_equal(train(amp.Monitor(path, every=1)), train(None))
    assert [x.phase for x in log.read(path).faults] == ["forward"]


@frameworks
def test_a_resumed_run_goes_on_from_its_checkpoint_after_a_cut_line(train, path, tmp_path):
    def save_and_load(opt, other):
        if train is planted.in_numpy:
            opt.save(tmp_path / "saved"), other.load(tmp_path / "saved")
        else:
            other.load_state_dict(opt.state_dict())

    first, second = (train(Plan(steps=n), amp.Monitor(path)) for n in (10, 0))
    save_and_load(first, second)
    with open(path, "ab") as file:
        file.write(log.encode(log.Step(10, 9.0, 1.0, False, 1.0, [])) + b'{"kind": "st')
    assert log.read(path).is_cut_off
    second.step(
        planted.weights(), scaled=False
    ) if train is planted.in_numpy else second.zero_grad() or second.step()
    run = log.read(path)
    assert ([x.step for x in run.steps], run.steps[-1].loss) == (list(range(11)), None)
    assert (run.is_cut_off, run.earlier_runs) == (False, 0)


@frameworks
def test_a_new_run_in_the_same_log_is_judged_alone(train, path):
    train(Plan(gain_from=5, steps=20), amp.Monitor(path))
    assert report(path)[1].startswith("UNHEALTHY: forward overflow")
    train(Plan(steps=20), amp.Monitor(path))
    assert report(path)[1].startswith("HEALTHY")
    assert "the last of the 2 runs" in report(path)[1]


def test_two_optimizers_cannot_take_turns_and_a_copy_does_not_write(path):
    monitors = amp.Monitor(path), amp.Monitor(path)
    first, second = (amp.MixedPrecision(SGD(1), [0.0], scaler=None, monitor=x) for x in monitors)
    first.step([1.0]), second.step([1.0]), copy.deepcopy(second).step([1.0])
    with pytest.raises(ValueError, match="a file of its own"):
        first.step([1.0])
    assert (first.master, len(log.read(path).steps)) == ([-1], 1)


def test_a_log_that_cannot_be_written_does_not_stop_training(tmp_path):
    (folder := tmp_path / "gone").mkdir()
    opt = amp.MixedPrecision(SGD(1), [0.0], scaler=None, monitor=amp.Monitor(folder / "run.jsonl"))
    folder.rmdir()
    with pytest.warns(RuntimeWarning, match="No such file.*Training goes on"):
        opt.step([1.0])
    opt.step([1.0])
    assert opt.master == [-2]


def test_bad_arguments_are_named_and_another_file_is_left_alone(path):
    with pytest.raises(ValueError, match="every must be at least 1"):
        amp.Monitor(path, every=0)
    with pytest.raises(ValueError, match="in a folder that exists"):
        amp.Monitor(path / "run.jsonl")
    with pytest.raises(TypeError, match=r"amp\.Monitor\(path\)"):
        amp.MixedPrecision(SGD(), [0.0], monitor=path)
    path.write_text('{"text": "training data"}\n')
    with pytest.raises(ValueError, match="is not a log"):
        amp.Monitor(path)


def test_the_sample_of_version_1_is_read_whole():
    run = log.read(SAMPLE)
    records = [run.start, *run.steps, *run.samples, *run.faults]
    assert sorted(map(log.encode, records)) == sorted(SAMPLE.read_bytes().splitlines(True))
    status, text = report(SAMPLE)
    assert (status, text.splitlines()[0]) == (0, "UNHEALTHY: a bad batch, and forward overflow.")
    assert "(hidden * gain) @" in text


def test_a_log_that_is_cut_anywhere_after_its_first_line_is_read(path):
    whole = SAMPLE.read_bytes()
    for end in range(whole.index(b"\n"), len(whole), 23):
        path.write_bytes(whole[:end])
        lines = [x for x in whole[:end].splitlines() if x.endswith(b"]}")]
        assert len(log.read(path).steps) == len(lines)
    for end in (whole.index(b"\n") + 5, 400, len(whole) - 5):
        path.write_bytes(whole[:end])
        status, text = report(path, "--html", path.with_suffix(".html"))
        assert (status, "last line was cut off" in text) == (0, True)


@pytest.mark.parametrize("end", [3, 40])
def test_a_first_line_that_was_cut_off_does_not_spoil_the_next_run(end, path):
    path.write_bytes(SAMPLE.read_bytes()[:end])
    assert "has no whole line" in report(path)[1]
    planted.in_numpy(Plan(steps=3), amp.Monitor(path))
    assert len(log.read(path).steps) == 3


def test_a_replay_that_fails_does_not_stop_training(path):
    batches = iter(np.full((3, 1, 1), 1e5))
    opt = amp.MixedPrecision(SGD(), np.ones((1, 1)), monitor=amp.Monitor(path))
    with pytest.warns(RuntimeWarning, match="could not run this step again: StopIteration"):
        steps = [opt.minimize(lambda w: (next(batches) @ w).sum()) for _ in range(3)]
    assert all(step.skipped for step in steps)


def test_a_log_that_an_editor_has_saved_reads_the_same(path):
    path.write_bytes(b"\xef\xbb\xbf" + SAMPLE.read_bytes().replace(b"\n", b" \r\n\r\n"))
    assert report(path) == report(SAMPLE)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"amp.log": 1', '"amp.log": 2', ":1: it has version 2, and this release reads 1"),
        ('"amp.log": 1', '"log": 1', "is not a log of amp.Monitor"),
        ('"float16"', '"float17"', ":1: this line is damaged: unknown dtype"),
        ('"skipped": ', '"skipped" ', ":2: this line is damaged: it is not JSON"),
        ('"skipped": ', '"skip": ', ":2: this line is damaged: it lacks 'skipped'"),
        ('"nonfinite": [', '"nonfinite": [1, "a"], "x": [', "1 is not of the type str"),
    ],
)
def test_a_damaged_log_is_refused_with_its_line(old, new, message, path):
    path.write_text(SAMPLE.read_text().replace(old, new, 1))
    status, text = report(path)
    assert (status, message in text, path.name in text) == (2, True, True), text


def test_the_page_cannot_replace_the_log(path):
    path.write_bytes(SAMPLE.read_bytes())
    assert report(path, "--html", path)[0] == 2
    assert path.read_bytes() == SAMPLE.read_bytes()
