"""What a trainer or an optimizer does around a step has the effect that it has in float32.

Each test runs one program twice: wrapped in 16 bits, and with plain PyTorch in float32. The
gradients are exact in 16 bits, so the masters must equal the float32 weights.
"""

import contextlib
import copy
import gc
import math
import pickle
import random

import pytest
import schedulefree
import torch
from torch import nn, optim
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import amp
from amp.interop.torch import wrap_optimizer

HALF, BF16 = torch.float16, torch.bfloat16
formats = pytest.mark.parametrize("dtype", [HALF, BF16], ids=str)


class Run:
    """A model of one 16-bit and one float32 weight, or its twin with no wrapper."""

    def __init__(self, dtype, make=lambda params: optim.SGD(params, lr=0.125)):
        self.is_wrapped = dtype != torch.float32
        self.w = nn.Parameter(torch.tensor([1.0, -2], dtype=dtype))
        self.b = nn.Parameter(torch.tensor([0.5]))
        self.model = nn.ParameterList([self.w, self.b])
        self.inner = self.opt = make(list(self.model))
        if self.is_wrapped:
            scaler = amp.LossScaler(64) if dtype == HALF else None
            self.opt = wrap_optimizer(self.inner, scaler=scaler)

    def backward(self, *gradient):
        loss = (torch.cat([self.w.float(), self.b]) * torch.tensor(gradient)).sum()
        self.opt.backward(loss) if self.is_wrapped else loss.backward()
        return loss

    def unscale(self):
        if self.is_wrapped:
            self.opt.unscale()

    def grouped(self):
        return [p for group in self.opt.param_groups for p in group["params"]]


def assert_as_in_float32(program, dtype, **options):
    low, wide = Run(dtype, **options), Run(torch.float32, **options)
    results = program(low), program(wide)
    torch.testing.assert_close(*results, check_dtype=False)
    low.opt.state_dict()
    for master, expected in zip(low.grouped(), wide.model, strict=True):
        torch.testing.assert_close(master.detach(), expected.detach())
    assert torch.equal(low.w, wide.w.to(dtype))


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


def two_weights(second=HALF):
    return [nn.Parameter(torch.zeros(1, dtype=dtype)) for dtype in (HALF, second)]


@pytest.mark.parametrize("second", [HALF, BF16, torch.float32], ids=str)
def test_one_backward_serves_two_wrappers(second):
    a, b = two_weights(second)
    first = wrap_optimizer(optim.SGD([a], lr=1), scaler=amp.LossScaler(8))
    other = wrap_optimizer(optim.SGD([b], lr=1))
    first.backward((a + 3 * b).sum())
    first.step(), other.step()
    assert (a.item(), b.item()) == (-1, -3)


def test_an_overflow_in_the_other_wrapper_lowers_the_scale_that_caused_it():
    a, b = two_weights()
    first, other = (wrap_optimizer(optim.SGD([p], lr=1)) for p in (a, b))
    first.backward(a.float().sum() / 4 + 3 * b.float().sum())
    first.step(), other.step()
    assert (first.scale, other.scale, other.skipped, b.item()) == (2**15, 2**16, True, 0)


@pytest.mark.parametrize("clips", [False, True])
def test_a_plain_optimizer_is_refused_gradients_that_carry_the_scale(clips):
    a, b = two_weights(torch.float32)
    first, plain = wrap_optimizer(optim.SGD([a]), scaler=amp.LossScaler(8)), optim.SGD([b], lr=1)
    first.backward((a + 3 * b).sum())
    if clips:
        clip_grad_norm_([b], 1)
    with pytest.raises(RuntimeError, match=r"carry the loss scale \(8\).*Wrap it too"):
        plain.step()
    plain.zero_grad(set_to_none=False)
    b.sum().backward()
    plain.step()
    assert b.item() == -1


def test_two_wrappers_of_one_parameter_share_its_master():
    w = nn.Parameter(torch.ones(1, dtype=HALF))
    scaler = amp.LossScaler(8)
    opts = [wrap_optimizer(optim.SGD([w], lr=2.0**-14), scaler=scaler) for _ in range(2)]
    for _ in range(64):
        opts[0].zero_grad()
        opts[0].backward(w.sum())
        for opt in opts:
            opt.step()
    assert w.item() == 1 - 2.0**-7


@pytest.mark.parametrize("is_dropped", [False, True])
def test_a_plain_optimizer_can_take_the_model_over(is_dropped):
    w = nn.Parameter(torch.ones(1, dtype=BF16))
    opt = wrap_optimizer(optim.SGD([w]))
    if is_dropped:
        del opt
        gc.collect()
    plain = optim.Adam([w], lr=0.25)
    for _ in range(2):
        plain.zero_grad()
        (w * torch.ones(1)).sum().backward()
        plain.step()
    assert (w.grad.dtype, w.item()) == (BF16, 0.5)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_has_its_own_masters(duplicate):
    run = Run(BF16)
    run.backward(2.0**-10, 0, 0)
    run.opt.step()
    twin = duplicate(run)
    twin.opt.zero_grad()
    twin.backward(8, 0, 0)
    twin.opt.step()
    assert (run.w[0].item(), twin.w[0].item()) == (1, -(2.0**-13))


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
