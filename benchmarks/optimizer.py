"""A whole AdamW step, beside PyTorch's fused one, and then in each way to keep the weights.

Run: python -m benchmarks.optimizer
"""

import tracemalloc
from typing import Any

import numpy as np
import torch

import amp
from benchmarks.timing import Contender, compare, machine

CASES = {"64 arrays of 512x1024": (64, (512, 1024), 2.2), "2,000 of 16x16": (2000, (16, 16), 1.0)}
SCALE = 1024.0
MODES = ("master", "kahan", "stochastic", "float32")


def ours(params: list[np.ndarray], grads: list[np.ndarray], **options: Any) -> Contender:
    scaler = amp.LossScaler(SCALE, incr_every_n_steps=10**9)
    opt = amp.MixedPrecision(amp.optim.AdamW(1e-3), params, scaler=scaler, **options)

    def step() -> None:
        assert opt.step(grads, scaled=True).applied

    return step


def pytorch(params: list[np.ndarray], grads: list[np.ndarray]) -> Contender:
    """Copy the gradients up, check them, update with the unscaling fused in, and copy down."""
    masters = [torch.tensor(p, requires_grad=True) for p in params]
    working = [p.detach().half() for p in masters]
    narrow_grads = [torch.from_numpy(g) for g in grads]
    wide_grads = [torch.zeros_like(p) for p in masters]
    for master, grad in zip(masters, wide_grads, strict=True):
        master.grad = grad
    opt = torch.optim.AdamW(masters, 1e-3, fused=True)
    scaler = torch.amp.GradScaler("cpu", SCALE, growth_interval=10**9)
    scaler.scale(torch.ones(()))

    def step() -> None:
        with torch.no_grad():
            torch._foreach_copy_(wide_grads, narrow_grads)
            scaler.step(opt)
            scaler.update()
            torch._foreach_copy_(working, masters)

    return step


def memory_floor(params: list[np.ndarray]) -> Contender:
    """Negate, in place, as many bytes as a step must write: 14 for each parameter."""
    return torch.from_numpy(np.ones(sum(p.size for p in params) * 14 // 4, np.float32)).neg_


def weight_modes(rng: np.random.Generator) -> None:
    """Bytes are all that the optimizer allocates and keeps; the gradients are the caller's."""
    params = [rng.standard_normal((512, 1024), np.float32) for _ in range(64)]
    print(f"\n{'32M parameters':24}{'bytes each':>11}{'ms':>8}")
    for dtype in ("float16", "bfloat16"):
        contenders, held = {}, {}
        for mode in MODES:
            grads = [p.astype("float32" if mode == "float32" else dtype) for p in params]
            tracemalloc.start()
            contenders[mode] = ours(params, grads, dtype=dtype, weights=mode)
            held[mode] = tracemalloc.get_traced_memory()[0] / sum(p.size for p in params)
            tracemalloc.stop()
        for mode, seconds in compare(contenders, burst=0.1).items():
            print(f"{f'{dtype}, {mode}':24}{held[mode]:11.1f}{seconds * 1e3:8.1f}")


def main() -> None:
    print(machine("torch"))
    print(f"{'':24}{'amp ms':>9}{'torch ms':>10}{'ratio':>7}{'target':>8}{'floor ms':>10}")
    rng = np.random.default_rng(0)
    for name, (count, shape, target) in CASES.items():
        params = [rng.standard_normal(shape, np.float32) for _ in range(count)]
        grads = [rng.standard_normal(shape, np.float32).astype(np.float16) for _ in range(count)]
        contenders = {
            "amp": ours(params, grads),
            "torch": pytorch(params, grads),
            "floor": memory_floor(params),
        }
        mine, theirs, floor = (t * 1e3 for t in compare(contenders, rounds=21, burst=0.1).values())
        print(f"{name:24}{mine:9.2f}{theirs:10.2f}{theirs / mine:7.2f}{target:8.1f}{floor:10.2f}")
    weight_modes(rng)


if __name__ == "__main__":
    main()
