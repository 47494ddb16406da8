"""The models in NumPy. The peers take their parameters and batches from here."""

from collections.abc import Callable
from typing import Any, NamedTuple

import gpt
import numpy as np

from amp import ops

HEADS = gpt.HEADS
GPT_SIZES = {
    "gpt": {},
    "odd gpt": {"BATCH": 7, "TIME": 101, "WIDTH": 228, "LAYERS": 3, "VOCAB": 251},
    "deep gpt": {"LAYERS": 10 * gpt.LAYERS},
    "wide gpt": {"BATCH": 10 * gpt.BATCH},
}


class Workload(NamedTuple):
    loss: Callable[..., Any]
    params: Any
    batch: tuple[Any, ...]


def workload(name: str) -> Workload:
    rng = np.random.default_rng(0)

    def matrix(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape, np.float32) / shape[0] ** 0.5

    if name in GPT_SIZES:
        vars(gpt).update(GPT_SIZES[name])
        tokens = rng.integers(gpt.VOCAB, size=(2, gpt.BATCH, gpt.TIME))
        return Workload(gpt.loss, gpt.init(rng), tuple(tokens))
    if name == "mlp":
        sizes = [(784, 1024), (1024, 1024), (1024, 10)]
        layers = [{"w": matrix(*size), "b": np.zeros(size[1], np.float32)} for size in sizes]
        return Workload(
            mlp, layers, (rng.random((512, 784), np.float32), rng.integers(10, size=512))
        )
    if name == "llama":
        params = {key: matrix(384, 384) for key in "qkvo"}
        params |= {"gate": matrix(384, 1024), "up": matrix(384, 1024), "down": matrix(1024, 384)}
        params |= {key: np.ones(384, np.float32) for key in ("norm1", "norm2")}
        angles = np.outer(np.arange(256), 1e4 ** -np.linspace(0, 1, 48, endpoint=False))
        x = rng.standard_normal((4, 256, 384), np.float32)
        return Workload(llama, params, (x, *np.array([np.cos(angles), np.sin(angles)], np.float32)))
    import digits_cnn

    trained, stats = digits_cnn.init(rng)
    trained = {key: x.astype(np.float32) for key, x in trained.items()}
    images = rng.random((digits_cnn.BATCH, 1, 8, 8), np.float32)
    return Workload(
        digits_cnn.loss, trained, (stats, images, rng.integers(10, size=len(images)), rng)
    )


def mlp(layers: list[dict[str, np.ndarray]], x: np.ndarray, labels: np.ndarray) -> np.ndarray:
    for layer in layers[:-1]:
        x = np.maximum(x @ layer["w"] + layer["b"], 0)
    return ops.cross_entropy(x @ layers[-1]["w"] + layers[-1]["b"], labels)


def llama(p: dict[str, np.ndarray], x: np.ndarray, cos: np.ndarray, sin: np.ndarray) -> np.ndarray:
    def rms_norm(x: np.ndarray, gain: np.ndarray) -> np.ndarray:
        return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + 1e-6) * gain

    def rotate(x: np.ndarray) -> np.ndarray:
        a, b = np.split(x, 2, -1)
        return np.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

    batch, time, _ = x.shape
    h = rms_norm(x, p["norm1"])
    q, k, v = ((h @ p[key]).reshape(batch, time, HEADS, -1).swapaxes(1, 2) for key in "qkv")
    scores = rotate(q) @ rotate(k).mT / q.shape[-1] ** 0.5
    weights = gpt.softmax(np.where(np.tri(time, dtype=bool), scores, -np.inf))
    x = x + (weights @ v).swapaxes(1, 2).reshape(x.shape) @ p["o"]
    h = rms_norm(x, p["norm2"])
    gate = h @ p["gate"]
    return np.mean((x + (gate / (1 + np.exp(-gate)) * (h @ p["up"])) @ p["down"]) ** 2)
