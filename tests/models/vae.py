"""A variational autoencoder whose prior is a mixture of full-covariance Gaussians."""

import numpy as np
from scipy.special import expit, log_softmax, logsumexp, xlogy


def gaussian_log_pdf(z, mean, cov):
    L = np.linalg.cholesky(cov)
    _, logdet = np.linalg.slogdet(cov)
    white = np.linalg.solve(L, (z - mean).T)
    return -0.5 * (len(mean) * np.log(2 * np.pi) + logdet + np.sum(white**2, axis=0))


def log_prior(p, z):
    log_pdfs = [
        gaussian_log_pdf(z, mean, A @ A.T + np.eye(len(A)))
        for mean, A in zip(p["means"], p["factors"], strict=True)
    ]
    return logsumexp(np.column_stack(log_pdfs) + log_softmax(p["mixture"]), axis=1)


def negative_elbo(p, x, rng):
    h = np.tanh(x @ p["encoder"])
    mu, log_var = np.hsplit(h @ p["posterior"], 2)
    z = rng.standard_normal(mu.shape) * np.exp(0.5 * log_var) + mu
    x_hat = expit(np.logaddexp(0, z @ p["decoder"]) @ p["pixels"])
    log_likelihood = np.sum(xlogy(x, x_hat) + xlogy(1 - x, 1 - x_hat), axis=1)
    entropy = 0.5 * np.sum(1 + np.log(2 * np.pi) + log_var, axis=1)
    return -np.mean(log_likelihood + log_prior(p, z) + entropy), x_hat


def setup(rng, dtype=np.float32):
    shapes = {
        "encoder": (12, 8),
        "posterior": (8, 4),
        "decoder": (2, 8),
        "pixels": (8, 12),
        "means": (3, 2),
        "factors": (3, 2, 2),
        "mixture": (3,),
    }
    params = {k: rng.normal(0, 0.3, shape).astype(dtype) for k, shape in shapes.items()}
    x = rng.binomial(1, 0.4, (6, 12)).astype(dtype)
    return negative_elbo, (params, x, rng)
