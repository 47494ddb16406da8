"""An LSTM for sequence regression that fills preallocated buffers, as course assignments do."""

import numpy as np


def sigmoid(x):
    return 1.0 / (1.0 + np.exp(-x))


def lstm_forward(x, h0, Wx, Wh, b):
    N, T, _ = x.shape
    H = h0.shape[1]
    h = np.zeros((N, T, H))
    c = np.zeros((N, T, H))
    gates = np.zeros((N, T, 4 * H))
    prev_h, prev_c = h0, np.zeros_like(h0)
    for t in range(T):
        a = x[:, t, :].dot(Wx) + prev_h.dot(Wh) + b
        gates[:, t, : 3 * H] = sigmoid(a[:, : 3 * H])
        gates[:, t, 3 * H :] = np.tanh(a[:, 3 * H :])
        i, f, o, g = np.split(gates[:, t], 4, axis=1)
        c[:, t] = f * prev_c + i * g
        h[:, t] = o * np.tanh(c[:, t])
        prev_h, prev_c = h[:, t], c[:, t]
    return h


def loss(params, x, y):
    h0 = np.zeros((x.shape[0], params["Wh"].shape[0]))
    h = lstm_forward(x, h0, params["Wx"], params["Wh"], params["b"])
    pred = h @ params["Wy"] + params["by"]
    return np.mean((pred - y) ** 2), pred


def setup(rng, dtype=np.float32):
    N, T, D, H = 4, 6, 5, 8
    params = {
        "Wx": rng.standard_normal((D, 4 * H)) / np.sqrt(D),
        "Wh": rng.standard_normal((H, 4 * H)) / np.sqrt(H),
        "b": np.zeros(4 * H),
        "Wy": rng.standard_normal((H, 2)) / np.sqrt(H),
        "by": np.zeros(2),
    }
    params["b"][H : 2 * H] = 1.0
    params = {k: v.astype(dtype) for k, v in params.items()}
    x = rng.standard_normal((N, T, D)).astype(dtype)
    y = rng.standard_normal((N, T, 2)).astype(dtype)
    return loss, (params, x, y)
