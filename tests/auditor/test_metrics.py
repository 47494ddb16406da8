import json

import numpy as np
import pytest
import scipy.special
import scipy.stats
from scipy.spatial.distance import cosine

import amp
from tests.auditor.faults import normal

X, W = normal(256, 16).astype(np.float32), normal(16, 100).astype(np.float32) / 4


def offset_logits(x, w):
    return x @ w - 100  # A softmax ignores the offset, but the relative error does not.


def kl(reference, result):
    p, q = (scipy.special.softmax(x, -1) for x in (reference, result))
    return scipy.stats.entropy(p, q, axis=-1).mean()


def largest_difference(reference, result):
    return np.abs(reference - result).max()


ORACLES = {
    "kl": kl,
    "top1": lambda a, b: np.mean(a.argmax(-1) != b.argmax(-1)),
    "cosine": lambda a, b: max(map(cosine, a, b)),
    largest_difference: largest_difference,
}


def real_error(oracle, model, policy, *args):
    return oracle(np.float64(model(*args)), np.float64(amp.autocast(policy=policy)(model)(*args)))


@pytest.mark.parametrize("metric", ORACLES)
def test_the_verdict_and_the_search_use_the_metric(metric):
    error = real_error(ORACLES[metric], offset_logits, amp.Policy("bf16"), X, W)
    report = amp.audit(offset_logits, X, W, dtype="bf16", metric=metric, rtol=error / 4)
    assert (report.passed, report.error) == (False, pytest.approx(error, rel=1e-3))
    assert [entry.op for entry in report.policy.sites] == ["subtract"]
    assert real_error(ORACLES[metric], offset_logits, report.policy, X, W) < error / 4
    assert amp.audit(offset_logits, X, W, dtype="bf16", metric=metric, rtol=error * 1.1).passed
    assert json.loads(report.to_json())["metric"] == getattr(metric, "__name__", metric)


@pytest.mark.parametrize("metric", ["kl", "top1", " KL"])
def test_the_default_tolerances_tell_changed_answers_from_healthy_rounding(metric):
    assert not amp.audit(offset_logits, X, W, dtype="bf16", metric=metric).passed
    assert amp.audit(np.matmul, X, W, dtype="bf16", metric=metric).passed


def test_l2_does_not_pass_changed_answers_in_silence():
    changed = real_error(ORACLES["top1"], offset_logits, amp.Policy("bf16"), X, W)
    report = amp.audit(offset_logits, X, W, dtype="bf16")
    assert f"argmax of output changes in {changed:.0%}" in str(report).splitlines()[0]
    assert json.loads(report.to_json())["outputs"][0]["argmax_changed"] == changed > 0.2
    named = amp.audit(lambda x, w: {"hidden": offset_logits(x, w)}, X, W, dtype="bf16")
    assert "argmax" not in str(named)


def test_kl_warns_of_changed_answers_unless_they_are_near_ties():
    def flat(x, w):
        return x @ w / 20 - 100

    twins = np.repeat(W[:, :50], 2, axis=1) + np.float32([0, 1e-4] * 50)
    for model, w, warns in [(flat, W, True), (np.matmul, twins, False)]:
        changed = real_error(ORACLES["top1"], model, amp.Policy("bf16"), X, w)
        report = amp.audit(model, X, w, dtype="bf16", metric="kl")
        assert (report.passed, changed > 0.3) == (True, True)
        assert (f"output changes in {changed:.0%}" in str(report).splitlines()[0]) == warns


def test_an_exception_in_16_bits_is_in_the_headline():
    def model(x, w):
        if not np.isfinite(h := x @ w).all():
            raise ValueError("it diverged")
        return h

    headline = str(amp.audit(model, X * 300, W * 300)).splitlines()[0]
    assert headline.endswith("(it stops with ValueError: it diverged).")


def test_kl_takes_probabilities_and_masked_logits():
    def masked(x, w):
        return np.where(np.arange(100) < 90, offset_logits(x, w), -np.inf)

    expected = real_error(kl, masked, amp.Policy("bf16"), X, W)
    for model in (masked, lambda x, w: amp.ops.softmax(masked(x, w))):
        report = amp.audit(model, X, W, dtype="bf16", metric="kl")
        assert report.error == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("metric", [*ORACLES, lambda reference, result: 0])
def test_no_metric_passes_an_overflow(metric):
    report = amp.audit(np.matmul, X * 300, W * 300, metric=metric)
    assert (report.error, report.findings[0].kind) == (np.inf, "overflow")


def test_each_output_is_held_to_the_metric_that_fits_it():
    def model(w, x):
        logits = x @ w
        return np.mean(logits**2), {"logits": logits, "cache": logits - 100}

    report = amp.audit(model, W, X, dtype="bf16", metric="top1", grad=True)
    outputs = json.loads(report.to_json())["outputs"]
    assert {x["name"]: x["metric"] for x in outputs} == {
        "output.0": "l2",
        "output.1.logits": "top1",
        "output.1.cache": "finite",
        "gradient": "l2",
    }
    assert report.passed


def test_a_gradient_fails_by_its_own_tolerance():
    def model(w, x):
        logits = x @ w
        return np.mean(np.cos(logits * 50)), logits

    report = amp.audit(model, W, X, dtype="bf16", metric="kl", grad=True)
    assert (report.passed, report.error < 5e-3) == (False, True)
    assert "relative L2 error" in str(report).splitlines()[0]


@pytest.mark.parametrize(
    ("model", "metric", "message"),
    [
        (np.matmul, "kld", "did you mean 'kl'"),
        (np.matmul, 3, "or a function"),
        (np.matmul, lambda a, b: -1, "cannot be negative"),
        (np.matmul, lambda a, b: a - b, "returns one number"),
        (np.matmul, lambda a, b: np.nan, "gives nan for output against itself"),
        (np.matmul, lambda a, b: np.mean(a.argmax(1) == b.argmax(1)), "gives 1 .* an accuracy"),
        (lambda x, w: (x @ w).sum(), "kl", "Return its logits"),
    ],
)
def test_a_bad_metric_is_named(model, metric, message):
    with pytest.raises((TypeError, ValueError), match=message):
        amp.audit(model, X, W, metric=metric)


def test_a_pass_that_uses_most_of_its_tolerance_has_a_caution():
    x, w = np.random.default_rng(0).normal(size=(2, 16, 16)).astype(np.float32)
    rounded = (x.astype(np.float16).astype(float) @ w.astype(np.float16)).astype(np.float16)
    error = np.linalg.norm(rounded - x @ w) / np.linalg.norm(x @ w)
    narrow, clear = (amp.audit(np.matmul, x, w, rtol=error * room) for room in (1.25, 4))
    assert narrow.passed
    assert "80% of the tolerance" in str(narrow)
    assert "of the tolerance" not in str(clear)
