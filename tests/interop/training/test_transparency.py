"""What a trainer does to gradients around a step has the effect that it has in float32."""

import math
import random

import pytest
import torch
from torch import nn, optim
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import amp
from amp.interop.torch import wrap_optimizer
from tests.interop.training.twins import BF16, HALF, Run, assert_as_in_float32, formats


def replace_with_masked(params):
    for p in params:
        p.grad = p.grad * (p.grad > 0)


EDITS = {
    "norm": lambda params: clip_grad_norm_(params, 0.5),
    "value": lambda params: clip_grad_value_(params, 1.25),
    "data": lambda params: [p.grad.data.clamp_(-1, 1) for p in params],
    "replace": replace_with_masked,
    "drop": lambda params: setattr(params[0], "grad", None),
    "decay": lambda params: [p.grad.add_(p.detach(), alpha=0.25) for p in params],
}


@formats
@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
@pytest.mark.parametrize("in_closure", [False, True])
@pytest.mark.parametrize("through", ["model", "groups"])
def test_gradients_are_edited_after_unscale(dtype, edit, in_closure, through):
    def program(run):
        params = list(run.model) if through == "model" else run.grouped()

        def last():
            run.backward(3, -4, 1)
            run.unscale()
            edit(params)

        run.backward(1, 2, 0.5)
        run.opt.step(last if in_closure else last())

    assert_as_in_float32(program, dtype)


@formats
def test_edits_through_the_model_and_the_groups_compose(dtype):
    def program(run):
        run.backward(3, -4, 12)
        run.unscale(), run.unscale()
        norms = clip_grad_norm_(run.grouped(), 6.5), clip_grad_norm_(run.model, 1)
        run.opt.step()
        return norms

    assert_as_in_float32(program, dtype)


@pytest.mark.parametrize("edit", ["norm", "value", "data", "decay"])
def test_an_edit_under_the_scale_is_noticed(edit):
    run = Run(HALF)
    run.backward(3, -4, 1)
    assert run.w.grad.tolist() == [3 * 64, -4 * 64]
    EDITS[edit](list(run.model))
    with pytest.warns(RuntimeWarning, match=r"optimizer\.unscale\(\) first"):
        run.opt.step()


@pytest.mark.parametrize("what", ["an earlier micro-batch", "the whole model", "a tiny term"])
def test_an_edit_that_the_last_norm_does_not_show_is_noticed(what):
    run, extra = Run(HALF), nn.Parameter(torch.ones(1))
    run.opt.backward((run.w.sum() + extra.sum()) * 4)
    if what == "an earlier micro-batch":
        clip_grad_norm_(run.model, 1)
        run.backward(1, 1, 1)
    elif what == "the whole model":
        run.unscale()
        clip_grad_norm_([run.w, extra], 1)
    else:
        run.w.grad.add_(run.w.detach(), alpha=1e-3)
    with pytest.warns(RuntimeWarning, match="while they carried the loss scale"):
        run.opt.step()


@pytest.mark.parametrize("unscales", [False, True])
def test_grad_carries_the_scale_through_a_step_until_unscale(unscales):
    run = Run(HALF)
    run.backward(1, 2, 3)
    if unscales:
        run.unscale()
    run.opt.step()
    assert run.w.grad.tolist() == ([1, 2] if unscales else [64, 128])


@formats
@pytest.mark.parametrize("kind", [optim.SGD, optim.SparseAdam])
def test_sparse_gradients_are_unscaled_and_clipped(dtype, kind):
    tables = [nn.Embedding.from_pretrained(torch.ones(3, 2), False, sparse=True) for _ in "ab"]
    plain = kind(tables[0].parameters(), lr=0.25)
    scaler = amp.LossScaler(64)
    opt = wrap_optimizer(
        kind(tables[1].to(dtype).parameters(), lr=0.25), scaler=scaler, clip_norm=2
    )
    (tables[0](torch.tensor([0, 2])).sum()).backward()  # This has the norm 2 that clipping gives.
    for ids in ([0], [2]):
        opt.backward(tables[1](torch.tensor(ids)).float().sum() * 4)
    plain.step(), opt.step()
    assert opt.grad_norm == 8
    assert torch.equal(tables[1].weight, tables[0].weight.to(dtype))


def test_state_is_found_by_the_models_parameter():
    def program(run):
        for _ in range(2):
            run.opt.zero_grad()
            run.backward(1, 2, 3)
            run.opt.step()
            seen = run.opt.state[run.w]["momentum_buffer"]
            del run.opt.state[run.w]
        return seen, run.w in run.grouped()[:1], (run.grouped()[0] == run.w).tolist()

    assert_as_in_float32(program, BF16, make=lambda p: optim.SGD(p, lr=0.125, momentum=0.5))


def test_a_layout_that_changes_after_wrapping_is_followed():
    def train(is_late):
        torch.manual_seed(0)
        model, x = nn.Conv2d(3, 4, 2).to(BF16), torch.randn(2, 3, 4, 4, dtype=BF16)
        opt = wrap_optimizer(optim.AdamW(model.parameters(), lr=0.1, fused=True))
        model.to(memory_format=torch.channels_last if is_late else torch.contiguous_format)
        opt.backward(model(x).float().sum())
        opt.step()
        return model.weight

    assert torch.equal(train(True), train(False))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:`torch.jit.script_method` is deprecated")
def test_step_may_be_given_to_torch_compile():
    def program(run):
        for _ in range(2):
            run.opt.zero_grad()
            run.backward(1, 2, 3)
            torch.compile(lambda: run.opt.step(), backend="aot_eager")()

    assert_as_in_float32(program, HALF)


@pytest.mark.parametrize("unscales", [False, True])
def test_clipping_by_value_does_not_hide_an_overflow(unscales):
    run = Run(HALF)
    run.backward(2000, 1, 1)
    if unscales:
        run.unscale()
    clip_grad_value_(run.model, 1)
    run.opt.step()
    assert (run.opt.skipped, run.opt.scale, run.w.tolist()) == (True, 32, [1, -2])


def test_unscaled_gradients_do_not_underflow_again():
    w = nn.Parameter(torch.zeros(1, dtype=HALF))
    opt = wrap_optimizer(optim.SGD([w], lr=1))
    opt.backward(w.float().sum() * 2.0**-30)
    opt.unscale()
    assert w.grad.item() == 2.0**-30


@formats
@pytest.mark.parametrize("plain", [False, True])
def test_micro_batches_add_up_in_float32(dtype, plain):
    w = nn.Parameter(torch.zeros(1, dtype=dtype))
    opt = wrap_optimizer(optim.SGD([w], lr=1), scaler=None if plain else "auto")
    for _ in range(4096):
        loss = w.float().sum() / 4096
        loss.backward() if plain else opt.backward(loss)
    opt.step()
    assert w.item() == -1


@formats
@pytest.mark.parametrize("set_to_none", [False, True])
@pytest.mark.parametrize("owner", ["model", "opt", "inner"])
def test_any_zero_grad_clears_the_sum_and_a_nan_loss(dtype, set_to_none, owner):
    def program(run):
        for first in (1, math.nan):
            run.backward(first, 2, 3), run.backward(1, 1, 1)
            getattr(run, owner).zero_grad(set_to_none)
            run.backward(4, 0, -1)
            run.opt.step()

    assert_as_in_float32(program, dtype)


@formats
def test_gradients_that_are_not_cleared_add_to_the_next_step(dtype):
    def program(run):
        for _ in range(3):
            run.backward(1, 2, 3)
            run.opt.step()

    assert_as_in_float32(program, dtype)


def test_gradients_that_were_assigned_are_stepped_on():
    def program(run):
        for closure in (None, lambda: None, lambda: None):
            run.w.grad, run.b.grad = torch.ones_like(run.w), torch.ones(1)
            run.opt.step(closure)

    assert_as_in_float32(program, BF16)


def test_a_plain_backward_onto_scaled_gradients_is_refused():
    run = Run(HALF)
    run.backward(1, 1, 1)
    run.w.sum().backward()
    with pytest.raises(RuntimeError, match=r"optimizer\.backward\(loss\)"):
        run.opt.step()


def test_autograd_grad_leaves_the_scaled_sum_alone():
    run = Run(HALF)
    run.backward(1, 2, 3)
    assert torch.autograd.grad(run.w.sum(), run.w)[0].tolist() == [1, 1]
    assert run.w.grad.tolist() == [64, 128]
    run.opt.step()
    assert run.w.tolist() == [0.875, -2.25]


@formats
@pytest.mark.parametrize("seed", range(40))
def test_a_random_training_program(dtype, seed):
    def program(run):
        rng, norms = random.Random(seed), []
        if run.is_wrapped and run.opt.scaler:
            run.opt.scaler.incr_every_n_steps = 3

        def backward():
            run.backward(*(rng.randint(-8, 8) / 8 for _ in range(3)))

        def edit():
            run.unscale()
            params = rng.choice([list(run.model), run.grouped()])
            if all(p.grad is not None for p in params):
                norms.append(clip_grad_norm_(params, math.inf))
                EDITS[rng.choice(["norm", "value", "data", "replace"])](params)

        def clear():
            getattr(run, rng.choice(["model", "opt", "inner"])).zero_grad(rng.random() < 0.5)

        def play(most):
            for action in rng.choices([backward, backward, edit, clear], k=rng.randint(0, most)):
                action()
                if action is clear:
                    backward()

        def closure():
            play(2)
            backward()
            play(2)

        for _ in range(8):
            if rng.random() < 0.5:
                closure()
                run.opt.step()
            else:
                clear(), backward()
                run.opt.step(closure)
        return norms

    assert_as_in_float32(program, dtype, make=lambda p: optim.SGD(p, lr=0.125, momentum=0.5))


@pytest.mark.slow
@formats
def test_a_compiled_model_accumulates_as_an_eager_one(dtype):
    def gradient(wrap):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 1)).to(dtype)
        opt, run = wrap_optimizer(optim.SGD(model.parameters())), wrap(model)
        for x in torch.randn(4, 3, 4, dtype=dtype):
            opt.backward(run(x).float().mean() / 64)
        return [p.grad for p in model.parameters()]

    compiled = gradient(lambda model: torch.compile(model, backend="aot_eager"))
    torch.testing.assert_close(compiled, gradient(lambda model: model), rtol=0, atol=0)
