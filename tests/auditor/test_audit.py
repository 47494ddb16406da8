import json
import linecache

import gpt
import numpy as np
import pytest

import amp
from tests.auditor import faults, planted_gpt
from tests.auditor.faults import V, W, X, normal
from tests.numerics import DATA, relative_l2


def gpt_arguments():
    rng = np.random.default_rng(0)
    return gpt.init(rng), *rng.integers(gpt.VOCAB, size=(2, 2, 32))


def mlp(p, x, rng):
    h = amp.ops.dropout(amp.ops.gelu(x @ p["w"] + p["b"]), 0.2, rng=rng)
    return amp.ops.cross_entropy(h @ p["v"], np.arange(len(x))), h


def masked_attention(p, x, fill):
    q, k = x @ p["w"], x @ p["v"] + p["b"]  # the gradient of a key's bias is exactly zero
    scores = np.where(np.tri(len(x), dtype=bool), q @ k.T / 8, fill)
    return np.mean((amp.ops.softmax(scores) @ x) ** 2)


def harmless_extremes(p, x):
    h = x @ p["w"] + p["b"]
    padding = np.where(np.arange(32) < 20, 0, -1e9)
    vanishing = h * 1e-4 * 1e-4
    return np.sum((amp.ops.softmax(h + vanishing + padding) @ p["v"]) ** 2)


PARAMS = {"w": W, "v": V, "b": normal(32)}
HEALTHY = {
    "gpt": (gpt.loss, *gpt_arguments()),
    "mlp": (mlp, PARAMS, X, np.random.default_rng(0)),
    "-inf mask": (masked_attention, PARAMS, X, -np.inf),
    "-1e9 mask": (masked_attention, PARAMS, X, -1e9),
    "float16's own mask": (masked_attention, PARAMS, X, -65504.0),
    "harmless extremes": (harmless_extremes, PARAMS, X),
}


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("call", HEALTHY.values(), ids=HEALTHY)
def test_a_healthy_model_gives_no_finding(call, dtype, grad):
    report = amp.audit(*call, dtype=dtype, grad=grad)
    assert (report.passed, report.findings, report.low_precision_share) == (True, [], 1), report
    assert report.policy == amp.Policy(dtype)
    assert report.runs == 3 + grad + any("rounding noise" in note for note in report.notes)


def test_three_faults_in_a_gpt_make_three_findings_within_the_budget():
    report = amp.audit(planted_gpt.loss, *gpt_arguments(), grad=True)
    lines = [linecache.getline(f.place.file, f.place.line) for f in report.findings]
    assert [line.endswith("# fault\n") for line in lines] == [True] * 3, report
    assert report.findings[0].count == gpt.LAYERS
    assert report.policy is not None
    assert report.runs <= 40


def test_the_error_is_that_of_running_the_model():
    def model(x, w):
        return np.tanh(x @ w)

    actual, expected = np.float64(amp.autocast("bfloat16")(model)(X, W)), model(X, W)
    rows = np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)
    document = json.loads(amp.audit(model, X, W, dtype="bf16").to_json())
    (output,) = document["outputs"]
    assert document["error"] == pytest.approx(relative_l2(actual, expected), rel=1e-3)
    assert output["worst_row"] == [rows.argmax()]
    assert output["worst_row_error"] == pytest.approx(rows.max(), rel=1e-3)

    tanh = document["ops"][-1]
    exponents, counts = np.unique(np.floor(np.log2(abs(expected))).astype(int), return_counts=True)
    assert tanh["exponents"] == dict(zip(map(str, exponents), counts, strict=True))
    assert tanh["largest"] == pytest.approx(abs(expected).max())
    assert tanh["own_error"] == pytest.approx(
        relative_l2(expected.astype("bfloat16"), expected), 1e-3
    )
    assert not amp.audit(model, X, W, dtype="bf16", rtol=document["error"] / 2).passed


def test_headroom_is_a_factor_that_can_be_set():
    model, args, _ = faults.MODELS["nearly_overflows"]
    assert [amp.audit(model, *args, headroom=h).passed for h in (1.6, 1.7)] == [True, False]


def test_a_fault_in_any_batch_is_found():
    assert amp.audit(faults.projection_overflows, X, W).passed
    report = amp.audit(faults.projection_overflows, X, W, batches=[(X[:3] * 1e3, W * 100)])
    assert (report.passed, len(report.findings)) == (False, 1)
    assert "of batch 1" in str(report)


def test_the_recommended_scale_is_where_the_scaler_settles():
    def loss(p, x):
        return np.mean(np.tanh(x @ p["w"]) ** 2) * 1e-3

    scaler = amp.LossScaler(incr_every_n_steps=1)
    opt = amp.MixedPrecision(amp.optim.SGD(0), {"w": W}, scaler=scaler)
    steps = [opt.minimize(loss, X) for _ in range(30)]
    settled = max(step.scale for step in steps if step.applied)
    assert amp.audit(loss, {"w": W}, X, grad=True).loss_scale == settled > 2**16


def test_the_decorator_gives_the_defaults_and_the_arguments_override_it():
    model, args, _ = faults.MODELS["projection_overflows"]
    decorated = amp.autocast("bfloat16", level="OD", deny="cos")(model)
    assert amp.audit(decorated, *args).policy == amp.Policy("bfloat16", level="OD", deny="cos")
    for target in (decorated, lambda *args: decorated(*args), amp.autocast("float32")(model)):
        report = amp.audit(target, *args, dtype="float16")
        assert report.findings[0].kind == "overflow"
        assert "In bfloat16 it needs no fix" in str(report)


def test_the_callers_objects_are_left_alone():
    class Counter:
        def __init__(self):
            self.total, self.calls = np.zeros((16, 32), np.float32), []

        def __call__(self, x):
            self.total += x @ W
            self.calls.append(1)
            return self.total

    counter = Counter()
    assert amp.audit(counter, X).passed
    assert (counter.total.any(), counter.calls) == (False, [])


def test_a_model_that_is_not_finite_in_float32_is_told_so():
    def model(x):
        h = x @ W
        return np.log(h) + 1

    report = amp.audit(model, X)
    assert (report.passed, report.policy) == (False, None)
    assert [(f.kind, f.op) for f in report.findings] == [("nonfinite", "log")]
    assert "not finite in float32" in str(report)


def test_a_model_that_is_not_repeatable_is_told_so():
    report = amp.audit(lambda x: x @ W + np.random.default_rng().random(32), X)
    assert (report.passed, report.policy, report.findings) == (False, None, [])
    assert "not repeatable" in str(report)


def test_when_no_policy_passes_the_report_says_why():
    report = amp.audit(lambda x: np.cos(x), np.full((2, 2), 1001.0), dtype="bf16", level="O2")
    assert (report.passed, report.policy) == (False, None)
    assert "No policy passes" in str(report)
    assert "level O2" in str(report)


@pytest.mark.parametrize(
    "ending", [lambda h: h[np.isfinite(h)], lambda h: h * int(h.max())], ids=["shape", "exception"]
)
def test_a_run_that_goes_off_the_rails_in_16_bits_is_a_finding(ending):
    report = amp.audit(lambda x: ending(x @ x), np.array([[300.0]]))
    assert (report.findings[0].op, report.error) == ("matmul", np.inf)
    assert report.policy is not None


def test_an_escape_is_listed():
    report = amp.audit(lambda x: (x @ W).view(), X)
    assert ["test_audit.py" in note and "leaves the trace" in note for note in report.notes] == [
        True
    ]


def test_the_json_has_every_key_of_version_1_and_is_strict():
    def keys(x):
        if isinstance(x, list):
            return set().union(*map(keys, x))
        if not isinstance(x, dict):
            return set()
        return set(x) | {f"{k}.{sub}" for k, v in x.items() if k != "exponents" for sub in keys(v)}

    sample = json.loads((DATA / "audit_v1.json").read_text())
    model, args, _ = faults.MODELS["projection_overflows"]
    document = json.loads(amp.audit(model, *args).to_json(), parse_constant=pytest.fail)
    assert keys(sample) <= keys(document)
    for key in ("version", "passed", "status", "error", "low_precision_share"):
        assert document[key] == sample[key]
    assert document["fix"]["sites"] == sample["fix"]["sites"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "float32"}, "compares with"),
        ({"rtol": 0}, "rtol"),
        ({"headroom": 0.5}, "headroom"),
        ({"grad": True}, "needs a real scalar"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        amp.audit(faults.projection_overflows, X, W, **options)


def test_a_mask_in_an_output_hides_no_error():
    def logits(x, offset):
        return np.where(np.arange(32) > 0, (x @ W + offset) - offset, -1e9)

    assert [amp.audit(logits, X, offset).passed for offset in (0, 1000)] == [True, False]


def test_a_loss_of_minus_infinity_is_not_finite():
    report = amp.audit(lambda x: np.log(np.maximum(x @ W, 0)).sum(), X)
    assert (report.passed, report.status) == (False, "float32_nonfinite")


def test_random_gradients_are_not_taken_for_rounding_noise():
    rng = np.random.default_rng
    report = amp.audit(lambda w: 10 + 1e-6 * np.mean(X @ w * rng().random(32)), W, grad=True)
    assert (report.passed, report.status) == (False, "not_repeatable")


def test_an_explicit_cast_that_overflows_is_named():
    report = amp.audit(lambda x: (x * 1e5).astype(np.float16) + 1, X)
    assert ([(f.kind, f.op) for f in report.findings], report.policy) == (
        [("overflow", "cast")],
        None,
    )
    assert "explicit cast overflows float16" in str(report)


def test_parameters_are_stored_as_the_optimizer_stores_them():
    def loss(p, x):
        return np.mean((x @ p["a"]) ** 2) + 1e-13 * np.mean((x @ p["b"]) ** 2)

    assert amp.audit(loss, {"a": W, "b": W}, X, grad=True).passed  # tied
    assert amp.audit(loss, {"a": W, "b": V}, X, grad=True).policy is None
    assert amp.audit(loss, {"a": W, "b": V}, X, grad=True, keep_fp32="b").policy is not None
    assert "'b' reaches" in str(amp.audit(loss, {"a": W, "b": V * 1e6}, X, grad=True))


def test_an_overflow_in_a_gradient_that_the_model_takes_is_a_backward_one():
    def model(x):
        return amp.grad(lambda x: np.sum(x @ (W * 100)) * 4000)(x)

    report = amp.audit(model, batches=[{"x": X}])
    assert (report.findings[0].phase, report.findings[0].op) == ("backward", "matmul")
    assert report.policy is not None


def test_a_product_in_tf32_is_called_that():
    @amp.autocast("float16", deny="matmul", tf32=True)
    def rotary(positions):
        return np.cos(positions @ np.ones((1, 4)))

    (finding,) = amp.audit(rotary, np.arange(3000.0, 3008)[:, None]).findings
    assert finding.message.startswith("matmul rounds its factors to TF32")
