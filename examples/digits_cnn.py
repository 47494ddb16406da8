"""Train a small convolutional net on scikit-learn's handwritten digits, in 16 bits.

python examples/digits_cnn.py [--dtype DTYPE] [--epochs N]
"""

import argparse
import math

import numpy as np
from sklearn.datasets import load_digits

import amp
from amp import ops

BATCH = 64
Arrays = dict[str, np.ndarray]


def init(rng: np.random.Generator) -> tuple[Arrays, Arrays]:
    """The parameters, and batch norm's running statistics, which are not trained."""

    def weight(*shape: int) -> np.ndarray:
        return rng.normal(0, math.sqrt(2 / math.prod(shape[1:])), shape)

    params = {
        "conv1": weight(32, 1, 3, 3),
        "bias1": np.zeros(32),
        "conv2": weight(64, 32, 3, 3),
        "gain2": np.ones(64),
        "bias2": np.zeros(64),
        "head": weight(10, 64 * 4 * 4),
    }
    return params, {"mean": np.zeros(64, np.float32), "var": np.ones(64, np.float32)}


def logits(p: Arrays, stats: Arrays, x: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
    """With an `rng`, as in training."""
    training = rng is not None
    x = np.maximum(ops.conv2d(x, p["conv1"], p["bias1"], padding=1), 0)
    x = ops.conv2d(x, p["conv2"], padding=1)
    x = ops.batch_norm(x, stats["mean"], stats["var"], p["gain2"], p["bias2"], training=training)
    x, _ = ops.max_pool2d_with_index(np.maximum(x, 0), 2)
    return ops.dropout(x.reshape(len(x), -1), 0.25, rng=rng, training=training) @ p["head"].T


def loss(
    p: Arrays, stats: Arrays, x: np.ndarray, labels: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    return ops.cross_entropy(logits(p, stats, x, rng), labels)


def train(dtype: str, epochs: int) -> float:
    """Returns the accuracy on a fifth of the digits, which it holds out."""
    rng, digits = np.random.default_rng(0), load_digits()
    images, labels = digits.images[:, None].astype(np.float32) / 16, digits.target
    held_out, training = np.split(rng.permutation(len(labels)), [len(labels) // 5])

    params, stats = init(rng)
    opt = amp.MixedPrecision(amp.optim.AdamW(lr=2e-3), params, dtype=dtype)
    predict = amp.autocast(dtype)(logits)
    for epoch in range(epochs):
        batches = np.array_split(rng.permutation(training), len(training) // BATCH)
        steps = [opt.minimize(loss, stats, images[b], labels[b], rng) for b in batches]
        guesses = predict(opt.params, stats, images[held_out], None).argmax(-1)
        accuracy = np.mean(guesses == labels[held_out])
        print(f"epoch {epoch + 1:2}: loss {steps[-1].loss:.4f}, held-out accuracy {accuracy:.1%}")
    return accuracy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dtype", choices=["float16", "bfloat16", "float32"], default="float16")
    parser.add_argument("--epochs", type=int, default=10)
    args = parser.parse_args()
    if args.epochs < 1:
        parser.error("--epochs must be at least 1")
    train(args.dtype, args.epochs)


if __name__ == "__main__":
    main()
