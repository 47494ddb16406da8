"""A verdict and a fix must hold beyond the inputs and the roundings that the search saw."""

import json

import numpy as np
import pytest

import amp
from tests.numerics import relative_l2

EYE = np.eye(2, dtype=np.float32)


def two_projections(a, b):
    first = a @ (EYE * 1000)
    second = b @ (EYE * 1000)
    return amp.ops.rms_norm(first), amp.ops.rms_norm(second)


def batch(a, b):
    return EYE * a, EYE * b


def test_a_fix_is_verified_on_the_batches_that_the_search_did_not_see():
    report = amp.audit(two_projections, batches=[batch(1, 1), batch(100, 1), batch(90, 2)])
    assert json.loads(report.to_json())["fix"]["held_out"] == [0]
    assert "did not see 1 of the 3 batches" in str(report)
    assert "one batch" in str(amp.audit(two_projections, *batch(100, 1)))


def test_a_batch_on_which_the_fix_fails_joins_the_search():
    batches = [batch(100, 1), batch(1, 100)]
    report = amp.audit(two_projections, batches=batches)
    assert "needed every batch" in str(report)
    fixed = amp.autocast(policy=report.policy)(two_projections)
    for arguments in batches:
        np.testing.assert_allclose(fixed(*arguments), [EYE * 2**0.5] * 2, rtol=1e-2)


def deep_model(layers, width):
    """Each layer is a function of its own, so each is a site, and all add the same error."""
    rng = np.random.default_rng(0)
    scope = {f"w{i}": np.linalg.qr(rng.standard_normal((width, width)))[0] for i in range(layers)}
    for i in range(layers):
        exec(f"def layer{i}(h): return h @ w{i}", scope)

    def model(h):
        for i in range(layers):
            h = scope[f"layer{i}"](h)
        return h

    return model


@pytest.mark.parametrize("seed", range(4))
def test_sites_that_only_fit_the_noise_are_not_offered_as_the_cause(seed):
    model = deep_model(40, 8)
    seen, *unseen = np.random.default_rng(seed).standard_normal((21, 2, 8), np.float32)
    rtol = amp.audit(model, seen).error * 0.9
    report = amp.audit(model, seen, rtol=rtol)
    assert "spread out" in str(report)
    fixed = amp.autocast(policy=report.policy)(model)
    assert np.mean([relative_l2(fixed(x), model(x)) < rtol for x in unseen]) >= 0.9


def test_a_harmful_mask_is_found_behind_another_overflow():
    def model(x, mask):
        scores = amp.ops.rms_norm(x @ (EYE * 1000)) @ EYE
        return amp.ops.softmax(np.tanh(scores) + mask)

    report = amp.audit(model, EYE * 100, np.full(2, -1e9, np.float32))
    assert [finding.op for finding in report.findings] == ["add", "matmul"]


TIMES = 1.7e9 + np.arange(4.0)


@pytest.mark.parametrize("decorate", [lambda f: f, amp.autocast("float16")])
@pytest.mark.parametrize(
    ("model", "op", "kind"),
    [
        (lambda t: (t - t[0])[None] @ np.ones((4, 1)), "subtract", "cancellation"),
        (lambda t: np.sin(t)[None] @ np.ones((4, 1)), "sin", "precision"),
        (lambda t: np.log(t**5), "power", "overflow"),
    ],
)
def test_float64_inputs_that_float32_destroys_are_a_finding(model, op, kind, decorate):
    report = amp.audit(decorate(model), TIMES)
    assert (report.passed, report.policy) == (False, None)
    assert [(finding.op, finding.kind) for finding in report.findings] == [(op, kind)]
    assert "needs float64" in str(report)


def test_the_advice_for_float64_inputs_works():
    def model(t):
        with amp.autocast(enabled=False):
            elapsed = t - t[0]
        return elapsed[None] @ np.ones((4, 1))

    assert amp.audit(model, TIMES).passed
    assert amp.autocast(model)(TIMES) == 6


def test_a_float64_input_does_not_leave_16_bit_weights_unchecked():
    w = np.full((2, 2), 300, np.float16)
    report = amp.audit(lambda x, w: x * (w @ w), np.ones((2, 2)), w)
    assert (report.status, report.findings[0].op) == ("failed", "matmul")


def test_a_frozen_cache_is_written_and_gets_no_gradient():
    def loss(p):
        p["cache"][:] = p["w"] @ p["w"]
        return p["cache"].sum()

    params = {"w": np.arange(1.0, 5).reshape(2, 2), "cache": np.zeros((2, 2))}
    report = amp.audit(loss, params, grad=True, frozen=["cache"])
    assert (report.passed, [x.name for x in report.given.errors]) == (
        True,
        ["output", "gradient w"],
    )
    with pytest.raises(ValueError, match="only with grad"):
        amp.audit(loss, params, frozen=["cache"])


def test_a_batch_that_is_given_twice_is_not_unseen():
    twice = amp.audit(two_projections, batches=[batch(100, 1), batch(100, 1)])
    assert (twice.status, twice.held_out, "did not see" in str(twice)) == ("failed", [], False)
    batches = [batch(100, 1), batch(100, 1), batch(90, 1), batch(90, 1)]
    assert amp.audit(two_projections, batches=batches).held_out == [2]


@pytest.mark.parametrize("steps", [3, 6, 40, 200])
def test_the_loss_scale_leaves_room_for_a_gradient_that_is_summed_over_steps(steps):
    def loss(w, xs):
        return sum((x @ w).sum() for x in xs)

    report = amp.audit(loss, EYE, np.ones((steps, 1, 2), np.float32), grad=True)
    # Each step adds the scale to the weight's float16 gradient.
    assert (report.passed, report.loss_scale) == (True, 2 ** np.floor(np.log2(65504 / steps)))


def test_few_runs_show_that_gradients_overflow_at_every_scale():
    def loss(w, xs):
        return sum((x @ w).sum() for x in xs)

    report = amp.audit(loss, EYE, np.full((200, 1, 2), 500, np.float32), grad=True)
    assert not report.passed  # The gradient is 100,000.
    assert report.runs < 20
