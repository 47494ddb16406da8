import copy
import io
import json
import math

import pytest
import torch
from torch import nn, optim

import amp
from amp.interop.torch import wrap_optimizer
from tests.interop.training import released
from tests.numerics import DATA

HALF, BF16 = torch.float16, torch.bfloat16


def weight(values, dtype=HALF):
    return nn.Parameter(torch.tensor(values, dtype=dtype))


def step(opt, w, gradient):
    opt.zero_grad()
    opt.backward((w.float() * torch.as_tensor(gradient)).sum())
    opt.step()


def master(opt, i=0):
    return opt.state_dict()["amp"]["masters"][i]


@pytest.mark.parametrize("dtype", [HALF, BF16])
@pytest.mark.parametrize(
    "kind",
    ["SGD", "Adam", "AdamW", "Adagrad", "Adadelta", "Adafactor", "NAdam", "RMSprop", "Rprop"],
)
def test_masters_follow_the_same_optimizer_in_float32(kind, dtype):
    start = torch.randn(3, 4).to(dtype)
    low, wide = nn.Parameter(start.clone()), nn.Parameter(start.float())
    opt = wrap_optimizer(getattr(optim, kind)([low], lr=1e-3))
    reference = getattr(optim, kind)([wide], lr=1e-3)
    schedules = [optim.lr_scheduler.StepLR(o, 3, 0.5) for o in (opt, reference)]
    for _ in range(10):
        wide.grad = (torch.rand(3, 4) - 0.5).to(dtype).float()
        step(opt, low, wide.grad)
        reference.step()
        for schedule in schedules:
            schedule.step()
    assert torch.equal(master(opt), wide)
    assert torch.equal(low, wide.to(dtype))
    assert opt.scale == (2**16 if dtype == HALF else 1)


def test_the_scale_moves_as_grad_scalers_does():
    w, twin = weight([1.0]), weight([1.0], torch.float32)
    opt = wrap_optimizer(optim.SGD([w], 0.1), scaler=amp.LossScaler(256, incr_every_n_steps=3))
    reference, scaler = optim.SGD([twin], 0.1), torch.amp.GradScaler("cpu", 256, growth_interval=3)
    for gradient in [1, math.inf, 1, 1, 1, 1, math.nan, math.inf, 1]:
        step(opt, w, gradient)
        reference.zero_grad()
        scaler.scale((twin * gradient).sum()).backward()
        scaler.step(reference)
        scaler.update()
        assert (opt.scale, opt.skipped) == (scaler.get_scale(), gradient != 1)
        assert torch.equal(master(opt), twin)


def test_a_gradient_too_small_for_float16_is_learnt_from():
    w = weight([0.0])
    step(opt := wrap_optimizer(optim.SGD([w], lr=1)), w, 1e-8)
    assert master(opt).item() == pytest.approx(-1e-8, rel=1e-3)


def test_clipping_comes_after_unscaling_and_covers_float32_parameters():
    a, b, unused = weight([0.0]), weight([0.0], torch.float32), weight([1.0])
    opt = wrap_optimizer(optim.SGD([a, b, unused], 1), scaler=amp.LossScaler(1024), clip_norm=1)
    opt.backward((3 * a + 4 * b).sum())
    opt.step()
    assert [opt.grad_norm, master(opt).item(), b.item()] == pytest.approx([5, -0.6, -0.8])
    assert unused.item() == 1


def test_backward_calls_accumulate():
    w = weight([0.0])
    opt = wrap_optimizer(optim.SGD([w], lr=1), scaler=amp.LossScaler(1024))
    for gradient in (0.5, 1.5):
        opt.backward((w * gradient).sum() / 2)
    opt.step()
    assert w.item() == -1


def test_endless_nans_leave_the_weights_and_end_in_an_error():
    w = weight([1.0])
    opt = wrap_optimizer(optim.Adam([("head.w", w)]))
    for _ in range(16 + 49):
        step(opt, w, math.nan)
    with pytest.raises(amp.NonFiniteError, match=r"'head\.w'.*cannot fall"):
        step(opt, w, math.nan)
    assert (w.item(), opt.scale, len(opt.state)) == (1, 1, 0)


def test_an_unscaled_backward_is_refused():
    w = weight([1.0])
    opt = wrap_optimizer(optim.SGD([w], lr=1))
    w.sum().backward()
    with pytest.raises(RuntimeError, match=r"optimizer\.backward\(loss\)"):
        opt.step()
    assert w.item() == 1


@pytest.mark.parametrize("dtype", [HALF, BF16])
def test_a_resumed_run_is_the_same_bit_for_bit(dtype):
    def start():
        model = nn.Linear(3, 3).to(dtype)
        scaler = amp.LossScaler(incr_every_n_steps=4)
        opt = wrap_optimizer(optim.AdamW(model.parameters()), scaler=scaler)
        return model, opt, optim.lr_scheduler.OneCycleLR(opt, 1e-2, total_steps=30)

    def train(model, opt, schedule):
        for _ in range(10):
            opt.zero_grad()
            opt.backward(model(torch.ones(3, dtype=dtype)).square().sum())
            opt.step()
            schedule.step()

    train(*(first := start()))
    torch.save([part.state_dict() for part in first], file := io.BytesIO())
    for part, state in zip(second := start(), torch.load(io.BytesIO(file.getvalue())), strict=True):
        part.load_state_dict(state)
    for run in (first, second):
        train(*run)
    for key in ("amp", "state"):
        torch.testing.assert_close(
            *(r[1].state_dict()[key] for r in (first, second)), rtol=0, atol=0
        )
    assert first[1].state_dict()["state"][0]["exp_avg"].dtype == torch.float32


def test_version_1_loads():
    w = weight([0.0], BF16)
    opt = wrap_optimizer(optim.SGD([w], lr=1), scaler=amp.LossScaler())
    own = {
        "version": 1,
        "masters": {0: torch.tensor([1.001])},
        "scaler": {"scale": 8.0, "good_steps": 5, "bad_steps": 0},
        "futile_skips": 0,
    }
    opt.load_state_dict(optim.SGD([w], lr=2).state_dict() | {"amp": own})
    assert opt.state_dict()["amp"] == own
    assert (w.item(), opt.param_groups[0]["lr"]) == (1, 2)


def test_the_state_of_another_model_changes_nothing():
    w = weight([1.0, 2.0])
    opt, other = (wrap_optimizer(optim.SGD([p], lr)) for p, lr in ((w, 1), (weight([5.0]), 2)))
    with pytest.raises(ValueError, match=r"shape \(1,\), but now has .* \(2,\)"):
        opt.load_state_dict(other.state_dict())
    assert (w.tolist(), opt.param_groups[0]["lr"]) == ([1, 2], 1)


def test_weights_written_after_wrapping_are_not_undone():
    w = weight([1.0, 1.0], BF16)
    step(opt := wrap_optimizer(optim.SGD([w], lr=1e-3)), w, 1.0)
    w.data[0] = 7
    step(opt, w, 1.0)
    assert master(opt).tolist() == pytest.approx([6.999, 0.998])


def test_a_scheduler_made_before_wrapping_works_through_a_skip():
    w = weight([0.0])
    schedule = optim.lr_scheduler.ExponentialLR(inner := optim.SGD([w], lr=1), 0.5)
    opt = wrap_optimizer(inner)
    for _ in range(2):  # the first overflows
        step(opt, w, 1.0)
        schedule.step()
    assert w.item() == -0.5


def test_lbfgs_runs_its_closure_again_after_an_overflow():
    w, target = weight([0.0, 0.0]), torch.tensor([3.0, -2])
    opt = wrap_optimizer(optim.LBFGS([w]))

    def closure():
        opt.backward(loss := (w - target).square().sum())
        return loss

    assert opt.step(closure).item() == 13
    assert w.tolist() == [3, -2]
    assert opt.scale < 2**16


def test_sparse_gradients_a_later_group_and_a_copy():
    table, late = nn.Embedding(3, 2, sparse=True).to(BF16), weight([1.0], BF16)
    before = table.weight.detach().float()
    opt = wrap_optimizer(optim.SGD(table.parameters(), lr=1))
    opt.add_param_group({"params": [late], "lr": 0.5})
    with pytest.raises(ValueError, match="more than one"):
        opt.add_param_group({"params": [late]})
    table, twin, opt = copy.deepcopy((table, late, opt))
    opt.backward(table(torch.tensor([1, 1])).sum() + twin.sum())
    opt.step()
    torch.testing.assert_close(master(opt), before - torch.tensor([[0], [2], [0]]))
    assert (twin.item(), late.item()) == (0.5, 1)


def test_bad_arguments_are_named():
    inner = optim.SGD([weight([1.0])])
    with pytest.raises(TypeError, match="scaler must be"):
        wrap_optimizer(inner, scaler=1024)
    with pytest.raises(ValueError, match="clip_norm"):
        wrap_optimizer(inner, clip_norm=0)
    for wrapped in (wrap_optimizer(inner), inner):
        with pytest.raises(ValueError, match="wrapped already"):
            wrap_optimizer(wrapped)


def test_two_optimizers_that_share_a_loss_and_a_scaler_each_get_true_gradients():
    scaler, weights = amp.LossScaler(4, incr_every_n_steps=1), [weight([0.0]), weight([0.0])]
    opts = [wrap_optimizer(optim.SGD([w], lr=1), scaler=scaler) for w in weights]
    loss = (weights[0] + 3 * weights[1]).sum()
    for opt, w in zip(opts, weights, strict=True):
        opt.backward(loss, inputs=[w], retain_graph=True)
    for opt in opts:
        opt.step()
    assert [w.item() for w in weights] == [-1, -3]


def test_a_model_that_is_narrowed_after_wrapping_is_refused():
    model = nn.Linear(1, 1)
    opt = wrap_optimizer(optim.SGD(model.parameters(), lr=1))
    opt.backward(model.half().weight.sum())
    with pytest.raises(RuntimeError, match="became 16-bit after wrap_optimizer"):
        opt.step()


def test_a_state_dict_of_the_first_release_resumes_as_it_did_there():
    (values, saved), expected = json.loads((DATA / "state_dict_v1.json").read_text())
    weights, opt = released.start()
    weights[1].data = torch.tensor(values[1])
    saved["state"] = {
        int(i): {name: torch.tensor(x) for name, x in state.items()}
        for i, state in saved["state"].items()
    }
    saved["amp"]["masters"] = {int(i): torch.tensor(x) for i, x in saved["amp"]["masters"].items()}
    opt.load_state_dict(saved)
    released.train(weights, opt, range(released.STEPS // 2, released.STEPS))
    found = released.snapshot(weights, opt)
    assert (found[0], found[1]["state"], found[1]["amp"]) == (
        expected[0],
        *(expected[1][key] for key in ("state", "amp")),
    )
