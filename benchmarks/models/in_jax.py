"""The models in JAX: 16-bit products and activations, float32 parameters, norms and residuals."""

import functools
import getpass
import tempfile
from collections.abc import Callable
from typing import Any

import gpt as sizes
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax, nn

from benchmarks.models.attentions import GROUP, rotations
from benchmarks.models.in_numpy import Workload


def _dot(low: Any, x: Array, w: Array) -> Array:
    return x.astype(low) @ w.astype(low)


def _attend(q: Array, k: Array, v: Array) -> Array:
    """`nn.dot_product_attention` asks for a float16 product that the CPU compiler refuses."""
    if q.dtype != jnp.float16:
        return nn.dot_product_attention(q, k, v, is_causal=True).reshape(*q.shape[:2], -1)
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = jnp.einsum("bthd,bshd->bhts", q, k).astype(jnp.float32) / q.shape[-1] ** 0.5
    weights = nn.softmax(jnp.where(jnp.tri(q.shape[1], dtype=bool), scores, -jnp.inf))
    return jnp.einsum("bhts,bshd->bthd", weights.astype(v.dtype), v).reshape(*q.shape[:2], -1)


def _heads(x: Array, group: int = 1) -> Array:
    return x.reshape(*x.shape[:2], sizes.HEADS // group, -1)


def _rotate(x: Array, cos: Any, sin: Any) -> Array:
    (a, b), c, s = jnp.split(x, 2, -1), cos[:, None], sin[:, None]
    return jnp.concatenate([a * c - b * s, b * c + a * s], -1).astype(x.dtype)


def _cross_entropy(logits: Array, targets: Array) -> Array:
    return -jnp.take_along_axis(
        nn.log_softmax(logits.astype(jnp.float32)), targets[..., None], -1
    ).mean()


def gpt(low: Any, p: Any, tokens: Array, targets: Array) -> Array:
    return _gpt(lambda qkv: _attend(*map(_heads, jnp.split(qkv, 3, -1))), low, p, tokens, targets)


def rotary_gpt(low: Any, p: Any, tokens: Array, targets: Array) -> Array:
    def attend(qkv: Array) -> Array:
        cos, sin = rotations(sizes.TIME, sizes.WIDTH // sizes.HEADS)
        q, k, v = jnp.split(qkv, [sizes.WIDTH, sizes.WIDTH + sizes.WIDTH // GROUP], -1)
        q, k = _rotate(_heads(q), cos, sin), _rotate(_heads(k, GROUP), cos, sin)
        return _attend(q, k, _heads(v, GROUP))

    return _gpt(attend, low, p, tokens, targets)


def _gpt(
    attend: Callable[[Array], Array], low: Any, p: Any, tokens: Array, targets: Array
) -> Array:
    def norm(x: Array, gain: Array, bias: Array) -> Array:
        return nn.standardize(x) * gain + bias

    dot = functools.partial(_dot, low)
    x = p["tokens"][tokens] + p["positions"]
    for b in p["blocks"]:
        x = x + dot(attend(dot(norm(x, **b["norm1"]), b["qkv"])), b["out"])
        x = x + dot(nn.gelu(dot(norm(x, **b["norm2"]), b["up"])), b["down"])
    return _cross_entropy(dot(norm(x, **p["norm"]), p["tokens"].T), targets)


def mlp(low: Any, layers: Any, x: Array, labels: Array) -> Array:
    for layer in layers[:-1]:
        x = nn.relu(_dot(low, x, layer["w"]) + layer["b"].astype(low))
    return _cross_entropy(_dot(low, x, layers[-1]["w"]) + layers[-1]["b"], labels)


def llama(low: Any, p: Any, x: Array, cos: Array, sin: Array) -> Array:
    def rms_norm(x: Array, gain: Array) -> Array:
        return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) * gain

    dot = functools.partial(_dot, low)
    h = rms_norm(x, p["norm1"])
    q, k, v = (_heads(dot(h, p[key])) for key in "qkv")
    x = x + dot(_attend(_rotate(q, cos, sin), _rotate(k, cos, sin), v), p["o"])
    h = rms_norm(x, p["norm2"])
    return jnp.mean((x + dot(nn.silu(dot(h, p["gate"])) * dot(h, p["up"]), p["down"])) ** 2)


def cnn(low: Any, p: Any, _: Any, x: Array, labels: Array, key: Array) -> Array:
    def conv(x: Array, w: Array) -> Array:
        layouts = ("NHWC", "OIHW", "NHWC")
        return lax.conv_general_dilated(
            x.astype(low), w.astype(low), (1, 1), "SAME", None, None, layouts
        )

    x = nn.relu(conv(x.transpose(0, 2, 3, 1), p["conv1"]) + p["bias1"].astype(low))
    x = nn.standardize(conv(x, p["conv2"]).astype(jnp.float32), (0, 1, 2)) * p["gain2"] + p["bias2"]
    x = nn.relu(x).reshape(len(x), 4, 2, 4, 2, -1).max((2, 4))
    x = x.transpose(0, 3, 1, 2).reshape(len(x), -1)
    x = jnp.where(jax.random.bernoulli(key, 0.75, x.shape), x / 0.75, 0)
    return _cross_entropy(_dot(low, x, p["head"].T), labels)


def step(given: Workload, dtype: str) -> Callable[[], float]:
    """A function that computes the loss and its gradients."""
    # Like `torch.compile` and amp, it keeps what it has compiled for the next process.
    jax.config.update(
        "jax_compilation_cache_dir", f"{tempfile.gettempdir()}/jax_{getpass.getuser()}"
    )
    params, batch = jax.tree.map(
        lambda x: jnp.asarray(x) if isinstance(x, np.ndarray) else jax.random.key(0),
        (given.params, given.batch),
    )
    loss = functools.partial(globals()[given.architecture], jnp.dtype(dtype))
    function = jax.jit(jax.value_and_grad(loss))
    return lambda: float(jax.block_until_ready(function(params, *batch))[0])
