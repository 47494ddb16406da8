"""Casts against PyTorch's: `python -m benchmarks.casts`.

Ours allocates its result. PyTorch gets the better of `.to()` and `.copy_()` into a ready buffer.
"""

import numpy as np
import torch

from amp import backends
from amp.base.formats import BFLOAT16, FLOAT16, FLOAT32
from amp.primitives.elementwise import cast
from benchmarks import timing

SIZES = (2**14, 2**16, 2**18, 2**20, 2**22, 2**25)
DIRECTIONS = ((FLOAT32, FLOAT16), (FLOAT16, FLOAT32), (FLOAT32, BFLOAT16), (BFLOAT16, FLOAT32))
TARGET = 0.9


def measure(values: np.ndarray, source: np.dtype, target: np.dtype) -> tuple[float, float]:
    """Our seconds, and PyTorch's."""
    tensor = torch.tensor(values).to(getattr(torch, source.name))
    buffer = torch.empty(values.size, dtype=getattr(torch, target.name))
    with backends.use("cpu") as cpu:
        x = cpu.run(cast, (values,), {}, source)
        seconds = timing.compare(
            {
                "amp": lambda: cpu.run(cast, (x,), {}, target),
                "to": lambda: tensor.to(buffer.dtype),
                "copy_": lambda: buffer.copy_(tensor),
            },
            rounds=7,
        )
    return seconds["amp"], min(seconds["to"], seconds["copy_"])


def main() -> None:
    print(timing.machine("torch"))
    print(f"{'cast':<22}{'elements':>12}{'amp us':>10}{'torch us':>10}{'speed-up':>10}")
    values = np.random.default_rng(0).standard_normal(max(SIZES), np.float32)
    ratios = []
    for source, target in DIRECTIONS:
        for size in SIZES:
            ours, theirs = measure(values[:size], source, target)
            ratios.append(theirs / ours)
            label = f"{source} -> {target}"
            print(f"{label:<22}{size:>12,}{ours * 1e6:>10.1f}{theirs * 1e6:>10.1f}", end="")
            print(f"{ratios[-1]:>10.2f}")
    print(f"Worst speed-up: {min(ratios):.2f} (target {TARGET})")


if __name__ == "__main__":
    main()
