"""A whole AdamW step, beside PyTorch's and the memory's bandwidth, and in each mode of weights.

Run: python -m benchmarks.optimizer
"""

import tracemalloc
from typing import Any

import numpy as np
import torch

import amp
from benchmarks.timing import Contender, compare, machine

CASES = {"64 arrays of 512x1024": (64, (512, 1024)), "2,000 of 16x16": (2000, (16, 16))}
MOVED = 2 + 14 + 14
"""For each parameter, a step reads the gradient for its norm. Then it reads the gradient, the
master weight and two moments, and writes those three and the 16-bit weight."""
STREAMED = 1 << 30
"""The bytes that are read or written to measure the memory's bandwidth."""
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


def streams() -> dict[str, Contender]:
    """Copy an array on all cores, as STREAM does, and negate one in place, which is faster."""
    source, target = torch.ones(2, STREAMED // 8)
    return {"copy": lambda: target.copy_(source), "in place": target.neg_}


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
    print(f"{'':24}{'amp ms':>9}{'torch ms':>10}{'ratio':>7}{'GB/s':>7}  share of the bandwidth")
    rng = np.random.default_rng(0)
    for name, (count, shape) in CASES.items():
        params = [rng.standard_normal(shape, np.float32) for _ in range(count)]
        grads = [rng.standard_normal(shape, np.float32).astype(np.float16) for _ in range(count)]
        contenders = {
            "amp": ours(params, grads),
            "torch": pytorch(params, grads),
            **streams(),
        }
        seconds = compare(contenders, rounds=15, burst=0.1)
        mine, theirs = seconds.pop("amp"), seconds.pop("torch")
        rate = MOVED * sum(p.size for p in params) / mine / 1e9
        rates = {kind: STREAMED / each / 1e9 for kind, each in seconds.items()}
        shares = ", ".join(f"{rate / x:.0%} of {x:.0f} GB/s ({kind})" for kind, x in rates.items())
        times = f"{mine * 1e3:9.2f}{theirs * 1e3:10.2f}{theirs / mine:7.2f}"
        print(f"{name:24}{times}{rate:7.1f}  {shares}")
    weight_modes(rng)


if __name__ == "__main__":
    main()
