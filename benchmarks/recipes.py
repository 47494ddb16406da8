"""The int8 matmul beside `torch._int_mm`, and what each recipe adds to a step of the GPT.

Run: python -m benchmarks.recipes
"""

from functools import partial

import gpt
import numpy as np
import torch

import amp
from amp.base.recipes import ROUNDINGS
from benchmarks.timing import compare, machine

SHAPES = ((32, 768, 3072), (512, 768, 3072), (512, 3072, 768), (1024, 1024, 1024))


def linear_in_torch(x: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Do all that our product does: quantise each row, multiply, and scale the sums."""
    steps = x.abs().amax(1, keepdim=True).float() / 127
    left = (x * (1 / steps.clamp(min=1e-12))).round().to(torch.int8)
    return (torch._int_mm(left, codes) * (steps * scales)).to(x.dtype)


def integer_products() -> None:
    """Print each peer's time over ours. A bare `_int_mm` neither quantises nor scales."""
    print(f"{'M, K, N':22}{'int8 ms':>9}{'_int_mm':>9}{'same work':>11}{'our bf16':>10}")
    product = amp.compile(amp.autocast("bfloat16")(lambda x, w: x @ w))
    rng, linear = np.random.default_rng(0), torch.compile(linear_in_torch, dynamic=False)
    for m, k, n in SHAPES:
        x, w = (rng.standard_normal(size).astype("bfloat16") for size in ((m, k), (k, n)))
        packed, floats = amp.ops.pack_int8(w), torch.from_numpy(x.astype(np.float32)).bfloat16()
        left, right = torch.from_numpy(amp.ops.pack_int8(x.T).codes), torch.from_numpy(packed.codes)
        scales = torch.from_numpy(packed.scale / 127)
        contenders = {"int8": partial(product, x, packed), "bfloat16": partial(product, x, w)}
        for layout, codes in (("columns", right.T), ("rows", right.T.contiguous())):
            contenders[f"bare, by {layout}"] = partial(torch._int_mm, left, codes)
            contenders[f"whole, by {layout}"] = partial(linear, floats, codes, scales)
        ours, wide, *theirs = compare(contenders, rounds=21).values()
        bare, whole = min(theirs[::2]) / ours, min(theirs[1::2]) / ours
        row = f"{ours * 1e3:9.2f}{bare:9.2f}{whole:11.2f}{wide / ours:10.2f}"
        print(f"{f'{m}, {k}, {n}':22}{row}", flush=True)


def training_steps() -> None:
    print(f"\n{'A step of the GPT':22}{'ms':>9}{'ratio':>8}  (target: at most 1.5)")
    rng = np.random.default_rng(0)
    params, tokens = gpt.init(rng), rng.integers(gpt.VOCAB, size=(gpt.BATCH, gpt.TIME))
    steps = {}
    for recipe in ("none", *ROUNDINGS):
        loss = amp.compile(amp.autocast("bfloat16", matmul=recipe)(gpt.loss))
        opt = amp.MixedPrecision(amp.optim.AdamW(1e-5), params, dtype="bfloat16")
        steps[recipe] = partial(opt.minimize, loss, tokens, tokens)
    seconds = compare(steps, rounds=21, burst=0.2)
    for recipe, time in seconds.items():
        print(f"{recipe:22}{time * 1e3:9.1f}{time / seconds['none']:8.2f}")


def main() -> None:
    print(machine("torch"))
    integer_products()
    training_steps()


if __name__ == "__main__":
    main()
