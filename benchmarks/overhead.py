"""The cost of dispatching an op, and of `import amp`. Run: python -m benchmarks.overhead"""

import functools
import statistics
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

import amp
from benchmarks.timing import Contender, compare, machine

Model = Callable[[np.ndarray, np.ndarray], Any]


def recurrent(h: np.ndarray, w: np.ndarray) -> np.ndarray:
    """A mix of ops on arrays so small that the arithmetic is free."""
    for _ in range(50):
        h = np.tanh(h @ w + 0.5)
        h = (h - h.mean(axis=-1, keepdims=True))[::-1].reshape(4, 4).T * 0.5
    return h.sum()


def import_seconds() -> float:
    script = "import time; t = time.perf_counter(); import amp; print(time.perf_counter() - t)"
    runs = [subprocess.check_output([sys.executable, "-c", script]) for _ in range(9)]
    return statistics.median(map(float, runs))


def main() -> None:
    h, w = np.random.default_rng(0).random((2, 4, 4), np.float32)
    forward = amp.autocast("float16")(recurrent)
    variants: dict[str, Model] = {"forward": forward, "forward and backward": amp.grad(forward, 1)}
    contenders: dict[str, Contender] = {
        name: functools.partial(model, h, w) for name, model in variants.items()
    }
    times = compare(contenders, burst=0.1)
    print(machine())
    for name, model in variants.items():
        ops = len(amp.make_graph(model)(h, w).nodes)
        print(f"{name:22}{times[name] / ops * 1e6:6.1f} microseconds an op, over {ops} (target 15)")
    print(f"{'import amp':22}{import_seconds():6.2f} s, NumPy included (target 0.3)")


if __name__ == "__main__":
    main()
