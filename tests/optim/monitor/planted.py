"""One small regression, in NumPy and in PyTorch, into which a test plants a fault."""

import contextlib
from dataclasses import dataclass, field

import numpy as np

import amp


@dataclass
class Plan:
    dtype: str = "float16"
    steps: int = 120
    rate: float = 0.05
    scaler: object = "auto"
    loss_factor: float = 1.0
    batches: dict = field(default_factory=dict)
    """What the inputs of some steps are multiplied by."""
    gain_from: int = 10**9
    """From this step on, the hidden layer's output grows until it overflows float16."""
    root_from: int = 10**9
    """From this step on, the loss has a term whose gradient is infinite."""

    def data(self):
        rng = np.random.default_rng(0)
        for step in range(self.steps):
            x = rng.standard_normal((32, 16), np.float32)
            y = np.sin(x[:, :4]) + rng.standard_normal((32, 4), np.float32) / 4
            gain = 1e5 if step >= self.gain_from else 1.0
            yield x * np.float32(self.batches.get(step, 1)), y, gain, step >= self.root_from


def weights():
    rng = np.random.default_rng(1)
    shapes = {"first": (16, 64), "bias": (64,), "second": (64, 4)}
    return {name: rng.normal(0, 0.2, shape).astype(np.float32) for name, shape in shapes.items()}


def loss(p, x, y, gain, has_root, factor, xp=np):
    hidden = xp.clip(x @ p["first"] + p["bias"], 0, None)
    out = (hidden * gain) @ p["second"] / gain
    error = ((out - y) ** 2).mean()
    return factor * (error + xp.sqrt((out * 0).sum()) if has_root else error)


def in_numpy(plan, monitor, wrap=lambda f: f, **options):
    options |= {"dtype": plan.dtype, "scaler": plan.scaler, "monitor": monitor}
    opt, function = amp.MixedPrecision(amp.optim.SGD(plan.rate), weights(), **options), wrap(loss)
    with contextlib.suppress(amp.NonFiniteError):
        for batch in plan.data():
            opt.minimize(function, *batch, plan.loss_factor)
    return opt


def in_torch(plan, monitor):
    import torch

    from amp.interop.torch import wrap_optimizer

    dtype = getattr(torch, plan.dtype)
    p = {name: torch.nn.Parameter(torch.tensor(x, dtype=dtype)) for name, x in weights().items()}
    opt = wrap_optimizer(torch.optim.SGD(p.items(), plan.rate), scaler=plan.scaler, monitor=monitor)
    with contextlib.suppress(amp.NonFiniteError):
        for x, y, *rest in plan.data():
            batch = torch.tensor(x).to(dtype), torch.tensor(y)
            opt.zero_grad()
            opt.backward(loss(p, *batch, *rest, plan.loss_factor, torch))
            opt.step()
    return opt
