"""Train a top-k mixture of experts on scikit-learn's handwritten digits, in 16 bits.

python examples/moe.py [--dtype DTYPE] [--epochs N] [--no-recompute]
"""

import argparse
from typing import Any

import numpy as np
from sklearn.datasets import load_digits

import amp
from amp import ops

BATCH, WIDTH, HIDDEN, EXPERTS, TOP_K = 32, 64, 256, 16, 2


def init(rng: np.random.Generator) -> dict[str, Any]:
    def matrix(rows: int, columns: int) -> np.ndarray:
        return rng.standard_normal((rows, columns), np.float32) / rows**0.5

    experts = [{"up": matrix(WIDTH, HIDDEN), "down": matrix(HIDDEN, WIDTH)} for _ in range(EXPERTS)]
    return {
        "embed": matrix(64, WIDTH),
        "router": matrix(WIDTH, EXPERTS),
        "experts": experts,
        "head": matrix(WIDTH, 10),
    }


def expert(x: np.ndarray, up: np.ndarray, down: np.ndarray) -> np.ndarray:
    return ops.gelu(x @ up) @ down


def mixture(p: dict[str, Any], x: np.ndarray, recompute: bool) -> tuple[np.ndarray, ...]:
    """The output, the penalty for an uneven load, and how many tokens each expert got."""
    with amp.keep_fp32():  # in 16 bits close scores tie, and the first expert wins them all
        scores = ops.softmax(x @ p["router"])
    gates, chosen = ops.topk(scores, TOP_K)
    run = amp.recompute(expert) if recompute else expert
    out = np.zeros_like(x)
    for number, weights in enumerate(p["experts"]):
        tokens, rank = np.nonzero(chosen == number)  # with none, the expert's gradient is zero
        out[tokens] += gates[tokens, rank, None] * run(x[tokens], **weights)
    load = np.bincount(chosen.ravel(), minlength=EXPERTS)
    return out, EXPERTS * np.sum(scores.mean(0) * load / chosen.size), load


def loss(
    p: dict[str, Any], images: np.ndarray, labels: np.ndarray, recompute: bool = True
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    x = ops.layer_norm(images @ p["embed"])
    mixed, imbalance, load = mixture(p, x, recompute)
    logits = (x + mixed) @ p["head"]
    measures = {"load": load, "right": logits.argmax(-1) == labels}
    return ops.cross_entropy(logits, labels) + 0.01 * imbalance, measures


def train(dtype: str, epochs: int, recompute: bool = True) -> float:
    """Returns the accuracy on a fifth of the digits, which it holds out."""
    rng, digits = np.random.default_rng(0), load_digits()
    images, labels = digits.data.astype(np.float32) / 16, digits.target
    held_out, training = np.split(rng.permutation(len(labels)), [len(labels) // 5])

    # A router that was stored in 16 bits would be rounded before keep_fp32 saw it.
    opt = amp.MixedPrecision(amp.optim.AdamW(3e-3), init(rng), dtype=dtype, keep_fp32=["router"])
    for epoch in range(epochs):
        batches = np.array_split(rng.permutation(training), len(training) // BATCH)
        steps = [opt.minimize(loss, images[b], labels[b], recompute, has_aux=True) for b in batches]
        _, measures = amp.autocast(dtype)(loss)(opt.params, images[held_out], labels[held_out])
        idle = np.mean([np.sum(step.aux["load"] == 0) for step in steps])
        print(
            f"epoch {epoch + 1:2}: loss {steps[-1].loss:.4f}, {idle:.1f} experts a step had no "
            f"token, held-out accuracy {measures['right'].mean():.1%}"
        )
    return measures["right"].mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dtype", choices=["float16", "bfloat16", "float32"], default="float16")
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--recompute", action=argparse.BooleanOptionalAction, default=True)
    args = parser.parse_args()
    if args.epochs < 1:
        parser.error("--epochs must be at least 1")
    train(args.dtype, args.epochs, args.recompute)


if __name__ == "__main__":
    main()
