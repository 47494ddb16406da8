"""What `amp.recompute` saves and costs on a 12-layer GPT. Run: python -m benchmarks.recompute"""

import functools
from collections.abc import Callable
from typing import Any

import gpt
import numpy as np
from train_gpt import activation_bytes

import amp
from benchmarks.timing import compare, machine


def block(x: np.ndarray, p: dict[str, Any]) -> np.ndarray:
    x = x + gpt.attention(gpt.layer_norm(x, **p["norm1"]), p["qkv"], p["out"])
    return x + gpt.gelu(gpt.layer_norm(x, **p["norm2"]) @ p["up"]) @ p["down"]


def loss(layer: Callable[..., np.ndarray], params: Any, tokens: Any, targets: Any) -> np.ndarray:
    x = params["tokens"][tokens] + params["positions"]
    for p in params["blocks"]:
        x = layer(x, p)
    return amp.ops.cross_entropy(gpt.layer_norm(x, **params["norm"]) @ params["tokens"].T, targets)


def main() -> None:
    gpt.LAYERS, rng = 12, np.random.default_rng(0)
    params = amp.MixedPrecision(amp.optim.SGD(0), gpt.init(rng), dtype="bfloat16").params
    arguments = params, *rng.integers(gpt.VOCAB, size=(2, gpt.BATCH, gpt.TIME))
    print(f"{machine()}\n{'bfloat16':10}{'ms':>16}{'ratio':>7}{'MiB kept':>18}{'ratio':>7}")
    for mode, wrap in (("eager", lambda f: f), ("compiled", amp.compile)):
        losses = {
            name: wrap(amp.autocast("bfloat16")(functools.partial(loss, layer)))
            for name, layer in (("stored", block), ("recomputed", amp.recompute(block)))
        }
        steps = {name: functools.partial(amp.grad(f), *arguments) for name, f in losses.items()}
        slow, slower = (1e3 * seconds for seconds in compare(steps, rounds=5).values())
        more, less = (activation_bytes(f, *arguments) / 2**20 for f in losses.values())
        speed = f"{slow:8.0f}{slower:8.0f}{slower / slow:7.2f}"
        print(f"{mode:10}{speed}{more:9.1f}{less:9.1f}{more / less:7.1f}")
    print("Without and with it. Targets: at most 1.45 times the time, for a quarter of the memory.")


if __name__ == "__main__":
    main()
