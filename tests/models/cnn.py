"""A convolutional network by im2col, with max pooling and batch norm with running statistics."""

import numpy as np


def im2col(x, kh, kw, stride=1, pad=0):
    N, C, H, W = x.shape
    out_h = (H + 2 * pad - kh) // stride + 1
    out_w = (W + 2 * pad - kw) // stride + 1
    img = np.pad(x, [(0, 0), (0, 0), (pad, pad), (pad, pad)], "constant")
    col = np.zeros((N, C, kh, kw, out_h, out_w), dtype=x.dtype)
    for i in range(kh):
        for j in range(kw):
            col[:, :, i, j, :, :] = img[
                :, :, i : i + stride * out_h : stride, j : j + stride * out_w : stride
            ]
    return col.transpose(0, 4, 5, 1, 2, 3).reshape(N * out_h * out_w, -1), out_h, out_w


def conv(x, W, b, stride=1, pad=1):
    F, _, kh, kw = W.shape
    col, out_h, out_w = im2col(x, kh, kw, stride, pad)
    out = np.dot(col, W.reshape(F, -1).T) + b
    return out.reshape(x.shape[0], out_h, out_w, -1).transpose(0, 3, 1, 2)


def max_pool(x, size=2):
    N, C, _, _ = x.shape
    col, out_h, out_w = im2col(x, size, size, stride=size)
    out = np.max(col.reshape(-1, size * size), axis=1)
    return out.reshape(N, out_h, out_w, C).transpose(0, 3, 1, 2)


def batchnorm(x, gamma, beta, bn_param, momentum=0.9, eps=1e-5):
    N, C, H, W = x.shape
    x = x.transpose(0, 2, 3, 1).reshape(-1, C)
    if bn_param["mode"] == "train":
        mean, var = x.mean(axis=0), x.var(axis=0)
        bn_param["running_mean"] = momentum * bn_param["running_mean"] + (1 - momentum) * mean
        bn_param["running_var"] *= momentum
        bn_param["running_var"] += (1 - momentum) * var
    else:
        mean, var = bn_param["running_mean"], bn_param["running_var"]
    out = gamma * (x - mean) / np.sqrt(var + eps) + beta
    return out.reshape(N, H, W, C).transpose(0, 3, 1, 2)


def loss(params, bn_param, x, y):
    h = conv(x, params["W1"], params["b1"])
    h = np.maximum(0, batchnorm(h, params["gamma"], params["beta"], bn_param))
    h = max_pool(h)
    h = np.maximum(0, conv(h, params["W2"], params["b2"]))
    scores = h.reshape(len(x), -1).dot(params["W3"]) + params["b3"]
    shifted = scores - scores.max(axis=1, keepdims=True)
    log_probs = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return -log_probs[np.arange(len(y)), y].sum() / len(y), scores


def setup(rng, dtype=np.float32):
    params = {
        "W1": rng.normal(0, 0.3, (4, 2, 3, 3)),
        "b1": np.zeros(4),
        "gamma": np.ones(4),
        "beta": np.zeros(4),
        "W2": rng.normal(0, 0.2, (3, 4, 3, 3)),
        "b2": np.zeros(3),
        "W3": rng.normal(0, 0.2, (27, 5)),
        "b3": np.zeros(5),
    }
    params = {k: v.astype(dtype) for k, v in params.items()}
    bn_param = {
        "mode": "train",
        "running_mean": np.zeros(4, dtype),
        "running_var": np.ones(4, dtype),
    }
    x = rng.standard_normal((3, 2, 6, 6)).astype(dtype)
    return loss, (params, bn_param, x, rng.integers(5, size=3))
