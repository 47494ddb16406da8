"""Each planted fault is named, and nothing else is."""

import contextlib
import copy
import math

import numpy as np
import pytest

import amp
from amp.optim.monitor import diagnosis, log, text
from tests.optim.monitor import planted
from tests.optim.monitor.planted import Plan

frameworks = pytest.mark.parametrize("train", [planted.in_numpy, planted.in_torch])
STATIC = amp.LossScaler(4, dynamic=False)
FAULTS = {
    "overflow": (Plan(gain_from=50), "forward overflow", 50),
    "overflow at once": (Plan(gain_from=0, steps=10), "forward overflow", 0),
    "underflow": (Plan(scaler=None, loss_factor=1e-6, rate=5e4), "gradient underflow", 0),
    "total underflow": (Plan(scaler=None, loss_factor=1e-12), "gradient underflow", 0),
    "low scale": (Plan(scaler=STATIC, loss_factor=1e-7, rate=5e5), "gradient underflow", 0),
    "stall": (Plan(rate=1e-9), "stalled updates", 0),
    "stall in bfloat16": (Plan("bfloat16", rate=3e-6), "stalled updates", 0),
    "collapse": (Plan(root_from=40), "a collapsed scale", 40),
    "collapse at once": (Plan(root_from=0, steps=25), "a collapsed scale", 0),
    "no scale to collapse": (Plan("bfloat16", root_from=40), "non-finite gradients", 40),
    "NaN batch": (Plan(batches={70: math.nan}), "a bad batch", 70),
    "NaN batch in bfloat16": (Plan("bfloat16", batches={70: math.nan}), "a bad batch", 70),
    "overflowing batch": (Plan(batches={30: 1e6}), "a bad batch", 30),
    "three NaN batches": (Plan(batches=dict.fromkeys([70, 71, 72], math.nan)), "a bad batch", 70),
    "large last batch": (Plan(batches={119: 100}), "a bad batch", 119),
    "two steps of overflow": (Plan(gain_from=0, steps=2), "forward overflow", 0),
    "stall in a short run": (Plan(rate=1e-9, steps=10), "stalled updates", 0),
    "large batch": (Plan(batches={70: 100}), "a bad batch", 70),
    "large batch that is applied": (
        Plan("bfloat16", rate=0.005, batches={70: 10}),
        "a bad batch",
        70,
    ),
}


def findings_of(train, plan, folder, **options):
    train(copy.deepcopy(plan), amp.Monitor(folder / "run.jsonl", every=20), **options)
    return diagnosis.diagnose(log.read(folder / "run.jsonl"))


@frameworks
@pytest.mark.parametrize(("plan", "cause", "step"), FAULTS.values(), ids=FAULTS)
def test_a_planted_fault_is_the_only_finding(train, plan, cause, step, tmp_path):
    (finding,) = findings_of(train, plan, tmp_path)
    assert finding.cause == cause
    assert step <= finding.step <= step + 3 * (step == 0)  # The first steps may be skipped.


@frameworks
@pytest.mark.parametrize(
    "plan",
    [
        Plan(steps=300),
        Plan("bfloat16", steps=300),
        Plan(scaler=None),
        Plan(loss_factor=1e-6, rate=5e4),
        Plan(loss_factor=1e3, rate=5e-5),
        Plan(scaler=amp.LossScaler(2**30, incr_every_n_steps=5)),
        Plan(rate=1e-3),
    ],
    ids=repr,
)
def test_a_healthy_run_raises_no_alarm(train, plan, tmp_path):
    assert findings_of(train, plan, tmp_path) == []


@frameworks
def test_frequent_bad_batches_are_named_with_the_collapse_that_they_cause(train, tmp_path):
    found = findings_of(train, Plan(batches=dict.fromkeys(range(20, 120, 5), math.nan)), tmp_path)
    assert [x.cause for x in found] == ["a bad batch", "a collapsed scale"]
    assert "Drop those batches" in found[1].remedy


@frameworks
@pytest.mark.parametrize("plan", [Plan("bfloat16", rate=3), Plan(rate=1.5)], ids=repr)
def test_a_rate_that_is_too_high_is_named_before_the_overflow_that_it_causes(train, plan, tmp_path):
    first, *others = (x.cause for x in findings_of(train, plan, tmp_path))
    assert first == "divergence"
    assert all("forward" in cause for cause in others)


@frameworks
def test_an_overflow_that_starts_on_some_batches_is_one_finding(train, tmp_path):
    plan = Plan(batches=dict.fromkeys([40, 47, 49, 50, *range(53, 120)], 3e4))
    assert [(x.cause, x.step) for x in findings_of(train, plan, tmp_path)] == [
        ("forward overflow", 40)
    ]


@pytest.mark.parametrize("wrap", [lambda f: f, amp.compile], ids=["eager", "compiled"])
@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize(
    ("plan", "source", "problem"),
    [
        (Plan(gain_from=20), "(hidden * gain)", "overflows float16"),
        (Plan(root_from=20), "xp.sqrt(", "the gradient of sqrt gives inf"),
    ],
)
def test_a_run_of_skips_is_replayed_once_to_name_the_op(
    wrap, accumulate, plan, source, problem, tmp_path
):
    (finding,) = findings_of(planted.in_numpy, plan, tmp_path, wrap=wrap, accumulate=accumulate)
    with open(planted.__file__) as file:
        line = next(i for i, code in enumerate(file, 1) if source in code)
    assert finding.detail.startswith(f"planted.py:{line} in loss")
    assert problem in finding.detail
    assert sum(x.phase != "stop" for x in log.read(tmp_path / "run.jsonl").faults) == 1


@pytest.mark.parametrize("accumulate", [1, 3])
def test_a_stretch_of_bad_data_is_blamed_on_the_argument(accumulate, tmp_path):
    plan = Plan("bfloat16", batches=dict.fromkeys(range(30, 60, accumulate), math.nan))
    (finding,) = findings_of(planted.in_numpy, plan, tmp_path, accumulate=accumulate)
    assert (finding.cause, finding.step) == ("a bad batch", 30 // accumulate)
    assert "argument 1 after the function holds an inf or a NaN" in finding.detail


def test_a_weight_that_leaves_its_format_is_named(tmp_path):
    monitor = amp.Monitor(tmp_path / "run.jsonl")
    opt = amp.MixedPrecision(amp.optim.SGD(4e4), [np.ones((1, 1))], scaler=None, monitor=monitor)
    with pytest.raises(amp.NonFiniteError, match="diverged"):
        [opt.minimize(lambda p, x: (x @ p[0]).sum(), np.ones((1, 1))) for _ in range(5)]
    (finding,) = diagnosis.diagnose(log.read(monitor.path))
    assert finding.cause == "forward overflow"
    assert "keep_fp32=['0']" in finding.detail


def regression(path, rule, steps, rows=32, **options):
    """Train a model whose head starts at zero, and which has a parameter that it never uses."""
    rng = np.random.default_rng(rows)
    params = {"a": rng.normal(0, 0.3, (8, 16)), "b": np.zeros((16, 1)), "idle": np.ones((8, 8))}
    opt = amp.MixedPrecision(rule, params, monitor=amp.Monitor(path), **options)
    with contextlib.suppress(amp.NonFiniteError):
        for x in rng.standard_normal((steps, rows, 8)):
            opt.minimize(lambda p, x: np.mean((x @ p["a"] @ p["b"] - x[:, :1]) ** 2), x)
    return log.read(path)


@pytest.mark.parametrize(
    ("rate", "options"),
    [(0.02, {"scaler": None}), (0.02, {"rows": 1}), (lambda n: 1e-12 + n * 3e-4, {})],
)
def test_a_short_run_is_not_judged_by_its_first_step(rate, options, tmp_path):
    run = regression(tmp_path / "log", amp.optim.SGD(rate), 60, **options)
    assert diagnosis.diagnose(run) == []
    assert "'idle' is all zeros: it is unused" in text.render(run, [])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_rate_that_grows_too_high_is_a_divergence(dtype, tmp_path):
    rule = amp.optim.SGD(amp.optim.warmup_cosine(3, 400, 500))
    first = diagnosis.diagnose(regression(tmp_path / "log", rule, 300, dtype=dtype))[0]
    assert (first.cause, "Lower the learning rate" in first.remedy) == ("divergence", True)


def test_a_nan_that_the_model_masks_does_not_hide_an_overflow(tmp_path):
    opt = amp.MixedPrecision(
        amp.optim.SGD(), np.ones((2, 1)), monitor=amp.Monitor(tmp_path / "log")
    )
    for _ in range(5):
        opt.minimize(lambda w, x, cap: np.minimum(x @ w, cap).sum(), np.full((1, 2), 6e4), np.inf)
    (finding,) = diagnosis.diagnose(log.read(tmp_path / "log"))
    assert (finding.cause, "matmul overflows" in finding.detail) == ("forward overflow", True)


@pytest.mark.parametrize("spoilt", [{30: 100}, dict.fromkeys(range(30, 36), math.nan)])
def test_bad_batches_show_in_gradients_alone(spoilt, tmp_path):
    opt = amp.MixedPrecision(amp.optim.SGD(), np.ones(2), monitor=amp.Monitor(tmp_path / "log"))
    for step in range(60):
        opt.step(np.full(2, spoilt.get(step, 1.0)), scaled=False)
    run = log.read(tmp_path / "log")
    assert [(x.cause, x.step) for x in diagnosis.diagnose(run)] == [("a bad batch", 30)]
    assert "No loss was logged" in text.render(run, [])
