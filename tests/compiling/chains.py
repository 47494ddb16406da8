"""Random attention-like programs: a product, row-wise ops under a mask, and another product."""

from dataclasses import dataclass

import gpt
import numpy as np

import amp


def causal(rows, columns):
    return np.tri(rows, columns, columns - rows, bool)


def window(rows, columns):
    return causal(rows, columns) & ~np.tri(rows, columns, columns - rows - 40, bool)


def scattered(rows, columns):
    return np.random.default_rng(0).random((rows, columns)) < 0.7


def documents(rows, columns):
    return np.arange(rows)[:, None] * 3 // rows == np.arange(columns) * 3 // columns


PATTERNS = [causal, causal, window, scattered, documents]
MASKINGS = {
    "+ -1e9": lambda s, seen: s + np.where(seen, 0, -1e9).astype(np.float32),
    "+ -inf": lambda s, seen: s + np.where(seen, 0, -np.inf).astype(np.float32),
    "- 1e4": lambda s, seen: s - 1e4 * (1 - seen.astype(np.float32)),
    "where -inf": lambda s, seen: np.where(seen, s, -np.inf),
    "where not": lambda s, seen: np.where(~seen, np.float32(-3e4), s),
}
SHAPINGS = {
    "scaled": lambda s, given: s / 4,
    "capped": lambda s, given: 5 * np.tanh(s / 20),
    "biased": lambda s, given: s * 0.3 + given["bias"],
    "wavy": lambda s, given: np.sin(s),
}
WEIGHINGS = {
    "softmax": gpt.softmax,
    "ops.softmax": amp.ops.softmax,
    "exp of log_softmax": lambda s: np.exp(amp.ops.log_softmax(s)),
    "softmax with a sink": lambda s: (e := np.exp(s - 2)) / (1 + e.sum(-1, keepdims=True)),
}
PRODUCTS = {
    "matmul": (lambda q, k: q @ k.mT, lambda p, v: p @ v),
    "einsum": (
        lambda q, k: np.einsum("...qd,...kd->...qk", q, k),
        lambda p, v: np.einsum("...qk,...kd->...qd", p, v),
    ),
    "transposed": (lambda q, k: (k @ q.mT).mT, lambda p, v: (v.mT @ p.mT).mT),
}


@dataclass
class RandomChain:
    """Calling it runs the program on `given`, whose floats are differentiated, and `fixed`."""

    seed: int

    def __post_init__(self):
        rng = np.random.default_rng(self.seed)

        def pick(options):
            return list(options)[rng.integers(len(options))]

        def normal(*shape):
            return rng.standard_normal(shape, np.float32)

        batch, heads = rng.integers(1, 3), rng.integers(1, 4)
        rows = pick([33, 64, 101, 150])
        columns = rows + pick([0, 0, 7, 64, 450])
        depth, width = pick([5, 16, 20]), pick([3, 16, 70])
        key_heads = pick([1, heads])
        self.choices = [pick(x) for x in (MASKINGS, SHAPINGS, WEIGHINGS, PRODUCTS)]
        self.seen = pick(PATTERNS)(rows, columns)
        self.is_padded, self.drops, self.is_argument = rng.random(3) < 0.35
        self.given = {
            "q": normal(batch, heads, rows, depth),
            "k": normal(batch, key_heads, columns, depth),
            "v": normal(batch, key_heads, columns, width),
        }
        self.fixed = {
            "bias": normal(heads, rows, columns),
            "seen": self.seen,
            "real": np.arange(columns) < rng.integers(columns - 20, columns, (batch, 1, 1, 1)),
        }
        if self.choices[1] == "biased" and rng.random() < 0.5:
            self.given["bias"] = self.fixed.pop("bias")
        self.cotangent = normal(batch, heads, rows, width)

    def __call__(self, given, fixed, rng):
        if self.seed % 4 == 3:
            return amp.recompute(lambda *args: np.tanh(self.attend(*args)))(given, fixed, rng)
        return self.attend(given, fixed, rng)

    def attend(self, given, fixed, rng):
        masking, shaping, weighing, products = self.choices
        score, attend = PRODUCTS[products]
        seen = fixed["seen"] if self.is_argument else self.seen
        scores = SHAPINGS[shaping](score(given["q"], given["k"]), given | fixed)
        scores = MASKINGS[masking](scores, seen & fixed["real"] if self.is_padded else seen)
        weights = amp.ops.dropout(WEIGHINGS[weighing](scores), 0.2 * self.drops, rng=rng)
        return attend(weights, given["v"])


def results_and_gradients(seeds, dtype, compiling=None):
    """Run some chains as one program. `compiling` is None, "forward" or "whole"."""
    chains = [RandomChain(seed) for seed in seeds]

    @amp.autocast(dtype)
    def forward(given, fixed, rng):
        return [chain(*pair, rng) for chain, *pair in zip(chains, given, fixed, strict=True)]

    def both(forward, given, fixed, cotangents, rng):
        results, pullback = amp.vjp(lambda given: forward(given, fixed, rng), given)
        (gradients,) = pullback(
            [g.astype(x.dtype) for g, x in zip(cotangents, results, strict=True)]
        )
        return [{"result": x, **g} for x, g in zip(results, gradients, strict=True)]

    return (amp.compile(both) if compiling == "whole" else both)(
        amp.compile(forward) if compiling == "forward" else forward,
        *([getattr(chain, name) for chain in chains] for name in ("given", "fixed", "cotangent")),
        np.random.default_rng(0),
    )
