"""The int8 matmul beside `torch._int_mm`, and what each recipe adds to a step of the GPT.

Run: python -m benchmarks.recipes
"""

import functools

import gpt
import numpy as np
import torch

import amp
from amp.base.recipes import ROUNDINGS
from benchmarks.timing import compare, machine

SHAPES = ((32, 768, 3072), (512, 768, 3072), (512, 3072, 768), (1024, 1024, 1024))


def integer_products() -> None:
    """Our time includes quantising the left operand and scaling the sums. PyTorch's has neither."""
    print(f"{'M, K, N':22}{'int8 ms':>9}{'torch ms':>9}{'ratio':>8}{'bf16 ms':>9}{'ratio':>8}")
    rng, product = np.random.default_rng(0), amp.autocast("bfloat16")(lambda x, w: x @ w)
    for m, k, n in SHAPES:
        x, w = (rng.standard_normal(size).astype("bfloat16") for size in ((m, k), (k, n)))
        packed = amp.ops.pack_int8(w)
        left, right = torch.from_numpy(amp.ops.pack_int8(x.T).codes), torch.from_numpy(packed.codes)
        ours, wide, *theirs = compare(
            {
                "int8": functools.partial(product, x, packed),
                "bfloat16": functools.partial(product, x, w),
                "by columns": functools.partial(torch._int_mm, left, right.T),
                "by rows": functools.partial(torch._int_mm, left, right.T.contiguous()),
            },
            rounds=3,
        ).values()
        row = f"{ours * 1e3:9.2f}{min(theirs) * 1e3:9.2f}{min(theirs) / ours:8.2f}"
        print(f"{f'{m}, {k}, {n}':22}{row}{wide * 1e3:9.2f}{wide / ours:8.2f}", flush=True)


def training_steps() -> None:
    print(f"\n{'A step of the GPT':22}{'ms':>9}{'ratio':>8}  (target: at most 1.5)")
    rng = np.random.default_rng(0)
    params, tokens = gpt.init(rng), rng.integers(gpt.VOCAB, size=(gpt.BATCH, gpt.TIME))
    steps = {}
    for recipe in ("none", *ROUNDINGS):
        loss = amp.compile(amp.autocast("bfloat16", matmul=recipe)(gpt.loss))
        opt = amp.MixedPrecision(amp.optim.AdamW(1e-5), params, dtype="bfloat16")
        steps[recipe] = functools.partial(opt.minimize, loss, tokens, tokens)
    seconds = compare(steps, burst=0.2)
    for recipe, time in seconds.items():
        print(f"{recipe:22}{time * 1e3:9.1f}{time / seconds['none']:8.2f}")


def main() -> None:
    print(machine("torch"))
    integer_products()
    training_steps()


if __name__ == "__main__":
    main()
