"""A two-dimensional Fourier neural operator block."""

import numpy as np


def gelu(x):
    return 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * np.power(x, 3))))


def compl_mul2d(x, w):
    return np.einsum("bixy,ioxy->boxy", x, w[..., 0] + 1j * w[..., 1])


def spectral_conv2d(x, w1, w2):
    batch, _, height, width = x.shape
    _, out_channels, m1, m2, _ = w1.shape
    x_ft = np.fft.rfft2(x)
    out_ft = np.zeros((batch, out_channels, height, width // 2 + 1), dtype=x_ft.dtype)
    out_ft[:, :, :m1, :m2] = compl_mul2d(x_ft[:, :, :m1, :m2], w1)
    out_ft[:, :, -m1:, :m2] = compl_mul2d(x_ft[:, :, -m1:, :m2], w2)
    return np.fft.irfft2(out_ft, s=(height, width))


def fno(params, a):
    batch, height, width = a.shape
    gx, gy = np.meshgrid(np.linspace(0, 1, height), np.linspace(0, 1, width), indexing="ij")
    grid = np.tile(np.dstack([gx, gy]), (batch, 1, 1, 1)).astype(a.dtype)
    x = np.concatenate((a[..., np.newaxis], grid), axis=-1) @ params["lift"]
    x = np.moveaxis(x, -1, 1)
    skip = np.tensordot(params["skip"], x, axes=([1], [1])).swapaxes(0, 1)
    x = gelu(spectral_conv2d(x, params["w1"], params["w2"]) + skip)
    return np.matmul(np.moveaxis(x, 1, -1), params["project"]).squeeze(-1)


def loss(params, a, u):
    pred = fno(params, a)
    n = len(a)
    error = np.linalg.norm(pred.reshape(n, -1) - u.reshape(n, -1), axis=1)
    return np.mean(error / np.linalg.norm(u.reshape(n, -1), axis=1)), pred


def setup(rng, dtype=np.float32):
    shapes = {
        "lift": (3, 4),
        "w1": (4, 4, 2, 2, 2),
        "w2": (4, 4, 2, 2, 2),
        "skip": (4, 4),
        "project": (4, 1),
    }
    params = {k: rng.normal(0, 0.5, shape).astype(dtype) for k, shape in shapes.items()}
    a, u = rng.standard_normal((2, 2, 8, 8)).astype(dtype)
    return loss, (params, a, u)
