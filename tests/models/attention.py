"""A transformer encoder in einsums, with dataclass and namedtuple parameters and a padding mask."""

from collections import namedtuple
from dataclasses import dataclass

import numpy as np

LayerNorm = namedtuple("LayerNorm", ["scale", "offset"])
Heads = namedtuple("Heads", ["query", "key", "value", "output"])


@dataclass
class Encoder:
    embedding: np.ndarray
    heads: Heads
    norm: LayerNorm
    classifier: np.ndarray
    pad_id: int = 0


def positional_encoding(length, depth):
    position = np.arange(length)[:, np.newaxis]
    div_term = np.exp(np.arange(0, depth, 2) * -(np.log(10000.0) / depth))
    pe = np.zeros((length, depth))
    pe[:, 0::2] = np.sin(position * div_term)
    pe[:, 1::2] = np.cos(position * div_term)
    return pe


def layer_norm(p, x):
    return p.scale * (x - x.mean(-1, keepdims=True)) / (x.std(-1, keepdims=True) + 1e-6) + p.offset


def softmax(x, axis=-1):
    x = np.exp(x - x.max(axis, keepdims=True))
    return x / x.sum(axis, keepdims=True)


def attend(p, x, mask):
    q = np.einsum("btd,dhk->bthk", x, p.query)
    k = np.einsum("btd,dhk->bthk", x, p.key)
    v = np.einsum("btd,dhk->bthk", x, p.value)
    logits = np.einsum("bthk,bshk->bhts", q, k) / np.sqrt(q.shape[-1])
    logits = np.where(mask[:, None, None, :], logits, -1e9)
    weights = softmax(logits)
    return np.einsum("bhts,bshk,hkd->btd", weights, v, p.output, optimize=True), weights


def loss(model, tokens, labels):
    mask = tokens != model.pad_id
    x = np.take(model.embedding, tokens, axis=0)
    x += positional_encoding(*x.shape[1:])
    attended, weights = attend(model.heads, x, mask)
    x = layer_norm(model.norm, x + attended)
    pooled = (x * mask[..., None]).sum(1) / mask.sum(1, keepdims=True)
    probs = softmax(np.einsum("...d,dc", pooled, model.classifier))
    one_hot = np.eye(probs.shape[-1])[labels]
    return -np.mean(np.sum(one_hot * np.log(probs), axis=-1)), weights


def setup(rng, dtype=np.float32):
    def init(*shape):
        return rng.normal(scale=0.3, size=shape).astype(dtype)

    model = Encoder(
        embedding=init(11, 8),
        heads=Heads(init(8, 2, 4), init(8, 2, 4), init(8, 2, 4), init(2, 4, 8)),
        norm=LayerNorm(np.ones(8, dtype), np.zeros(8, dtype)),
        classifier=init(8, 3),
    )
    tokens = np.array([[4, 2, 9, 1, 7], [3, 3, 10, 0, 0], [5, 0, 0, 0, 0]])
    return loss, (model, tokens, np.array([2, 0, 1]))
