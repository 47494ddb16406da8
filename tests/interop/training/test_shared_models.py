"""A model may have two wrappers, a plain optimizer beside one, or a copy."""

import copy
import gc
import pickle

import pytest
import torch
from torch import nn, optim
from torch.nn.utils import clip_grad_norm_

import amp
from amp.interop.torch import wrap_optimizer
from tests.interop.training.twins import BF16, HALF, Run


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
