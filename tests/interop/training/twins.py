"""Run one program twice: wrapped in 16 bits, and with plain PyTorch in float32.

The gradients are exact in 16 bits, so the masters must equal the float32 weights.
"""

import pytest
import torch
from torch import nn, optim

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
