"""The example GPT with three faults, for the audit's tests and its benchmark."""

import gpt
import numpy as np


def attention(x, qkv, out):
    boosted = x @ qkv * 1000
    boosted = boosted * 100  # fault
    return gpt.attention(x + 1e-6 * boosted[..., : gpt.WIDTH], qkv, out)


def mlp(x, up, down):
    h = x @ up * 1000
    gated = gpt.gelu(h / 1000) * 1000 * h  # fault
    return (gated * 1e-6) @ down


def head(x, tokens):
    logits = x @ tokens.T + 3000  # fault
    return logits - logits.max(axis=-1, keepdims=True)


def loss(params, tokens, targets):
    x = params["tokens"][tokens] + params["positions"][: tokens.shape[1]]
    for block in params["blocks"]:
        x = x + attention(gpt.layer_norm(x, **block["norm1"]), block["qkv"], block["out"])
        x = x + mlp(gpt.layer_norm(x, **block["norm2"]), block["up"], block["down"])
    logits = head(gpt.layer_norm(x, **params["norm"]), params["tokens"])
    picked = np.take_along_axis(logits, targets[..., None], axis=-1)[..., 0]
    return np.mean(np.log(np.exp(logits).sum(axis=-1)) - picked)
