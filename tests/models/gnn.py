"""A graph convolution and a graph attention layer over an edge list, with ufunc.at."""

import numpy as np


def gcn_layer(h, W, src, dst):
    deg = np.bincount(dst, minlength=len(h))
    norm = 1.0 / np.sqrt(deg[src] * deg[dst])
    h = h @ W
    out = np.zeros_like(h)
    np.add.at(out, dst, h[src] * norm[:, None])
    return out


def gat_layer(h, W, a, src, dst):
    n = h.shape[0]
    z = h @ W
    e = np.hstack([z[src], z[dst]]) @ a
    e = np.where(e > 0, e, 0.2 * e)
    e_max = np.full(n, -np.inf)
    np.maximum.at(e_max, dst, e)
    alpha = np.exp(e - e_max[dst])
    denom = np.zeros(n)
    np.add.at(denom, dst, alpha)
    alpha /= denom[dst]
    out = np.zeros((n, z.shape[1]))
    np.add.at(out, dst, alpha[:, None] * z[src])
    return out


def loss(params, features, edges, labels, train_mask):
    loops = np.arange(len(features))
    src = np.concatenate([edges[0], edges[1], loops])
    dst = np.concatenate([edges[1], edges[0], loops])
    h = gcn_layer(features, params["W1"], src, dst).clip(min=0)
    logits = gat_layer(h, params["W2"], params["a"], src, dst)
    log_probs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    nll = -np.take_along_axis(log_probs, labels[:, None], axis=1)[train_mask].mean()
    return nll + 5e-4 * sum(np.sum(w**2) for w in params.values()), logits


def setup(rng, dtype=np.float32):
    n = 10
    shapes = {"W1": (5, 8), "W2": (8, 3), "a": (6,)}
    params = {k: rng.uniform(-0.8, 0.8, shape).astype(dtype) for k, shape in shapes.items()}
    features = rng.standard_normal((n, 5)).astype(dtype)
    edges = rng.integers(n, size=(2, 14))
    return loss, (params, features, edges, rng.integers(3, size=n), np.arange(n) < 6)
