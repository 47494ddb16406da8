"""Every matmul of the GPT's step against PyTorch's: `python -m benchmarks.matmul [dtype ...]`.

Both sides get the same views that the model makes, and allocate their results.
"""

import argparse
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from amp import backends
from amp.base.formats import parse_format
from amp.primitives.linalg import matmul
from benchmarks import timing

BATCH, TIME, WIDTH, HEADS, VOCAB = 8, 128, 256, 4, 256
TARGET = 0.9


def products(new: Callable[..., Any]) -> Iterator[tuple[str, Any, Any]]:
    """The step's products, forward and backward, over arrays or tensors made by `new(*shape)`."""
    layers = {
        "qkv": new(WIDTH, 3 * WIDTH),
        "out": new(WIDTH, WIDTH),
        "up": new(WIDTH, 4 * WIDTH),
        "down": new(4 * WIDTH, WIDTH),
        "logits": new(VOCAB, WIDTH).mT,
    }
    for name, w in layers.items():
        x, g = (new(BATCH, TIME, width) for width in w.shape)
        yield name, x, w
        yield f"{name}, grad x", g, w.mT
        yield f"{name}, grad w", x.reshape(BATCH * TIME, -1).mT, g.reshape(BATCH * TIME, -1)

    qkv = new(BATCH, TIME, 3, HEADS, WIDTH // HEADS)
    q, k, v = (qkv[:, :, i].swapaxes(1, 2) for i in range(3))
    scores = new(BATCH, HEADS, TIME, TIME)
    g = new(BATCH, TIME, HEADS, WIDTH // HEADS).swapaxes(1, 2)
    yield "scores", q, k.mT
    yield "scores, grad q", scores, k
    yield "scores, grad k", q.mT, scores
    yield "values", scores, v
    yield "values, grad weights", g, v.mT
    yield "values, grad v", scores.mT, g


def measure(name: str, arrays: list[Any], tensors: list[Any]) -> float:
    """Prints a row, and returns our speed-up."""
    (x, y), dtype = arrays, arrays[0].dtype
    with backends.use("cpu") as cpu:
        seconds = timing.compare(
            {
                "amp": lambda: cpu.run(matmul, arrays, {}, dtype),
                "torch": lambda: tensors[0] @ tensors[1],
            },
            rounds=3 if dtype == np.float16 else 9,  # PyTorch's float16 can take seconds
        )
    ours, theirs = seconds["amp"], seconds["torch"]
    rate = 2 * x.size * y.shape[-1] / ours / 1e9
    print(f"{name:<22}{f'{x.shape} @ {y.shape}':<40}{rate:>8.0f}", end="")
    print(f"{ours * 1e3:>9.3f}{theirs * 1e3:>10.3f}{theirs / ours:>10.2f}")
    return theirs / ours


def table(dtype: np.dtype) -> None:
    rng = np.random.default_rng(0)
    arrays = products(lambda *shape: rng.standard_normal(shape).astype(dtype))
    tensors = products(lambda *shape: torch.randn(shape).to(getattr(torch, dtype.name)))
    print(f"\n{dtype.name:<62}{'GFLOP/s':>8}{'amp ms':>9}{'torch ms':>10}{'speed-up':>10}")
    ratios = [
        measure(name, ours, theirs)
        for (name, *ours), (_, *theirs) in zip(arrays, tensors, strict=True)
    ]
    target = f" (target {TARGET})" if dtype.name == "bfloat16" else ""
    print(f"Worst speed-up: {min(ratios):.2f}{target}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dtypes", nargs="*", default=["bfloat16", "float32", "float16"])
    dtypes = [parse_format(name) for name in parser.parse_args().dtypes]
    print(timing.machine("torch"))
    for dtype in dtypes:
        table(dtype)


if __name__ == "__main__":
    main()
