"""The models in NumPy. The peers take their parameters and batches from here."""

from collections.abc import Callable
from typing import Any, NamedTuple

import gpt
import numpy as np

from benchmarks.models import attentions

GPT_SIZES = {
    "small": (8, 128, 256, 4, 4, 256),
    "long": (1, 2048, 256, 4, 4, 256),
    "gpt2": (1, 1024, 768, 12, 12, 50257),
    "odd": (7, 101, 228, 4, 3, 251),
}
"""These are the batch, time, width, heads, layers and vocabulary."""
SPELLINGS = {
    "einsum": attentions.by_einsum,
    "loop": attentions.by_loop,
    "op": attentions.by_op,
    "rotary": attentions.rotary_grouped,
}
"""Each of these models is the long GPT with another attention."""


class Workload(NamedTuple):
    architecture: str
    """This names the model's function in the peers' modules."""
    loss: Callable[..., Any]
    params: Any
    batch: tuple[Any, ...]


def workload(name: str) -> Workload:
    """Return a model by its name. A number names the long GPT at that time."""
    rng = np.random.default_rng(0)

    def matrix(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape, np.float32) / shape[0] ** 0.5

    if name in GPT_SIZES or name in SPELLINGS or name.isdigit():
        return _gpt(name, rng)
    if name == "mlp":
        sizes = [(784, 1024), (1024, 1024), (1024, 10)]
        layers = [{"w": matrix(*size), "b": np.zeros(size[1], np.float32)} for size in sizes]
        batch = rng.random((512, 784), np.float32), rng.integers(10, size=512)
        return Workload(name, mlp, layers, batch)
    if name == "llama":
        params = {key: matrix(384, 384) for key in "qkvo"}
        params |= {"gate": matrix(384, 1024), "up": matrix(384, 1024), "down": matrix(1024, 384)}
        params |= {key: np.ones(384, np.float32) for key in ("norm1", "norm2")}
        x = rng.standard_normal((4, 256, 384), np.float32)
        return Workload(name, llama, params, (x, *attentions.rotations(256, 384 // gpt.HEADS)))
    import digits_cnn

    trained, stats = digits_cnn.init(rng)
    trained = {key: x.astype(np.float32) for key, x in trained.items()}
    images = rng.random((digits_cnn.BATCH, 1, 8, 8), np.float32)
    labels = rng.integers(10, size=len(images))
    return Workload(name, digits_cnn.loss, trained, (stats, images, labels, rng))


def _gpt(name: str, rng: np.random.Generator) -> Workload:
    """Set the example's sizes and its attention. They are globals, so a process has one GPT."""
    sizes = GPT_SIZES.get(name, GPT_SIZES["long"])
    gpt.BATCH, gpt.TIME, gpt.WIDTH, gpt.HEADS, gpt.LAYERS, gpt.VOCAB = sizes
    gpt.TIME = int(name) if name.isdigit() else gpt.TIME
    vars(gpt).update(attention=SPELLINGS.get(name, gpt.attention))
    tokens = rng.integers(gpt.VOCAB, size=(2, gpt.BATCH, gpt.TIME))
    params = gpt.init(rng)
    if name != "rotary":
        return Workload("gpt", gpt.loss, params, tuple(tokens))
    for block in params["blocks"]:
        block["qkv"] = block["qkv"][:, : gpt.WIDTH + 2 * gpt.WIDTH // attentions.GROUP].copy()
    return Workload("rotary_gpt", gpt.loss, params, tuple(tokens))


def mlp(layers: list[dict[str, np.ndarray]], x: np.ndarray, labels: np.ndarray) -> np.ndarray:
    from amp import ops  # the peers' processes do not import amp

    for layer in layers[:-1]:
        x = np.maximum(x @ layer["w"] + layer["b"], 0)
    return ops.cross_entropy(x @ layers[-1]["w"] + layers[-1]["b"], labels)


def llama(p: dict[str, np.ndarray], x: np.ndarray, cos: np.ndarray, sin: np.ndarray) -> np.ndarray:
    def rms_norm(x: np.ndarray, gain: np.ndarray) -> np.ndarray:
        return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + 1e-6) * gain

    batch, time, _ = x.shape
    h = rms_norm(x, p["norm1"])
    q, k, v = ((h @ p[key]).reshape(batch, time, gpt.HEADS, -1).swapaxes(1, 2) for key in "qkv")
    q, k = attentions.rotate(q, cos, sin), attentions.rotate(k, cos, sin)
    scores = q @ k.mT / q.shape[-1] ** 0.5
    weights = gpt.softmax(np.where(np.tri(time, dtype=bool), scores, -np.inf))
    x = x + (weights @ v).swapaxes(1, 2).reshape(x.shape) @ p["o"]
    h = rms_norm(x, p["norm2"])
    gate = h @ p["gate"]
    return np.mean((x + (gate / (1 + np.exp(-gate)) * (h @ p["up"])) @ p["down"]) ** 2)
