"""A physics-informed network for u'' = -pi^2 sin(pi x), u(0) = u(1) = 0, derived by hand."""

import numpy as np


def network(params, x):
    a = x.reshape(-1, 1)
    for W, b in params[:-1]:
        a = np.tanh(a @ W + b)
    W, b = params[-1]
    return (a @ W + b).ravel()


def derivatives(params, x):
    """u, u' and u'', by carrying the chain rule through the layers."""
    a = x.reshape(-1, 1)
    da, d2a = np.ones_like(a), np.zeros_like(a)
    for W, b in params[:-1]:
        z, dz, d2z = a @ W + b, da @ W, d2a @ W
        a = np.tanh(z)
        sech2 = 1 - a**2
        da = sech2 * dz
        d2a = sech2 * d2z - 2 * a * sech2 * np.square(dz)
    W, b = params[-1]
    return (a @ W + b).ravel(), (da @ W).ravel(), (d2a @ W).ravel()


def source(x):
    return -(np.pi**2) * np.sin(np.pi * x)


def loss(params, x):
    _, _, u_xx = derivatives(params, x)
    residual = u_xx - source(x)
    boundary = network(params, np.array([0.0, 1.0]))
    return np.mean(residual**2) + 10 * np.sum(boundary**2), u_xx


def setup(rng, dtype=np.float32):
    params = [
        (rng.normal(0, n**-0.5, (n, m)).astype(dtype), rng.normal(0, 0.1, m).astype(dtype))
        for n, m in [(1, 8), (8, 8), (8, 1)]
    ]
    return loss, (params, np.linspace(0, 1, 12, dtype=dtype))
