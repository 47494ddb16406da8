"""What an optimizer does in its closures, methods and hooks acts as it does in float32."""

import contextlib
import math

import pytest
import schedulefree
import torch
from torch import nn, optim

import amp
from amp.interop.torch import wrap_optimizer
from tests.interop.training.twins import BF16, HALF, Run, assert_as_in_float32, formats


class Sharpness(optim.Optimizer):
    """Steps on the gradient at a nearby point, like SAM, and uses `data` as older code does."""

    def __init__(self, params, calls_first=False):
        super().__init__(params, {})
        self.base, self.calls_first = optim.SGD(self.param_groups, lr=0.125), calls_first
        self.radius = 0.25

    @torch.no_grad()
    def ascend(self):
        for p in self.param_groups[0]["params"]:
            self.state[p]["start"] = p.data.clone()
            p.data.add_(p.grad, alpha=self.radius)
        self.zero_grad()

    def descend(self):
        for p in self.param_groups[0]["params"]:
            p.data = self.state[p]["start"]
        self.base.step()

    def step(self, closure):
        if self.calls_first:
            closure()
        self.ascend()
        closure()
        self.descend()


def on_squares(run, factor=1):
    return run.backward(*(torch.cat([run.w, run.b]) * factor).tolist())


@formats
@pytest.mark.parametrize("how", ["before", "twice", "methods"])
def test_an_optimizer_that_looks_at_two_points(dtype, how):
    def program(run):
        run.opt.radius = 0.5
        if how != "twice":
            on_squares(run)
        if how == "methods":
            run.opt.ascend(), on_squares(run), run.opt.descend()
        else:
            run.opt.step(lambda: on_squares(run))

    assert_as_in_float32(program, dtype, make=lambda params: Sharpness(params, how == "twice"))


def test_an_overflow_at_the_second_point_is_run_again_at_a_lower_scale():
    def program(run):
        on_squares(run)
        run.opt.step(lambda: on_squares(run, 1024))

    assert_as_in_float32(program, HALF, make=Sharpness)


def test_a_step_that_is_under_way_cannot_be_skipped_and_says_so():
    run = Run(BF16, Sharpness)
    on_squares(run)
    with pytest.raises(amp.NonFiniteError, match="has already moved the weights"):
        run.opt.step(lambda: on_squares(run, math.nan))


def test_a_method_that_steps_on_an_overflow_raises_and_keeps_the_weights():
    run = Run(HALF, Sharpness)
    run.backward(2000, 1, 1)
    with pytest.raises(amp.NonFiniteError, match=r"ascend\(\) moved the weights"):
        run.opt.ascend()
    assert run.w.tolist() == run.grouped()[0].tolist() == [1, -2]


@formats
@pytest.mark.parametrize("where", ["earlier", "closure"])
def test_a_bad_batch_skips_one_step_of_a_closure_and_halves_the_scale_once(dtype, where):
    run = Run(dtype)
    scale = run.opt.scale
    if where == "earlier":
        run.backward(math.nan, 1, 1)
    loss = run.opt.step(lambda: run.backward(1 if where == "earlier" else math.nan, 1, 1))
    assert math.isnan(loss.item()) == (where == "closure")
    assert (run.opt.skipped, run.opt.scale, run.w.tolist()) == (True, max(scale / 2, 1), [1, -2])
    run.opt.step(lambda: run.backward(8, 0, 0))
    assert run.w.tolist() == [0, -2]


@formats
@pytest.mark.parametrize("owner", ["opt", "inner"])
def test_a_schedule_free_optimizer_swaps_the_models_weights(dtype, owner):
    def program(run):
        seen = []
        for step in range(12):
            getattr(run, owner).train()
            run.opt.zero_grad()
            run.backward(1, -2, step)
            run.opt.train()  # as Hugging Face's trainer does for each micro-batch
            run.backward(1, 0, 0)
            run.opt.step()
            if step % 4 == 3:
                getattr(run, owner).eval()
                seen.append(run.w.detach().to(dtype, copy=True))
        return seen

    assert_as_in_float32(program, dtype, make=lambda p: schedulefree.AdamWScheduleFree(p, lr=0.1))


class Swapping(optim.SGD):
    @contextlib.contextmanager
    def doubled(self):
        weights = self.param_groups[0]["params"]
        torch._foreach_mul_([p.detach() for p in weights], 2)
        yield "inside"
        torch._foreach_div_([p.detach() for p in weights], 2)


def test_a_method_that_is_a_context_manager_acts_on_the_model():
    run = Run(BF16, Swapping)
    with run.opt.doubled() as value:
        assert (value, run.w.tolist()) == ("inside", [2, -4])
    assert run.w.tolist() == [1, -2]


@formats
@pytest.mark.parametrize("fused", [False, True])
def test_hooks_see_and_edit_the_model(dtype, fused):
    def program(run):
        seen = []

        def before(*_):
            seen.append(run.w.grad.clone())
            run.w.data[0] = 3

        def after(*_):
            seen.append(run.w.detach().clone())
            run.w.data.clamp_(min=-1)

        run.opt.register_step_pre_hook(before)
        handle = run.opt.register_step_post_hook(after)
        for _ in range(2):
            run.opt.zero_grad()
            run.backward(1, 2, 3)
            run.opt.step()
            handle.remove()
        return seen

    assert_as_in_float32(program, dtype, make=lambda p: optim.SGD(p, lr=0.125, fused=fused))


@formats
@pytest.mark.parametrize("through", ["model", "groups"])
@pytest.mark.parametrize("in_closure", [False, True])
def test_weights_are_edited_between_backward_and_step(dtype, through, in_closure):
    def program(run):
        def edit():
            run.backward(1, 2, 3)
            for p in run.model if through == "model" else run.grouped():
                p.data.mul_(0.5)

        run.opt.step(edit if in_closure else edit())

    assert_as_in_float32(program, dtype)


def test_a_loss_of_weights_that_were_edited_only_in_the_groups_is_noticed():
    run = Run(BF16)
    run.grouped()[0].data.zero_()
    with pytest.warns(RuntimeWarning, match="this loss is of the old weights"):
        run.backward(1, 1, 1)


def test_hooks_and_inputs_from_the_groups_reach_the_model():
    def program(run):
        run.grouped()[0].register_hook(lambda g: g * torch.tensor([2, 0], dtype=g.dtype))
        backward = run.opt.backward if run.is_wrapped else torch.Tensor.backward
        backward(run.w.sum() + run.b.sum(), inputs=run.grouped()[:1])
        run.opt.step()

    assert_as_in_float32(program, HALF)


def test_freezing_through_the_groups_freezes_the_model():
    def program(run):
        for is_trained in (False, True):
            run.grouped()[0].requires_grad = is_trained
            run.backward(1, 2, 3)
            run.opt.step()

    assert_as_in_float32(program, BF16)


def test_a_parameter_that_was_frozen_when_wrapped_adds_up_in_float32_once_thawed():
    w = nn.Parameter(torch.zeros(1, dtype=BF16), requires_grad=False)
    opt = wrap_optimizer(optim.SGD([w], lr=1))
    w.requires_grad_()
    for _ in range(512):
        (w.float().sum() / 512).backward()
    opt.step()
    assert w.item() == -1


def test_an_optimizer_that_keeps_the_parameters_elsewhere_is_refused():
    class Private(optim.Optimizer):
        def __init__(self, params):
            super().__init__(params, {})
            self.hidden = optim.SGD(params, lr=1)

        def step(self):
            self.hidden.step()

    run = Run(BF16, Private)
    run.backward(1, 1, 1)
    with pytest.raises(RuntimeError, match="holds them outside its param_groups"):
        run.opt.step()


OPTIMIZERS = {
    name: kind
    for name, kind in vars(optim).items()
    if isinstance(kind, type) and issubclass(kind, optim.Optimizer)
    if name not in ("Optimizer", "SparseAdam")
} | {"ScheduleFree": schedulefree.AdamWScheduleFree}


@formats
@pytest.mark.parametrize("kind", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_every_optimizer_tracks_its_float32_run(kind, dtype):
    x, y, start = torch.randn(64, 8).to(dtype), torch.randn(64, 4), torch.randn(8, 4).to(dtype)

    def train(dtype):
        w = nn.Parameter(start.to(dtype, copy=True))
        opt = kind([w], lr=1 if kind in (optim.LBFGS, optim.Adadelta) else 0.03)
        opt = opt if dtype == torch.float32 else wrap_optimizer(opt)

        def loss():
            return ((x.to(dtype) @ w).float() - y).square().mean()

        def closure():
            opt.zero_grad()
            getattr(opt, "backward", torch.Tensor.backward)(value := loss())
            return value

        getattr(opt, "train", int)()
        for _ in range(40):
            opt.step(closure)
        getattr(opt, "eval", int)()
        return loss().item()

    expected = train(torch.float32)
    assert expected < 0.98 * (x.float() @ start.float() - y).square().mean()
    assert train(dtype) == pytest.approx(expected, rel=0.01)
