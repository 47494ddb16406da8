"""Other ways to write the example GPT's causal attention. Each can stand in for `gpt.attention`."""

import gpt
import numpy as np

GROUP = 2
"""With grouped queries, this many query heads share a head of keys and values."""


def by_einsum(x: np.ndarray, qkv: np.ndarray, out: np.ndarray) -> np.ndarray:
    batch, time, _ = x.shape
    q, k, v = (part.reshape(batch, time, gpt.HEADS, -1) for part in np.split(x @ qkv, 3, -1))
    scores = np.einsum("bthd,bshd->bhts", q, k) * q.shape[-1] ** -0.5
    weights = gpt.softmax(np.where(np.tri(time, dtype=bool), scores, -np.inf))
    return np.einsum("bhts,bshd->bthd", weights, v).reshape(x.shape) @ out


def by_loop(x: np.ndarray, qkv: np.ndarray, out: np.ndarray) -> np.ndarray:
    mask = (1 - np.tri(x.shape[1], dtype=np.float32)) * -1e10
    heads = zip(*(np.split(part, gpt.HEADS, -1) for part in np.split(x @ qkv, 3, -1)), strict=True)
    attended = [gpt.softmax(q @ k.mT / q.shape[-1] ** 0.5 + mask) @ v for q, k, v in heads]
    return np.concatenate(attended, -1) @ out


def by_op(x: np.ndarray, qkv: np.ndarray, out: np.ndarray) -> np.ndarray:
    from amp import ops  # the peers' processes do not import amp

    q, k, v = (_heads(part, x.shape[-1] // gpt.HEADS) for part in np.split(x @ qkv, 3, -1))
    return ops.attention(q, k, v, causal=True).swapaxes(1, 2).reshape(x.shape) @ out


def rotary_grouped(x: np.ndarray, qkv: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Attend as Llama does. `qkv` has fewer columns for the keys and values than for queries."""
    _, time, width = x.shape
    features = width // gpt.HEADS
    cos, sin = rotations(time, features)
    parts = np.split(x @ qkv, [width, width + width // GROUP], -1)
    q, k, v = (_heads(part, features) for part in parts)
    q, k = rotate(q, cos, sin), rotate(k, cos, sin)
    k, v = np.repeat(k, GROUP, 1), np.repeat(v, GROUP, 1)
    mask = np.triu(np.full((time, time), -np.inf, np.float32), 1)
    weights = gpt.softmax(q @ k.mT / features**0.5 + mask)
    return (weights @ v).swapaxes(1, 2).reshape(x.shape) @ out


def rotations(time: int, features: int) -> np.ndarray:
    """Return the cosines and the sines of rotary positions."""
    angles = np.outer(np.arange(time), 1e4 ** -np.linspace(0, 1, features // 2, endpoint=False))
    return np.array([np.cos(angles), np.sin(angles)], np.float32)


def rotate(x: np.ndarray, cos: np.ndarray, sin: np.ndarray) -> np.ndarray:
    a, b = np.split(x, 2, -1)
    return np.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def _heads(x: np.ndarray, features: int) -> np.ndarray:
    return x.reshape(*x.shape[:2], -1, features).swapaxes(1, 2)
