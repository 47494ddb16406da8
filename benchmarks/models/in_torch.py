"""The models in PyTorch, with its fused attention, norms and activations."""

from collections.abc import Callable
from typing import Any

import gpt as sizes
import numpy as np
import optree
import torch
from torch import Tensor
from torch.nn import functional as F

from benchmarks.models.attentions import GROUP, rotations
from benchmarks.models.in_numpy import Workload
from benchmarks.timing import compare


def _heads(x: Tensor, group: int = 1) -> Tensor:
    return x.unflatten(-1, (sizes.HEADS // group, -1)).transpose(1, 2)


def _attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    out = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=q.shape != k.shape)
    return out.transpose(1, 2).flatten(2)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def gpt(p: Any, tokens: Tensor, targets: Tensor) -> Tensor:
    return _gpt(lambda qkv: _attend(*map(_heads, qkv.chunk(3, -1))), p, tokens, targets)


def rotary_gpt(p: Any, tokens: Tensor, targets: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    def attend(qkv: Tensor) -> Tensor:
        q, k, v = qkv.split([sizes.WIDTH, sizes.WIDTH // GROUP, sizes.WIDTH // GROUP], -1)
        q, k = _rotate(_heads(q), cos, sin), _rotate(_heads(k, GROUP), cos, sin)
        return _attend(q, k, _heads(v, GROUP))

    return _gpt(attend, p, tokens, targets)


def _gpt(attend: Callable[[Tensor], Tensor], p: Any, tokens: Tensor, targets: Tensor) -> Tensor:
    def norm(x: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
        return F.layer_norm(x, gain.shape, gain, bias)

    x = F.embedding(tokens, p["tokens"]) + p["positions"]
    for b in p["blocks"]:
        x = x + attend(norm(x, **b["norm1"]) @ b["qkv"]) @ b["out"]
        x = x + F.gelu(norm(x, **b["norm2"]) @ b["up"], approximate="tanh") @ b["down"]
    return F.cross_entropy((norm(x, **p["norm"]) @ p["tokens"].T).flatten(0, 1), targets.flatten())


def mlp(layers: Any, x: Tensor, labels: Tensor) -> Tensor:
    for layer in layers[:-1]:
        x = torch.addmm(layer["b"], x, layer["w"]).relu()
    return F.cross_entropy(torch.addmm(layers[-1]["b"], x, layers[-1]["w"]), labels)


def llama(p: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    h = F.rms_norm(x, x.shape[-1:], p["norm1"], 1e-6)
    q, k, v = (_heads(h @ p[key]) for key in "qkv")
    x = x + _attend(_rotate(q, cos, sin), _rotate(k, cos, sin), v) @ p["o"]
    h = F.rms_norm(x, x.shape[-1:], p["norm2"], 1e-6)
    return (x + (F.silu(h @ p["gate"]) * (h @ p["up"])) @ p["down"]).square().mean()


def cnn(p: Any, stats: Any, x: Tensor, labels: Tensor, _: object) -> Tensor:
    x = F.conv2d(x.contiguous(memory_format=torch.channels_last), p["conv1"], p["bias1"], padding=1)
    x = F.conv2d(x.relu(), p["conv2"], padding=1)
    x = F.batch_norm(x, stats["mean"], stats["var"], p["gain2"], p["bias2"], training=True)
    return F.cross_entropy(
        F.dropout(F.max_pool2d(x.relu(), 2).flatten(1), 0.25) @ p["head"].T, labels
    )


def step(given: Workload, dtype: str, *, compiled: bool) -> Callable[[], float]:
    """A function that computes the loss and its gradients."""
    params = optree.tree_map(lambda x: torch.from_numpy(x).requires_grad_(), given.params)
    arrays: Any = given.batch
    if given.architecture == "rotary_gpt":
        arrays += (*rotations(sizes.TIME, sizes.WIDTH // sizes.HEADS),)
    batch = optree.tree_map(lambda x: torch.tensor(x) if isinstance(x, np.ndarray) else 0, arrays)
    function = globals()[given.architecture]
    function = torch.compile(function, dynamic=False) if compiled else function
    leaves = optree.tree_leaves(params)
    low = {} if dtype == "float32" else {"dtype": getattr(torch, dtype)}

    def run() -> float:
        with torch.autocast("cpu", enabled=bool(low), **low):
            loss = function(params, *batch)
        torch.autograd.grad(loss, leaves)
        return loss.item()

    return run


def multiplies_slowly(dtype: str) -> bool:
    """Return whether a product takes three times as long as in float32, for want of a kernel."""
    wide = torch.ones(256, 256)
    narrow = wide.to(getattr(torch, dtype))
    seconds = compare({"wide": lambda: wide @ wide, "narrow": lambda: narrow @ narrow}, rounds=3)
    return seconds["narrow"] > 3 * seconds["wide"]
