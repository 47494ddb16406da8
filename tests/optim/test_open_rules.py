"""RMSprop, Adagrad and Muon against PyTorch's, and a user's own rule."""

import dataclasses
import inspect

import numpy as np
import pytest
import torch
from transformers import get_cosine_schedule_with_warmup

import amp
from amp.optim import SGD, Adagrad, Adam, Custom, Lookahead, ModelAverage, Muon, RMSprop
from tests.numerics import relative_l2
from tests.optim.runs import MODES

CASES = [
    (RMSprop, {}),
    (RMSprop, {"alpha": 0.9, "momentum": 0.8, "centered": True, "weight_decay": 0.1, "eps": 1e-3}),
    (Adagrad, {}),
    (Adagrad, {"lr": 0.1, "lr_decay": 0.2, "weight_decay": 0.1, "initial_accumulator_value": 2.0}),
    (Muon, {}),
    (Muon, {"lr": 0.02, "nesterov": False, "ns_steps": 3, "adjust_lr_fn": "match_rms_adamw"}),
]


def matrices(seed):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape, np.float32) for shape in [(24, 8), (8, 24), (16, 16)]]


@pytest.mark.parametrize("kind", [RMSprop, Adagrad, Muon])
def test_the_defaults_are_pytorchs(kind):
    theirs = inspect.signature(getattr(torch.optim, kind.__name__)).parameters
    ours = dataclasses.asdict(kind())
    assert ours == {name: theirs[name].default for name in ours}


@pytest.mark.parametrize(("kind", "settings"), CASES)
def test_the_weights_follow_pytorchs(kind, settings, backend):
    twins = [torch.nn.Parameter(torch.tensor(x)) for x in matrices(0)]
    reference = getattr(torch.optim, kind.__name__)(twins, **settings)
    opt = amp.MixedPrecision(kind(**settings), matrices(0), clip_norm=20)
    for step in range(1, 11):
        for twin, g in zip(twins, matrices(step), strict=True):
            twin.grad = torch.tensor(g)
        torch.nn.utils.clip_grad_norm_(twins, 20)
        reference.step()
        assert opt.step([g * np.inf for g in matrices(step)], scaled=False).skipped
        opt.step([g * opt.scale for g in matrices(step)], scaled=True)
    # A sum in another order flips a bfloat16 rounding in Muon, which the iteration magnifies.
    for start, master, twin in zip(matrices(0), opt.master, twins, strict=True):
        error = relative_l2(master - start, twin.detach().numpy() - start)
        assert error < (5e-3 if kind is Muon else 1e-5)


def test_no_decay_spares_a_parameter():
    opt = amp.MixedPrecision(Muon(0.5), [np.ones((2, 2)), np.ones((2, 2))], no_decay="1")
    opt.step([None, None], scaled=False)
    assert [x[0, 0] for x in opt.master] == [np.float32(0.95), 1]


def test_muon_names_what_is_no_matrix():
    with pytest.raises(ValueError, match=r"only matrices, and not 'b'\. Give those another rule"):
        amp.MixedPrecision(Muon(), {"w": np.ones((2, 2)), "b": np.ones(2)})


def adam_state(weight):
    return {"moments": (np.zeros_like(weight), np.zeros(weight.shape)), "calls": 0, "unused": None}


def adam_update(weight, gradient, state, step):
    assert (weight.dtype, gradient.dtype, state["calls"]) == (np.float32, np.float32, step)
    mean, square = state["moments"]
    mean += 0.1 * (gradient - mean)
    square += 0.001 * (gradient**2 - square)
    unbiased = mean / (1 - 0.9 ** (step + 1)), square / (1 - 0.999 ** (step + 1))
    new = weight - 0.01 * unbiased[0] / (np.sqrt(unbiased[1]) + 1e-8)
    return new, state | {"calls": state["calls"] + 1}


def train(rule, steps, start=0, checkpoint=None, **options):
    params = {"layers": matrices(0), "bias": np.zeros(3), "gain": 2.0}
    opt = amp.MixedPrecision(rule, params, clip_norm=5, **options)
    if start:
        opt.load(checkpoint)
    for step in range(start, steps):
        gain = np.nan if step == 3 else 1.0
        opt.step({"layers": matrices(step + 1), "bias": np.ones(3), "gain": gain}, scaled=False)
    return opt


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: ModelAverage(Lookahead(x, k=2))])
def test_a_users_adam_is_adam(wrap, backend):
    own, built_in = (train(wrap(x), 8) for x in (Custom(adam_state, adam_update), Adam(0.01)))
    for name in ("master", "averaged")[: 1 + hasattr(own, "averaged")]:
        for got, expected in zip(
            *(getattr(x, name)["layers"] for x in (own, built_in)), strict=True
        ):
            np.testing.assert_allclose(got, expected, atol=1e-6)
    assert own.master["gain"] == pytest.approx(built_in.master["gain"], abs=1e-6)


@pytest.mark.parametrize(("dtype", "weights"), MODES)
def test_a_users_rule_is_stored_and_rounded_as_any_other(dtype, weights):
    descent = Custom(lambda w: None, lambda w, g, state, step: (w - g / 1024, None))
    own, built_in = (train(x, 8, dtype=dtype, weights=weights) for x in (descent, SGD(1 / 1024)))
    for got, expected in zip(own.params["layers"], built_in.params["layers"], strict=True):
        np.testing.assert_allclose(got.astype(float), expected.astype(float), rtol=1e-6)


@pytest.mark.parametrize(
    "rule",
    [
        Custom(adam_state, adam_update),
        RMSprop(momentum=0.9, centered=True),
        {"layers.0": ModelAverage(Muon()), "layers": Lookahead(Adam()), "*": Adagrad(lr_decay=0.1)},
    ],
)
def test_a_resumed_run_is_the_same_bit_for_bit(rule, tmp_path):
    train(rule, 5, accumulate=2).save(tmp_path / "half")
    train(rule, 12, 5, tmp_path / "half", accumulate=2).save(tmp_path / "resumed")
    train(rule, 12, accumulate=2).save(tmp_path / "whole")
    assert (tmp_path / "resumed").read_bytes() == (tmp_path / "whole").read_bytes()


def test_a_checkpoint_of_another_rule_is_refused(tmp_path):
    train(Custom(adam_state, adam_update), 1).save(tmp_path / "saved")
    with pytest.raises(ValueError, match="it lacks 'state/"):
        train(Custom(np.zeros_like, adam_update), 1, 1, tmp_path / "saved")


def spoil(weight, gradient, state, step):
    state += 1
    return weight / 0 if weight.size == 3 else weight + 1, state


@pytest.mark.filterwarnings("ignore:divide by zero")
@pytest.mark.parametrize(
    ("update", "error", "message"),
    [
        (spoil, amp.NonFiniteError, "inf or a NaN for 'b', at step 0"),
        (lambda w, g, s, n: (w + 1, s + [1, 2][w.size]), IndexError, "out of range"),
        (lambda w, g, s, n: w, TypeError, r"must return \(weight, state\)"),
        (lambda w, g, s, n: (w.sum(), s), ValueError, r"shape \(\) for 'a', which has \(1,\)"),
        (lambda w, g, s, n: (w, [s]), ValueError, "differs from that of the state from init"),
        (lambda w, g, s, n: (w, s.sum()), ValueError, "shapes stay as they start"),
        (lambda w, g, s, n: (w, np.full(w.shape, 2**24 + 1)), ValueError, "float32 cannot hold"),
        (lambda w, g, s, n: (w, "s"), TypeError, "must hold real arrays"),
    ],
)
def test_a_rule_that_fails_is_named_and_changes_nothing(update, error, message, tmp_path):
    rules = {"c": SGD(1), "*": Custom(np.zeros_like, update)}
    params = {"a": np.ones(1), "b": np.ones(3), "c": np.ones(2)}
    (opt := amp.MixedPrecision(rules, params)).save(tmp_path / "before")
    with pytest.raises(error, match=message):
        opt.step(params, scaled=False)
    opt.save(tmp_path / "after")
    assert (tmp_path / "before").read_bytes() == (tmp_path / "after").read_bytes()


@pytest.mark.parametrize("warmup", [0, 7])
def test_warmup_cosine_is_the_schedule_of_transformers(warmup):
    theirs = get_cosine_schedule_with_warmup(torch.optim.SGD([torch.ones(1)]), warmup, 40)
    ours = amp.optim.warmup_cosine(3, warmup, 40)
    assert list(map(ours, range(41))) == pytest.approx(
        [3 * theirs.lr_lambdas[0](n) for n in range(41)]
    )
    with pytest.raises(ValueError, match=f"total must be at least {warmup + 1}"):
        amp.optim.warmup_cosine(3, warmup, warmup)
