"""Loops that fill or read an array part by part. Each takes weights and one input for each step."""

import numpy as np

import amp


def rows(w, x):
    hs = np.zeros_like(x, shape=(len(x) + 1, *x.shape[1:]))
    for t in range(len(x)):
        hs[t + 1] = np.tanh(hs[t] @ w + x[t])
    return hs


def columns(w, x):
    hs = np.zeros_like(x, shape=(x.shape[1], len(x) + 1, x.shape[2]))
    for t in range(len(x)):
        hs[:, t + 1] = np.tanh(hs[:, t] @ w + x[t])
    return hs


def incremented(w, x):
    hs = x.copy()
    for t in range(1, len(x)):
        hs[t] += np.tanh(hs[t - 1] @ w)
    return hs


def layers(w, x):
    hs = np.zeros_like(x, shape=(2, *x.shape))
    for t in range(len(x)):
        hs[0][t] = np.tanh(hs[0][t - 1] @ w + x[t])
        hs[1][t] += hs[0][t] * np.sin(hs[1][t - 1] + 1)
    return hs


def through_views(w, x):
    hs = np.zeros_like(x)
    flat, turned = hs.reshape(len(x), -1), hs.T
    for t in range(len(x)):
        flat[t] = np.tanh(turned[..., t - 1].T @ w + x[t]).reshape(-1)
        turned[::-1, 0, t] *= 0.5 + x.T[:, 1, t]
    return hs


def windows(w, x):
    out = np.zeros_like(x, shape=(x.shape[1], len(x) + 1, x.shape[2]))
    for t, row in enumerate(x):
        out[:, t : t + 2] += np.tanh(row @ w)[:, None] * np.cos(out[:, t : t + 2])
    return out


def overwritten(w, x):
    hs = x * 1
    for t in range(len(x)):
        hs[t] = np.tanh(hs[t] @ w) * hs[t - 1] + hs[t]
    return hs


def prefixes(w, x):
    cache, total = np.zeros_like(x), 0
    for t in range(len(x)):
        cache[t] = np.tanh(x[t] @ w)
        seen = cache[: t + 1].reshape(t + 1, -1)
        total = total + np.tanh(seen @ x[t].reshape(-1) / seen.shape[1]) @ seen / len(x)
    return total


def scattered(w, x):
    out, places = np.zeros_like(x), np.arange(len(x))
    for t in range(len(x)):
        np.add.at(out, places[[t, t, t // 2]], np.tanh(out[places[[t - 1]]] @ w + x[t]) / 4)
    return out


def reading(w, x):
    h = np.tanh(x[0])
    for t in range(len(x)):
        h = np.tanh(h @ w + x[t] * x[t - 1])
    return h


def recomputed_steps(w, x):
    hs = np.zeros_like(x)

    def step(t):
        hs[t] = np.sin(np.tanh(hs[t - 1] @ w + x[t]))

    for t in range(len(x)):
        (amp.recompute(step) if type(x) is not np.ndarray else step)(t)
    return hs


def table(w, x):
    """Fill the table of a soft edit distance, one element at a time."""
    costs = np.tanh(x[:, 0] @ w @ x[:4, 1].T)
    d = np.zeros_like(costs, shape=(len(x) + 1, 5))
    for i in range(1, len(d)):
        for j in range(1, 5):
            d[i][j] = costs[i - 1, j - 1] + np.logaddexp(d[i - 1, j], d[i][j - 1]) / 2
    return d


LOOPS = [
    *(rows, columns, incremented, layers, through_views, windows, overwritten),
    *(prefixes, scattered, reading, recomputed_steps, table),
]


def arguments(steps, batch=2, width=3, dtype=np.float64):
    rng = np.random.default_rng(0)
    w, x = rng.standard_normal((width, width)), rng.standard_normal((steps, batch, width))
    return (w / 2 / width**0.5).astype(dtype), x.astype(dtype)


def loss_of(loop):
    return lambda w, x: np.sin(loop(w, x)).sum()
