"""A small training run that uses every kind of state, and a process that does it and is killed.

python -m tests.optim.runs FOLDER
"""

import itertools
import os
import signal
import sys

import numpy as np

import amp
from amp.optim import AdamW, Lamb, Lookahead, ModelAverage

MODES = list(
    itertools.product(["float16", "bfloat16"], ["master", "kahan", "stochastic", "float32"])
)
KILLED_AT, CALLS = 17, 40


def new(dtype="float16", weights="kahan", seed=0, **options):
    rng = np.random.default_rng(seed)
    params = {
        "layers": [{"w": rng.standard_normal((3, 5)), "b": np.zeros(5)}, rng.random((5, 1))],
        "stats": (np.zeros(5), np.ones(5)),
        "calls": np.array(0),
    }
    inner = (Lamb if dtype == "float16" else AdamW)(lambda step: 0.05 / (1 + step / 4))
    settings = {
        "optimizer": ModelAverage(Lookahead(inner, k=3), rate=0.5, min_window=3),
        "params": params,
        "scaler": amp.LossScaler(256, incr_every_n_steps=3),
        "clip_norm": 1,
        "accumulate": 3,
        "frozen": ["stats"],
        "no_decay": ["*.b"],
    }
    return amp.MixedPrecision(dtype=dtype, weights=weights, seed=seed, **settings | options)


def loss(params, x, factor):
    params["calls"] += 1
    first, out = params["layers"]
    h = amp.ops.batch_norm(x @ first["w"], *params["stats"], training=True) + first["b"]
    return np.mean((np.tanh(h) @ out - x[:, :1]) ** 2) * factor


def train(opt, until):
    """The batch depends on the count of calls, which is in the tree. The fifth call overflows."""
    steps = []
    while (call := int(opt.params["calls"])) < until:
        x = np.random.default_rng(call).standard_normal((8, 3))
        steps.append(opt.minimize(loss, x, np.inf if call == 4 else 1.0))
    return steps


if __name__ == "__main__":
    for mode in MODES:
        opt = new(*mode)
        train(opt, KILLED_AT)
        opt.save(os.path.join(sys.argv[1], "-".join(mode)))
        train(opt, KILLED_AT + 2)
    os.kill(os.getpid(), signal.SIGKILL)
