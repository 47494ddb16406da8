"""A pretrained Llama, such as SmolLM2, in plain NumPy. It is called as examples/gpt2.py's is."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gpt2 import Position, fetch, softmax
from safetensors.numpy import load_file

import amp


def rotate(x: np.ndarray, cos: np.ndarray, sin: np.ndarray) -> np.ndarray:
    first, second = np.split(x, 2, axis=-1)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def linear(x: np.ndarray, weight: Any) -> Any:
    """An array has a row for each output, as it is stored. A packed weight is its transpose."""
    return x @ (weight.T if isinstance(weight, np.ndarray) else weight)


@dataclass
class Llama:
    embedding: np.ndarray
    layers: list[dict[str, Any]]
    gain: np.ndarray
    cos: np.ndarray
    sin: np.ndarray
    epsilon: float
    head: Any = None
    """The embedding as a packed weight, if it has been packed."""

    def __call__(self, tokens: np.ndarray, cache: np.ndarray, start: Position = 0) -> np.ndarray:
        """The logits that follow each of `tokens`, given a cache of the `start` before them."""
        new, (heads, length, depth) = len(tokens), cache.shape[2:]
        here = slice(start, start + new)
        cos, sin = self.cos[here], self.sin[here]
        visible = np.arange(length) <= start + np.arange(new)[:, None]
        x = self.embedding[tokens].astype(np.float32)
        for w, (keys, values) in zip(self.layers, cache, strict=True):
            h = self.norm(x, w["input_layernorm"])
            q, k, v = (
                linear(h, w[f"{n}_proj"]).reshape(new, -1, depth).swapaxes(0, 1) for n in "qkv"
            )
            keys[:, here], values[:, here] = rotate(k, cos, sin), v
            q = rotate(q, cos, sin).reshape(heads, -1, new, depth)  # a group for each key head
            scores = q @ keys[:, None].mT / math.sqrt(depth)
            mixed = softmax(np.where(visible, scores, -np.inf)) @ values[:, None]
            x = x + linear(mixed.transpose(2, 0, 1, 3).reshape(new, -1), w["o_proj"])
            h = self.norm(x, w["post_attention_layernorm"])
            gate, up = linear(h, w["gate_proj"]), linear(h, w["up_proj"])
            x = x + linear(gate / (1 + np.exp(-gate)) * up, w["down_proj"])
        return linear(self.norm(x, self.gain), self.head or self.embedding)

    def pack(self) -> None:
        """Hold each matrix of a product in int8."""
        self.head = amp.ops.pack_int8(self.embedding.T)
        for layer in self.layers:
            layer |= {key: amp.ops.pack_int8(x.T) for key, x in layer.items() if x.ndim == 2}

    def norm(self, x: np.ndarray, gain: np.ndarray) -> np.ndarray:
        return x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + self.epsilon) * gain

    def empty_cache(self, length: int) -> np.ndarray:
        depth = 2 * self.cos.shape[1]
        heads = len(self.layers[0]["k_proj"]) // depth
        return np.zeros((len(self.layers), 2, heads, length, depth), self.embedding.dtype)


def load(name: str, dtype: str) -> Llama:
    """Load a model with tied embeddings and unscaled rotary positions, and cast it to `dtype`."""
    config = json.loads(Path(fetch(name, "config.json")).read_bytes())
    tensors = {k: x.astype(dtype) for k, x in load_file(fetch(name, "model.safetensors")).items()}
    layers = [
        {key.split(".")[-2]: x for key, x in tensors.items() if f".layers.{i}." in key}
        for i in range(config["num_hidden_layers"])
    ]
    depth = config["hidden_size"] // config["num_attention_heads"]
    theta = config.get("rope_parameters", config)["rope_theta"]
    speeds = theta ** -(np.arange(0, depth, 2) / depth)
    angles = np.outer(np.arange(config["max_position_embeddings"]), speeds)
    cos, sin = np.cos(angles).astype(dtype), np.sin(angles).astype(dtype)
    embedding, gain = tensors["model.embed_tokens.weight"], tensors["model.norm.weight"]
    return Llama(embedding, layers, gain, cos, sin, config["rms_norm_eps"])
